"""Checks that a server which the run did not start holds the right base weights.

Under LoRA a run sends its engines only the adapter. A server that was started on another model would accept that
adapter, and then sample from the wrong policy. So the engine pool compares each such server with the trainer, once.
"""

import numpy as np
from numpy.typing import NDArray

from ramet.chat.renderer import Renderer
from ramet.errors import RunError
from ramet.records import Sample, Scorer, targets_at
from ramet.sample.remote.engine_state import EngineState

MAX_MISMATCH = 0.1
"""The limit on half the mean squared difference of log-probabilities, which estimates a KL divergence. Differences
that come from rounding stay far below it."""
_TEXT = (
    "The ferry left the harbour at seven, and by noon the passengers could see the island. "
    "Question: If 12 apples cost 3 dollars, what do 20 cost? Answer: Each costs 25 cents, so they cost 5 dollars.\n"
    "def area(width, height):\n    return width * height\n"
)


class BaseWeightsCheck:
    """Compares the log-probabilities that an engine and the trainer give to one fixed text."""

    def __init__(self, trainer: Scorer, renderer: Renderer, seq_len: int) -> None:
        self._trainer = trainer
        self._token_ids: list[int] = renderer.tokenizer.encode(_TEXT)[: max(2, seq_len - 1)]
        self._trainer_logprobs: NDArray[np.float32] | None = None

    async def score_with_trainer(self) -> None:
        """Compute the expected values. Call this while the trainer has the version that the engines are to get."""
        targets = targets_at(np.arange(1, len(self._token_ids)), temperature=1)
        (self._trainer_logprobs,) = await self._trainer.score([Sample(np.array(self._token_ids), targets)])

    async def verify(self, engine: EngineState) -> None:
        """Raise a `RunError` if the engine, which now has the trainer's adapter, disagrees with the trainer."""
        assert self._trainer_logprobs is not None
        logprobs = await engine.client.prompt_logprobs(self._token_ids, images=(), **engine.adapter_fields)
        mismatch = np.mean((np.array(logprobs) - self._trainer_logprobs) ** 2) / 2
        if mismatch > MAX_MISMATCH:
            raise RunError(
                f"The engine at {engine.client.url} has other weights than model.name: their mismatch is "
                f"{mismatch:.2f}. Under LoRA only the adapter is sent, so start that server on the same model."
            )
