"""The learning rate of a step. It has no state, so a resumed run needs none."""

import math

from ramet.errors import UserError
from ramet.train.config import SchedulerConfig


def learning_rate(config: SchedulerConfig, peak: float, step: int, total_steps: int | None) -> float:
    """Steps count from 1. The rate is `min_lr` just before the first and just after the last, so neither is wasted."""
    if config.min_lr > peak:
        raise UserError(f"scheduler.min_lr ({config.min_lr}) is above optim.lr ({peak}).")
    height = min(step / max(config.warmup_steps, 1), _decay(config, step, total_steps), 1.0)
    return peak * height + config.min_lr * (1 - height)


def _decay(config: SchedulerConfig, step: int, total_steps: int | None) -> float:
    if not config.needs_total_steps:
        return 1.0
    if total_steps is None:
        raise UserError(f'scheduler.type = "{config.type}" needs to know when the run ends. Set max_steps.')
    steps_left = max(total_steps - step + 1, 0)
    if config.type == "linear":
        return steps_left / config.decay_steps
    share_left = min(steps_left / max(total_steps - config.warmup_steps, 1), 1.0)
    return (1 - math.cos(math.pi * share_left)) / 2
