"""The learning rate of each step. A schedule has no state, so a resumed run has nothing to restore for it."""

import math
from dataclasses import dataclass

from ramet.errors import UserError
from ramet.train.config import SchedulerConfig


@dataclass(frozen=True)
class Schedule:
    """A warm-up to the peak rate, followed by the decay that `config.type` names."""

    config: SchedulerConfig
    peak: float
    total_steps: int | None
    """The run's last step, if that is known."""

    def __post_init__(self) -> None:
        if self.config.min_lr > self.peak:
            raise UserError(f"scheduler.min_lr ({self.config.min_lr}) is above optim.lr ({self.peak}).")
        if self.config.needs_total_steps and self.total_steps is None:
            raise UserError(f'scheduler.type = "{self.config.type}" needs to know when the run ends. Set max_steps.')

    def __call__(self, step: int) -> float:
        """Return the rate of a step, counted from 1.

        The rate reaches `min_lr` just before the first step and just after the last, so neither step is wasted.
        """
        warmup = step / max(self.config.warmup_steps, 1)
        height = min(warmup, self._decay(step), 1.0)
        return self.peak * height + self.config.min_lr * (1 - height)

    def _decay(self, step: int) -> float:
        if self.total_steps is None or not self.config.needs_total_steps:
            return 1.0
        steps_left = max(self.total_steps - step + 1, 0)
        if self.config.type == "linear":
            return steps_left / self.config.decay_steps
        share_left = min(steps_left / max(self.total_steps - self.config.warmup_steps, 1), 1.0)
        return (1 - math.cos(math.pi * share_left)) / 2
