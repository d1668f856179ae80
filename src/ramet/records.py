"""The data that passes between packages, and the protocols of the two parts that compute."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Message = dict[str, Any]
Task = dict[str, Any]
Metrics = dict[str, float]
Ints = NDArray[np.int64]
FinishReason = Literal["stop", "length", "context"]
Outcome = Literal["ok", "timeout", "error", "cancelled", "stale"]
Kind = Literal["train", "eval"]


@dataclass(frozen=True)
class Reply:
    """What `policy.chat` returns."""

    text: str
    """The raw decode, without the end token."""
    message: Message
    """The assistant message, to append to the conversation."""
    finish_reason: FinishReason
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Request:
    """One completion to sample. The same request to the same weights gives the same tokens."""

    prompt_ids: list[int]
    max_tokens: int
    temperature: float = 1.0
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()


@dataclass
class Completion:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """Every policy version that sampled one of the tokens, oldest first."""
    finish_reason: FinishReason = "length"


@dataclass
class Turn:
    """One model call of an episode."""

    messages: list[Message]
    request: Request
    completion: Completion
    reply: Reply
    train: bool


@dataclass
class Episode:
    id: str
    seed: int
    turns: list[Turn] = field(default_factory=list)
    outcome: Outcome = "cancelled"
    reward: float | None = None
    advantage: float | None = None
    cause: str | None = None
    """For an outcome other than `ok`, a word to count it by: an exception's type, `crash`, `idle` ..."""
    error: str | None = None
    seconds: float = 0.0

    @property
    def versions(self) -> list[int]:
        return sorted({version for turn in self.turns for version in turn.completion.versions})

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.completion.token_ids) for turn in self.turns)

    @property
    def cut_off(self) -> bool:
        return any(turn.completion.finish_reason != "stop" for turn in self.turns)


@dataclass
class Group:
    """The sibling episodes of one task."""

    id: str
    kind: Kind
    source: str
    task: Task
    task_id: str | int
    task_hash: str
    epoch: int
    episodes: list[Episode]

    @property
    def successful(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.outcome == "ok"]


TARGET = np.dtype(
    [
        ("index", np.int64),  # of the trained token in its sample; the token before it predicts it
        ("temperature", np.float32),
        ("logprob", np.float32),  # the sampler's
        ("advantage", np.float32),
        ("rl_weight", np.float32),
    ]
)


@dataclass
class Sample:
    """A token sequence, and the tokens in it that are trained."""

    token_ids: Ints
    targets: NDArray[np.void]
    """One `TARGET` record per trained token."""


@dataclass(frozen=True)
class StepResult:
    metrics: Metrics
    updated: bool
    """False if the weights are as they were, because no token had a signal or the gradient was not finite."""


class Sampler(Protocol):
    @property
    def idle_seconds(self) -> float:
        """How long, in all, it was free to sample and had no request."""

    async def sample(self, request: Request) -> Completion: ...

    async def publish(self, version: int) -> None:
        """Sample with the trainer's current weights from now on, and record them as `version`."""


class Trainer(Protocol):
    async def step(self, step: int, samples: Sequence[Sample]) -> StepResult: ...

    async def save(self, folder: Path) -> None:
        """Write the weights and the optimizer's state into a checkpoint that is being made."""
