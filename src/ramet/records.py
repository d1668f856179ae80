"""The data that passes between ramet's packages, in the order in which an RL step produces it.

A model call is a `Request`, which an engine answers with a `Completion`. Together they make a `Turn` of an `Episode`.
The sibling episodes of one task are a `Group`. An algorithm turns groups into `Sample`s, which the trainer takes.
The protocols at the end let the orchestrator sample and score without importing torch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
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
Floats = NDArray[np.float32]
Targets = NDArray[np.void]
"""An array of `TARGET` records."""
Kind = Literal["train", "eval"]
Scope = Literal["episode", "worker", "group"]


@dataclass(frozen=True, eq=False)
class Image:
    """An image in a sequence of tokens, as the model's processor prepared it."""

    url: str
    """The image itself, as a data URL."""
    digest: str
    """A hash that tells images apart, in hexadecimal."""
    token_ids: list[int]
    """The tokens that the image takes up in the sequence."""
    offsets: Ints
    """The indices of those tokens that stand for patches of the image. The others are markup."""
    inputs: Mapping[str, NDArray[Any]]
    """The arrays that the vision tower takes."""
    grid: tuple[int, int] | None
    """Its height and width in tokens, for a model whose positions have those axes."""
    start: int = 0
    """The index of its first token in the sequence."""

    @property
    def places(self) -> Ints:
        """The indices of its patches in the sequence. A token elsewhere with the same id is plain text."""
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
    """Whether the completion has a sampling mask for each token: the set of tokens that top-p and top-k allowed."""
    full_sampling_mask: bool = False
    """Whether each mask lists all of its ids, however many they are, as vLLM's do."""
    top_logprobs: int = 0
    cache_salt: str = ""
    """Requests share cache entries only if they agree on this."""
    episode_id: str = ""
    group_id: str = ""
    """Where there are several engines, the episode and its group decide which one answers."""
    images: tuple[Image, ...] = ()
    shared_prompt_ids: list[int] | SharedList[int] = field(init=False, repr=False, compare=False)
    """The prompt as it is stored. Reading it copies nothing, whereas `prompt_ids` may build a list."""


@dataclass
class Completion:
    """The tokens that an engine sampled for one request."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """Every policy version that sampled one of the tokens, oldest first."""
    finish_reason: FinishReason = "length"
    sampling_mask: list["SamplingMask"] | None = None
    """With top-p or top-k, the set that each token was sampled from. `ramet.sampling_masks` describes the form."""
    routes: NDArray[np.int16] | None = None
    """With router replay, the experts [tokens, layers, k] of all tokens of the prompt and the reply but the last."""
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    """If the request asked for them, the likeliest alternatives to each token, with the likeliest first."""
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
    """The two token counts are kept apart from the ids, because a remote endpoint reports counts and gives no ids."""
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

    # Each later call of the episode reads the next three properties, so they are cached.
    @cached_property
    def message_count(self) -> int:
        return len(self.messages)

    @cached_property
    def token_count(self) -> int:
        """How many ids the prompt and the reply have."""
        return len(self.request.shared_prompt_ids) + len(self.completion.token_ids)

    @cached_property
    def opening(self) -> int:
        """A hash of the first messages of this turn's conversation."""
        return opening_of(self.messages)


def opening_of(messages: Sequence[Message]) -> int:
    """Hash what a conversation starts with, which tells most of an episode's conversations apart."""
    return hash(repr([message.get("content") for message in messages[:2] if message.get("role") != "assistant"]))


