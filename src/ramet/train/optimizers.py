"""The optimizers. Each keeps its state as tensors by parameter, which is all that a checkpoint holds of it."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from ramet.model.config import Objective
from ramet.model.language_model import LanguageModel
from ramet.train.config import OptimizerConfig
from ramet.train.muon import Muon, hidden_matrices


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
    hidden = hidden_matrices(model.stock)
    matrices = {own: model.shards.get(name) for name, own in rows.items() if model.stock.get_parameter(name) in hidden}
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
