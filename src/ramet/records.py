"""The data that passes between packages, and the protocols of the two parts that compute."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ramet.caught_errors import CaughtErrors
from ramet.rollouts import DEFAULT_SEAT, FinishReason, Message, Outcome, Reply, Result, Task, Transcript
from ramet.shared_lists import SharedList, shared_list_field, shared_prefix_length

if TYPE_CHECKING:
    from ramet.sampling_masks import SamplingMask

Metrics = dict[str, float]
Ints = NDArray[np.int64]
Kind = Literal["train", "eval"]
Scope = Literal["episode", "worker", "group"]


@dataclass(frozen=True, eq=False)
class Image:
    """An image in a sequence of tokens, as the model's processor prepared it."""

    url: str
    """A data URL."""
    digest: str
    token_ids: list[int]
    """Those that it takes up."""
    offsets: Ints
    """Which of them stand for its parts. The rest are markup."""
    inputs: Mapping[str, NDArray[Any]]
    """Of the vision tower."""
    grid: tuple[int, int] | None
    """Its height and width in tokens, for a model whose positions have those axes."""
    start: int = 0

    @property
    def places(self) -> Ints:
        """In the sequence. A token elsewhere that has the same id, such as a sampled one, is plain text."""
        return self.start + self.offsets


@shared_list_field("prompt_ids")
@dataclass(frozen=True)
class Request:
    """One completion to sample. The same request to the same weights gives the same tokens."""

    prompt_ids: list[int]
    max_tokens: int
    temperature: float = 1.0
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    top_p: float = 1.0
    top_k: int | None = None
    return_sampling_mask: bool = True
    """Whether the completion lists the sets that top-p and top-k kept."""
    full_sampling_mask: bool = False
    """Whether each of those sets is a list of ids, however wide, as vLLM's `sampling_mask` is."""
    top_logprobs: int = 0
    cache_salt: str = ""
    """Requests share cache entries only if they agree on this."""
    episode_id: str = ""
    group_id: str = ""
    """Where there are several engines, these two decide which one answers."""
    images: tuple[Image, ...] = ()
    shared_prompt_ids: list[int] | SharedList[int] = field(init=False, repr=False, compare=False)
    """The prompt as it is stored. Reading it copies nothing, whereas `prompt_ids` may build a list."""


@dataclass
class Completion:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """Every policy version that sampled one of the tokens, oldest first."""
    finish_reason: FinishReason = "length"
    sampling_mask: list["SamplingMask"] | None = None
    """With top-p or top-k: per token, the set that it was drawn from, as `ramet.sampling_masks` describes."""
    routes: NDArray[np.int16] | None = None
    """With router replay, [N, layers, k]: the experts of the prompt's tokens and the reply's, but for the last."""
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    """If they were asked for: per token, the likeliest ids, likeliest first."""
    engine: int | None = None
    """Which of the run's engines answered."""


@dataclass
class Turn:
    """One model call of an episode."""

    messages: Sequence[Message]
    tools: list[Any]
    request: Request
    completion: Completion
    reply: Reply
    train: bool
    prompt_tokens: int = 0
    completion_tokens: int = 0
    """Counts, which a remote endpoint reports even though it gives no ids."""
    seat: str = DEFAULT_SEAT
    model: str | None = None
    """The frozen model that answered, if it was not the policy."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """The arguments of the chat template that this call added to those of `[renderer]`."""
    prompt_digest: tuple[int, int] | None = field(default=None, repr=False, compare=False)
    """The length and hash of the template's text for `messages`, once a later prompt did not start with it."""

    depth: int = field(default=0, repr=False, compare=False)
    """How many turns lead up to this one, each extending the one before."""

    def extends(self, earlier: "Turn") -> bool:
        """Return whether this turn is known to add messages and tokens to those of an earlier one."""
        adds_messages = (
            shared_prefix_length(earlier.messages, self.messages) == earlier.message_count < self.message_count
        )
        return adds_messages and earlier.token_count < self.token_count

    # Each later call of the episode reads these three, so they are worked out once.
    @cached_property
    def message_count(self) -> int:
        return len(self.messages)

    @cached_property
    def token_count(self) -> int:
        """How many ids the prompt and the reply have."""
        return len(self.request.shared_prompt_ids) + len(self.completion.token_ids)

    @cached_property
    def opening(self) -> int:
        return opening_of(self.messages)


def opening_of(messages: Sequence[Message]) -> int:
    """Hash what a conversation starts with, which tells most of an episode's conversations apart."""
    return hash(repr([message.get("content") for message in messages[:2] if message.get("role") != "assistant"]))


