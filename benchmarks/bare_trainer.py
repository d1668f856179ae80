"""A whole training step on a model in this process, for `gpu.py` and `scaling.py`.

Those two also drive the engine directly, because a `Session` would end a reply at its stop token, and they need
replies of an exact length. The step does what a session's `forward_backward` and `optim_step` do between them.
"""

from collections.abc import Sequence

from ramet.config.schemas import RL_OPTIMIZER_DEFAULTS, SFT_OPTIMIZER_DEFAULTS
from ramet.model.language_model import LanguageModel
from ramet.records import Sample
from ramet.runtime.batches import TokenLoss
from ramet.train.config import AdamWConfig
from ramet.train.micro_batches import Packer, TokenBudget
from ramet.train.trainer import ForestTrainer

OPTIMIZER_DEFAULTS = {"rl": RL_OPTIMIZER_DEFAULTS, "sft": SFT_OPTIMIZER_DEFAULTS}


class BareTrainer:
    """Trains a model with the default loss and optimizer of `ramet rl` or `ramet sft`."""

    def __init__(self, model: LanguageModel, recipe: str, micro_batch_tokens: TokenBudget = "auto") -> None:
        self._optim = AdamWConfig().with_defaults(**OPTIMIZER_DEFAULTS[recipe])
        self._packer = Packer.for_model(model, micro_batch_tokens)
        self._trainer = ForestTrainer(model, self._optim)
        self._loss = TokenLoss()

    def step(self, samples: Sequence[Sample]) -> None:
        """Pack the samples, take the gradient of their mean loss, and update the weights."""
        [batch] = self._packer.for_training(samples)
        self._trainer.forward_backward(batch, self._loss.averaged_over(samples).spec)
        if not self._trainer.optim_step(self._optim.lr).updated:
            raise SystemExit("A step skipped its update, so its time does not count.")
