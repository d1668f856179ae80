"""Under LoRA a run sends only the adapter, so a server that somebody else started must hold the right base weights."""

import numpy as np
from numpy.typing import NDArray

from ramet.chat.renderer import Renderer
from ramet.errors import RunError
from ramet.records import Sample, Scorer, targets_at
from ramet.sample.remote.engine_state import EngineState

MAX_MISMATCH = 0.1
"""Half the mean squared difference of log-probabilities, which estimates a KL divergence. Rounding stays far below."""
_TEXT = (
    "The ferry left the harbour at seven, and by noon the passengers could see the island. "
    "Question: If 12 apples cost 3 dollars, what do 20 cost? Answer: Each costs 25 cents, so they cost 5 dollars.\n"
    "def area(width, height):\n    return width * height\n"
)


class BaseWeightsCheck:
    """Compares an engine with the trainer on one text, once the engine has the trainer's adapter."""

    def __init__(self, trainer: Scorer, renderer: Renderer, seq_len: int) -> None:
        self._trainer = trainer
        self._token_ids: list[int] = renderer.tokenizer.encode(_TEXT)[: max(2, seq_len - 1)]
        self._expected: NDArray[np.float32] | None = None

    async def score_with_the_trainer(self) -> None:
        """Call this while the trainer has the version that the engines are about to get."""
        targets = targets_at(np.arange(1, len(self._token_ids)), temperature=1)
        (self._expected,) = await self._trainer.score([Sample(np.array(self._token_ids), targets)])

    async def refuse_another_base(self, member: EngineState) -> None:
        assert self._expected is not None
        adapter = {"model": member.adapters[-1]} if member.adapters else {}
        logprobs = await member.client.prompt_logprobs(self._token_ids, (), **adapter)
        mismatch = np.mean((np.array(logprobs) - self._expected) ** 2) / 2
        if mismatch > MAX_MISMATCH:
            raise RunError(
                f"The engine at {member.client.url} has other weights than model.name: their mismatch is "
                f"{mismatch:.2f}. Under LoRA only the adapter is sent, so start that server on the same model."
            )
