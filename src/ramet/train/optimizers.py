"""Muon: a matrix moves along its orthogonalised momentum. Every other weight is left to AdamW.

The optimizers. Each keeps its state as tensors by parameter, which is all that a checkpoint holds of it.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.adamw import adamw

from ramet.model.language_model import LanguageModel
from ramet.model.parallel.mesh import Shard, gather_full
from ramet.train.config import MuonConfig, Objective, OptimizerConfig

NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
ADAMW_UPDATE_RMS = 0.2
"""Updates are scaled to about this, so that AdamW's learning rate and weight decay carry over."""


def orthogonalise(matrices: Tensor) -> Tensor:
    """[..., M, N], each a whole matrix -> the same singular vectors, with singular values near 1."""
    if matrices.shape[-2] > matrices.shape[-1]:  # the Gram matrix is taken on the short side
        return orthogonalise(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    stack = stack / torch.linalg.matrix_norm(stack, keepdim=True).clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = stack @ stack.mT
        stack = stack.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), stack, beta=linear)
    return stack.reshape(matrices.shape)


def hidden_matrices(hf_model: Any) -> set[Tensor]:
    """The weights that are a linear map between hidden states, or a stack of them, one per expert."""
    lookups_and_filters = (nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    others = [module for module in hf_model.modules() if isinstance(module, lookups_and_filters)]
    others += [hf_model.get_input_embeddings(), hf_model.get_output_embeddings()]
    return {
        weight
        for name, weight in hf_model.named_parameters()
        if weight.ndim >= 2 and min(weight.shape[-2:]) > 1 and not name.endswith("bias")  # experts stack biases too
    } - {weight for module in others for weight in module.parameters()}


class Muon(Optimizer):
    def __init__(
        self,
        matrices: Mapping[Tensor, Shard | None],
        others: Iterable[Tensor],
        config: MuonConfig,
        lr: float,
        weight_decay: float,
        compute_dtype: torch.dtype,
    ) -> None:
        super().__init__(
            [{"params": list(matrices)}, {"params": list(others)}], {"lr": lr, "weight_decay": weight_decay}
        )
        self._shards, self._config, self._compute_dtype = matrices, config, compute_dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group, update in zip(self.param_groups, (self._update_matrix, self._update_other), strict=True):
            for weight in group["params"]:
                if weight.grad is not None:
                    update(weight, weight.grad, group["lr"], group["weight_decay"])

    def _update_matrix(self, weight: Tensor, grad: Tensor, lr: float, weight_decay: float) -> None:
        state, mu = self.state[weight], self._config.mu
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        nesterov = grad.lerp(state["momentum"].lerp_(grad, 1 - mu), mu)
        whole, rows = nesterov.to(self._compute_dtype), slice(None)
        if (shard := self._shards[weight]) and weight.ndim == 2:  # a shard of a stack has whole matrices already
            whole, rows = gather_full(shard.as_dtensor(whole)), shard.rows
        if weight.numel():
            size = ADAMW_UPDATE_RMS * math.sqrt(max(whole.shape[-2:]))  # the direction's RMS is 1 / sqrt(the long side)
            weight.mul_(1 - lr * weight_decay).add_(orthogonalise(whole)[rows], alpha=-lr * size)

    def _update_other(self, weight: Tensor, grad: Tensor, lr: float, weight_decay: float) -> None:
        state = self.state[weight]
        if not state:
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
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


def build_optimizer(
    config: OptimizerConfig, objective: Objective, model: LanguageModel, rows: dict[str, Tensor]
) -> Optimizer:
    """Over this rank's rows of the weights that are trained, by name."""
    weights = list(rows.values())
    lr, weight_decay = config.lr_for(objective), config.weight_decay_for(objective)
    if config.type == "adamw":
        return AdamW(weights, lr=lr, betas=(config.betas1, config.betas2), weight_decay=weight_decay, fused=True)
    if config.type == "sign_sgd":
        return SignSGD(weights, lr, weight_decay)
    hidden = hidden_matrices(model.hf_model)
    matrices = {
        own: model.shards.get(name) for name, own in rows.items() if model.hf_model.get_parameter(name) in hidden
    }
    others = [weight for weight in weights if weight not in matrices]
    return Muon(matrices, others, config, lr, weight_decay, model.compute_dtype)


class SignSGD(Optimizer):
    """Every weight moves by the learning rate, against its gradient. It has no state."""

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(weight.grad.sign(), alpha=-group["lr"])