@dataclass
class Episode:
    """One rollout of a task: its model calls, how it ended, and its reward.

    An episode may have several agents. Each of them has a seat, which is a name under which it calls the model.
    """

    id: str
    seed: int
    turns: list[Turn] = field(default_factory=list)
    outcome: Outcome = "cancelled"
    result: Result | None = None
    advantages: dict[str, float] = field(default_factory=dict)
    """The advantage of each seat, once an algorithm has set it."""
    cause: str | None = None
    """If the outcome is not `ok`, this is the word that it is counted under, such as an exception's type."""
    error: str | None = None
    scope: Scope | None = None
    """This says what failed: the rollout itself, its worker process, or the scoring of its group."""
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
        """The reward of each seat. This is empty unless the environment gave its rewards by seat."""
        if self.result and isinstance(self.result.reward, Mapping):
            return self.result.reward
        return {}

    @property
    def reward(self) -> float | None:
        """The episode's reward, if it has one. With rewards by seat, it is the mean over the policy's seats."""
        if self.result is None:
            return None
        rewards = self.result.reward
        if not isinstance(rewards, Mapping):
            return rewards
        policy_seats = {turn.seat for turn in self.own_turns}
        policy_rewards = [reward for seat, reward in rewards.items() if seat in policy_seats]
        return fmean(policy_rewards or rewards.values())

    @property
    def passed(self) -> bool:
        """Whether the task was solved. Unless the environment says so itself, that takes a reward of at least 1."""
        if self.result is not None and self.result.passed is not None:
            return self.result.passed
        return (self.reward or 0) >= 1

    @property
    def advantage(self) -> float | None:
        return fmean(self.advantages.values()) if self.advantages else None

    @property
    def own_turns(self) -> list[Turn]:
        """The turns that the policy answered, without those of frozen models."""
        return [turn for turn in self.turns if turn.model is None]

    @property
    def versions(self) -> list[int]:
        """The versions of the policy that sampled any of its tokens, oldest first."""
        return sorted({version for turn in self.own_turns for version in turn.completion.versions})

    @property
    def sampled_tokens(self) -> int:
        return sum(turn.completion_tokens for turn in self.own_turns)

    @property
    def cut_off(self) -> bool:
        """Whether a limit on tokens ended one of the policy's replies."""
        return any(turn.completion.finish_reason != "stop" for turn in self.own_turns)

    def transcript(self, task: Task) -> Transcript:
        """Return the episode as a user's function for scoring a group sees it."""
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
        ("index", np.int64),  # The token's index in its sample. The token before it predicts it.
        ("temperature", np.float32),
        ("logprob", np.float32),  # The sampler's log-probability of the token.
        ("advantage", np.float32),
        ("ref_logprob", np.float32),  # A teacher's log-probability of the token.
        # The token's weight in each part of the loss, as `train/loss_parts.py` describes them.
        ("rl_weight", np.float32),
        ("ce_weight", np.float32),
        ("ref_kl_weight", np.float32),
    ]
)
"""A target is a token that is trained or scored. This record holds all that the loss needs to know about it."""


def targets_at(indices: ArrayLike, **fields: ArrayLike) -> Targets:
    """Return the targets at these indices. A field has one value for all of them, or one for each. The rest are 0."""
    targets = np.zeros(np.size(indices), TARGET)
    targets["index"] = indices
    for name, value in fields.items():
        targets[name] = value
    return targets


@dataclass
class Sample:
    """A token sequence, and the tokens in it that are trained. This is the trainer's form of an example."""

    token_ids: Ints
    targets: Targets
    sampling_mask: list["SamplingMask"] | None = None
    """With top-p or top-k, the set of tokens that each target was sampled from."""
    routes: NDArray[np.int16] | None = None
    """With router replay, the experts that the sampler chose for every token before the last target."""
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Load:
    """How busy a sampler is."""

    kv_usage: float
    """The share of the KV cache that requests hold. With several engines, it is that of the fullest."""
    preemptions: int
    """How often a request has had to give up its cache so far."""


class Watched:
    """A component of a run that can say what it is doing, for the dashboard and the watchdog.

    These methods are called from another thread than the one that does the component's work.
    """

    moved = 0.0
    """The time at which it last made progress, by `clock.now`."""

    def gauges(self) -> Metrics:
        """Return values that describe this moment, such as the number of episodes in flight."""
        return {}

    def waits(self) -> list[str]:
        """Return a sentence for each thing that the component is waiting for, with its deadline."""
        return []

    def give_up(self, failure: Exception) -> None:
        """Make a wait that cannot be cancelled raise this failure."""

    def running(self) -> list[tuple[Group, Episode, float]]:
        """Return the episodes in flight, oldest first, each with its group and the time at which it started."""
        return []


class TokenSource(Protocol):
    """Samples completions, from the policy or from a teacher."""

    async def sample(self, request: Request) -> Completion: ...

    def release(self, episode_id: str) -> None:
        """Note that the episode will make no more requests."""


class Sampler(TokenSource, Protocol):
    """Samples completions from a session's current weights, and says how busy it is."""

    @property
    def idle_seconds(self) -> float:
        """The total time for which it was free to sample and had no request."""

    async def load(self) -> Load: ...

    async def catch_up(self) -> None:
        """Wait until the engine has the current weights. Otherwise the next request waits for that."""

    async def reset_prefix_cache(self) -> None:
        """Make an embedded engine forget what it has cached, so that earlier requests cannot affect later ones."""


class Scorer(Protocol):
    """Computes log-probabilities under a model, without training it."""

    async def score(self, samples: Sequence[Sample]) -> list[Floats]:
        """Return the log-probabilities of each sample's targets."""