@dataclass
class Episode:
    id: str
    seed: int
    turns: list[Turn] = field(default_factory=list)
    outcome: Outcome = "cancelled"
    result: Result | None = None
    advantages: dict[str, float] = field(default_factory=dict)
    """By seat."""
    cause: str | None = None
    """For an outcome other than `ok`, a word to count it by: an exception's type, `crash`, `idle` ..."""
    error: str | None = None
    scope: Scope | None = None
    """What failed: this rollout, its worker process, or the scoring of its group."""
    unanswered: list[Message] | None = None
    """The prompt of the latest call that has no reply."""
    seconds: float = 0.0
    model: str = ""
    """The name of the model that was the policy."""
    group_id: str = ""
    caught: CaughtErrors = field(default_factory=CaughtErrors)
    """The errors that did not end it, such as those of its tools."""

    @property
    def seat_rewards(self) -> Mapping[str, float]:
        return self.result.reward if self.result and isinstance(self.result.reward, Mapping) else {}

    @property
    def reward(self) -> float | None:
        """With rewards by seat, their mean over the seats that the policy played."""
        if self.result is None:
            return None
        if not isinstance(rewards := self.result.reward, Mapping):
            return rewards
        return fmean(
            [rewards[seat] for seat in rewards if seat in {t.seat for t in self.own_turns}] or rewards.values()
        )

    @property
    def passed(self) -> bool:
        return (self.reward or 0) >= 1 if self.result is None or self.result.passed is None else self.result.passed

    @property
    def advantage(self) -> float | None:
        return fmean(self.advantages.values()) if self.advantages else None

    @property
    def own_turns(self) -> list[Turn]:
        """Those of the policy, and not of a frozen model."""
        return [turn for turn in self.turns if turn.model is None]

    @property
    def versions(self) -> list[int]:
        return sorted({version for turn in self.own_turns for version in turn.completion.versions})

    @property
    def sampled_tokens(self) -> int:
        return sum(turn.completion_tokens for turn in self.own_turns)

    @property
    def cut_off(self) -> bool:
        return any(turn.completion.finish_reason != "stop" for turn in self.own_turns)

    def transcript(self, task: Task) -> Transcript:
        assert self.result is not None and self.reward is not None
        turns = self.own_turns
        messages = [message for turn in turns[-1:] for message in (*turn.messages, turn.reply.message)]
        return Transcript(self.id, task, self.reward, self.result, [turn.reply for turn in turns], messages)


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

    @property
    def scored(self) -> list[Episode]:
        """The episodes that have a reward: the successful ones, and in training the timeouts and misses too."""
        return [episode for episode in self.episodes if episode.result is not None]


TARGET = np.dtype(
    [
        ("index", np.int64),  # of the trained token in its sample; the token before it predicts it
        ("temperature", np.float32),
        ("logprob", np.float32),  # the sampler's
        ("advantage", np.float32),
        ("ref_logprob", np.float32),  # a teacher's
        # Of each part of the loss. A weight of 0 takes the token out of that part's sum and count.
        ("rl_weight", np.float32),
        ("ce_weight", np.float32),
        ("ref_kl_weight", np.float32),
    ]
)


def targets_at(indices: ArrayLike, **fields: ArrayLike) -> NDArray[np.void]:
    """`TARGET` records. A field is given once for all of them, or for each. The others are 0."""
    targets = np.zeros(np.size(indices), TARGET)
    targets["index"] = indices
    for name, value in fields.items():
        targets[name] = value
    return targets


@dataclass
class Sample:
    """A token sequence, and the tokens in it that are trained."""

    token_ids: Ints
    targets: NDArray[np.void]
    """One `TARGET` record per trained token."""
    sampling_mask: list["SamplingMask"] | None = None
    """Per target, as in `Completion`."""
    routes: NDArray[np.int16] | None = None
    """As in `Completion`: for every token before the last target, at least."""
    images: tuple[Image, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """The samples of an episode's turns are views of the start of one array, which is then pickled once."""
        whole = self.token_ids.base
        if not isinstance(whole, np.ndarray) or whole.ndim != 1 or not _is_start_of(self.token_ids, whole):
            whole = self.token_ids
        return _sample_from_start, (
            whole,
            len(self.token_ids),
            self.targets,
            self.sampling_mask,
            self.routes,
            self.images,
        )


def _is_start_of(view: Ints, whole: Ints) -> bool:
    return view.__array_interface__ == whole[: len(view)].__array_interface__


def _sample_from_start(token_ids: Ints, length: int, *others: Any) -> Sample:
    return Sample(token_ids[:length], *others)


@dataclass(frozen=True)
class StepResult:
    metrics: Metrics
    updated: bool
    """False if the weights are as they were, because no token had a signal or the gradient was not finite."""
    speed: Metrics = field(default_factory=dict, compare=False)
    """Apart from `metrics`, which are the same on every rank and in every run."""


@dataclass(frozen=True)
class Load:
    kv_usage: float
    """The share of the KV cache that requests hold. Of several engines, the highest."""
    preemptions: int
    """So far."""


class Watched:
    """A part of a run that can say what it is doing. It is asked from another thread."""

    moved = 0.0
    """When it last got something done, by `clock.now`."""

    def gauges(self) -> Metrics:
        return {}

    def waits(self) -> list[str]:
        """A sentence each: who waits for whom, and under which deadline."""
        return []

    def give_up(self, failure: Exception) -> None:
        """End a wait that cancelling cannot."""

    def running(self) -> list[tuple[Group, Episode, float]]:
        """Episodes in flight, oldest first, each with when it started."""
        return []


class TokenSource(Protocol):
    async def sample(self, request: Request) -> Completion: ...

    def release(self, episode_id: str) -> None:
        """The episode will make no more requests."""


class Sampler(TokenSource, Protocol):
    """Of the policy."""

    @property
    def idle_seconds(self) -> float:
        """How long, in all, it was free to sample and had no request."""

    async def load(self) -> Load: ...

    async def publish(self, version: int) -> None:
        """Sample with the trainer's current weights from now on, and record them as `version`."""


class Scorer(Protocol):
    async def score(self, samples: Sequence[Sample]) -> list[NDArray[np.float32]]:
        """The log-probability of each sample's targets. Nothing is trained."""


class Trainer(Protocol):
    async def step(self, step: int, samples: Sequence[Sample]) -> StepResult: ...

    async def save(self, folder: Path, copied: Callable[[], None] | None) -> Mapping[str, int]:
        """Write the weights and the optimizer's state into a checkpoint's draft, and return checksums by file.

        With `copied`, it is called as soon as training may go on. A failure to write is an `OSError`.
        """
