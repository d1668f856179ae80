"""The optimizers: PyTorch's fused AdamW, Muon, and sign SGD.

Each keeps its state as plain tensors for each weight, which is all that a checkpoint holds of it.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.adamw import adamw

from ramet.model.language_model import LanguageModel
from ramet.model.parallel.mesh import Shard, gather_full
from ramet.train.config import MuonConfig, OptimizerConfig

NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
ADAMW_UPDATE_RMS = 0.2
"""Muon scales its updates to about this size, so that AdamW's learning rate and weight decay carry over."""


def build_optimizer(config: OptimizerConfig, model: LanguageModel, local_rows: dict[str, Tensor]) -> Optimizer:
    """Build the optimizer over this rank's rows of the trained weights, which are given by name."""
    assert config.lr != "auto" and config.weight_decay != "auto", "the session resolves these"
    weights = list(local_rows.values())
    if config.type == "adamw":
        betas = (config.betas1, config.betas2)
        return AdamW(weights, lr=config.lr, betas=betas, weight_decay=config.weight_decay, fused=True)
    if config.type == "sign_sgd":
        return SignSGD(weights, config.lr, config.weight_decay)

    hidden = hidden_matrices(model.hf_model)
    matrices = {}
    for name, rows in local_rows.items():
        if model.hf_model.get_parameter(name) in hidden:
            matrices[rows] = model.shards.get(name)
    others = [weight for weight in weights if weight not in matrices]
    return Muon(matrices, others, config, config.lr, config.weight_decay, model.compute_dtype)


def optimizer_that_wrote(slots: Collection[str]) -> str | None:
    """Name the optimizer whose state has these slots. Sign SGD has none, nor has any before its first step."""
    if "momentum" in slots:
        return "muon"
    return "adamw" if slots else None


class SignSGD(Optimizer):
    """Moves every weight by the learning rate, against the sign of its gradient. It keeps no state."""

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.add_(weight.grad.sign(), alpha=-group["lr"])


class Muon(Optimizer):
    """Moves each hidden matrix along its orthogonalised momentum, and leaves every other weight to AdamW.

    `torch.optim.Muon` cannot be used, because it refuses the three-dimensional weights of stacked experts.
    """

    def __init__(
        self,
        matrices: Mapping[Tensor, Shard | None],
        others: Iterable[Tensor],
        config: MuonConfig,
        lr: float,
        weight_decay: float,
        compute_dtype: torch.dtype,
    ) -> None:
        """`matrices` maps this rank's rows of each matrix to how that matrix is sharded, if it is."""
        groups = [{"params": list(matrices)}, {"params": list(others)}]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})
        self._shards = matrices
        self._config = config
        self._compute_dtype = compute_dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group, update in zip(self.param_groups, (self._muon_update, self._adamw_update), strict=True):
            for weight in group["params"]:
                if weight.grad is not None:
                    update(weight, weight.grad, group["lr"], group["weight_decay"])

    def _muon_update(self, weight: Tensor, grad: Tensor, lr: float, weight_decay: float) -> None:
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        momentum = state["momentum"].lerp_(grad, 1 - self._config.mu)
        nesterov = grad.lerp(momentum, self._config.mu).to(self._compute_dtype)

        # Orthogonalising needs the whole matrix. A shard of a stack of experts consists of whole matrices already.
        shard = self._shards[weight]
        rows = slice(None)
        if shard and weight.ndim == 2:
            nesterov = gather_full(shard.as_dtensor(nesterov))
            rows = shard.rows
        if weight.numel():
            # The root mean square of an orthogonalised matrix is 1 / sqrt(its longer side).
            scale = ADAMW_UPDATE_RMS * math.sqrt(max(nesterov.shape[-2:]))
            weight.mul_(1 - lr * weight_decay)
            weight.add_(orthogonalise(nesterov)[rows], alpha=-lr * scale)

    def _adamw_update(self, weight: Tensor, grad: Tensor, lr: float, weight_decay: float) -> None:
        state = self.state[weight]
        if not state:
            state["exp_avg"] = torch.zeros_like(weight)
            state["exp_avg_sq"] = torch.zeros_like(weight)
            state["step"] = torch.zeros((), device=weight.device)
        adamw(
            [weight],
            [grad],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [],
            [state["step"]],
            fused=True,
            amsgrad=False,
            beta1=self._config.betas1,
            beta2=self._config.betas2,
            lr=lr,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )


def orthogonalise(matrices: Tensor) -> Tensor:
    """Return matrices [..., M, N] with the same singular vectors and singular values near 1, by Newton-Schulz."""
    if matrices.shape[-2] > matrices.shape[-1]:  # The Gram matrix is cheaper on the shorter side.
        return orthogonalise(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    stack = stack / torch.linalg.matrix_norm(stack, keepdim=True).clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = stack @ stack.mT
        polynomial = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        stack = stack.baddbmm(polynomial, stack, beta=linear)
    return stack.reshape(matrices.shape)


def hidden_matrices(hf_model: Any) -> set[Tensor]:
    """Return the weights that Muon updates: linear maps between hidden states, and stacks of them for experts."""
    excluded_types = (nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    excluded_modules = [module for module in hf_model.modules() if isinstance(module, excluded_types)]
    excluded_modules += [hf_model.get_input_embeddings(), hf_model.get_output_embeddings()]
    excluded = {weight for module in excluded_modules for weight in module.parameters()}

    matrices = set()
    for name, weight in hf_model.named_parameters():
        is_matrix = weight.ndim >= 2 and min(weight.shape[-2:]) > 1
        # The biases of stacked experts have two dimensions too.
        if is_matrix and not name.endswith("bias") and weight not in excluded:
            matrices.add(weight)
    return matrices
