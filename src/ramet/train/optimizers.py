from torch import nn
from torch.optim import AdamW, Optimizer

from ramet.train.config import AdamWConfig


def build_optimizer(config: AdamWConfig, parameters: dict[str, nn.Parameter]) -> Optimizer:
    weight_decay = 0.0 if config.weight_decay == "auto" else config.weight_decay
    betas = config.betas1, config.betas2
    return AdamW(parameters.values(), lr=config.lr, betas=betas, weight_decay=weight_decay, fused=True)
