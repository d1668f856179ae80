"""The engine's scheduler, which chooses the tokens of the next forward pass. It uses no tensors.

The oldest sequence always makes progress, and the cache can hold any one sequence. So when the cache is full, younger
sequences wait or are preempted, and none fails. A preempted sequence keeps its tokens, and later computes again
whatever was evicted.

On a server, one HTTP request (a `Client`) may bring many sequences, and must not delay a small request. A step cannot
be interrupted, and each of its tokens delays every sequence in it. So two rules apply:

- A client's sequences together run no more tokens in a step than its `FairShare` allows.
- A client's oldest running sequence is its *leader*, and the others are *followers*. All leaders are scheduled before
  any follower.

The sequences of a training run have no client, because only their throughput matters. Each counts as a leader and has
no quota, so they are served strictly by age.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from ramet.records import Completion, Request
from ramet.sample.engine.prefix_cache import ImageDigests, PrefixCache


@dataclass(frozen=True)
class FairShare:
    """The limits on what one client may take of an engine."""

    max_sequences: int
    """How many of the client's sequences may be in the engine at a time."""
    max_tokens: int
    """The client's tokens in a step, when no other client needs fewer."""
    min_tokens: int
    """The client's tokens in a step, however few another client needs."""

    def quotas(self, demand: Mapping["Client", int]) -> Counter["Client"]:
        """Give each client as many tokens of the next step as the least demanding one wants, within the limits."""
        # With many clients a step is long anyway, and it would help nobody to make a prompt creep through it.
        floor = max(self.min_tokens, 2 * len(demand))
        smallest_demand = min(demand.values(), default=0)
        quota = min(self.max_tokens, max(floor, smallest_demand))
        return Counter(dict.fromkeys(demand, quota))


CPU_SHARE = FairShare(max_sequences=32, max_tokens=64, min_tokens=8)
"""With steps of 64 tokens, a client that is alone runs about a tenth slower than it would without a limit. A step of 8
tokens takes little longer than a step of one."""
GPU_SHARE = FairShare(max_sequences=128, max_tokens=2048, min_tokens=256)
"""These limits assume that a GPU takes about as long for a few hundred tokens as for one."""


class Client:
    """One HTTP request to a server. All the sequences that it brings have one fair share between them."""

    def __init__(self, share: FairShare) -> None:
        self.permits = asyncio.Semaphore(share.max_sequences)
        """Each of the client's sequences holds a permit while it is in the engine."""


@dataclass(eq=False)
class SequenceState:
    """A request inside the engine, with all that has been computed for it so far."""

    request: Request
    tokens: list[int]
    """The prompt, followed by the tokens that have been sampled."""
    slots: list[int] = field(default_factory=list)
    """The slots of the KV cache that hold the first `len(slots)` tokens."""
    salt: str = ""
    """Sequences share slots only if they have the same salt."""
    model_state: Any = None
    """The sequence's own cache, if the model cannot share prefixes. The slots then only count its tokens."""
    completion: Completion = field(default_factory=Completion)
    routes: list[Any] = field(default_factory=list)
    """For router replay, the experts that each token had when this sequence first used it."""
    version_starts: list[int] = field(default_factory=list)
    """For each of `completion.versions`, the index of the first token that it sampled."""
    client: Client | None = None
    """The client whose fair share limits this sequence. The sequences of a training run have none."""
    targets: list[int] = field(default_factory=list)
    """To score the prompt: for each of its positions, the next token whose log-probability is wanted."""
    target_logprobs: list[float] = field(default_factory=list)
    """The log-probabilities of `targets`, as far as they have been computed."""

    @property
    def is_finished(self) -> bool:
        completion = self.completion
        return completion.finish_reason == "stop" or len(completion.token_ids) == self.request.max_tokens

    @cached_property
    def image_digests(self) -> ImageDigests:
        """The digest of the image at each position of the prompt that holds an image token."""
        return {position: image.digest for image in self.request.images for position in image.places.tolist()}

    def end_of_chunk(self, position: int) -> int:
        """Move a chunk's end out of an image, since the vision tower runs the whole image for any part of it."""
        for image in self.request.images:
            image_end = image.start + len(image.token_ids)
            if image.start < position < image_end:
                return image_end
        return position


class Chunk(NamedTuple):
    """The tokens of one sequence that run in a step: those from `start` to the end of the sequence's slots."""

    seq: SequenceState
    start: int


@dataclass
class ScheduledBatch:
    """The work of one step."""

    chunks: list[Chunk] = field(default_factory=list)
    to_sample: list[SequenceState] = field(default_factory=list)
    """The sequences that get a new token. The last token of each is in its own chunk, or in an equal sequence's."""

    @property
    def token_count(self) -> int:
        return sum(len(seq.slots) - start for seq, start in self.chunks)


@dataclass
class _Draft:
    """A batch while it is being scheduled."""

    quotas: Counter[Client]
    """How many more tokens each client may run in this step."""
    batch: ScheduledBatch = field(default_factory=ScheduledBatch)
    written_slots: set[int] = field(default_factory=set)
    """The slots that the batch writes."""
    reserved_slots: int = 0
    """How many slots prompts will need in later steps, because their quotas cut them short in this one."""
    leader_is_blocked: bool = False
    """Whether a waiting leader found no room. No follower may then take the room that comes free."""

    def is_out_of_quota(self, seq: SequenceState) -> bool:
        return seq.client is not None and self.quotas[seq.client] <= 0


class Scheduler:
    """Keeps the waiting and running sequences, and gives them slots of the cache and tokens of each step."""

    def __init__(self, cache: PrefixCache, step_tokens: int, max_running: int, share: FairShare = CPU_SHARE) -> None:
        self.cache = cache
        self.share = share
        self._step_tokens = step_tokens
        self._max_running = max_running
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self.preemptions = 0

    def schedule(self) -> ScheduledBatch:
        """Choose the tokens of the next step, and give them slots.

        The order is: running leaders, newly admitted leaders, running followers, newly admitted followers.
        """
        draft = _Draft(self.share.quotas(self._demand()))
        leader_count = self._put_leaders_first()
        earlier_preemptions = self.preemptions
        index = 0
        while len(draft.written_slots) < self._step_tokens:
            # Nothing is admitted once the running sequences have had to preempt each other.
            may_admit = self.preemptions == earlier_preemptions
            if index == leader_count and may_admit and self._admit_leader(index, draft):
                leader_count += 1
                earlier_preemptions = self.preemptions
            elif index == len(self.running) and not (may_admit and self._admit_follower(draft)):
                break
            self._schedule_sequence(index, draft)
            index += 1
        return draft.batch

    def remove(self, seq: SequenceState) -> None:
        """Take a finished or cancelled sequence out of the engine, and release its slots."""
        if seq in self.running:
            self.running.remove(seq)
        else:
            self.waiting.remove(seq)
        self._release(seq)

    def _demand(self) -> Counter[Client]:
        """Count the tokens that each client would run if it had the step to itself."""
        demand: Counter[Client] = Counter()
        for seq in chain(self.running, self.waiting):
            if seq.client:
                demand[seq.client] += len(seq.tokens) - len(seq.slots)
        return demand

    def _put_leaders_first(self) -> int:
        """Move the leaders to the front of `running`, and return how many there are."""
        oldest = {seq.client: seq for seq in reversed(self.running)}
        leaders = [seq for seq in self.running if not seq.client or oldest[seq.client] is seq]
        followers = [seq for seq in self.running if seq.client and oldest[seq.client] is not seq]
        self.running = leaders + followers
        return len(leaders)

    def _schedule_sequence(self, index: int, draft: _Draft) -> None:
        """Add the next chunk of `running[index]` to the batch. Later sequences are preempted if it needs room."""
        seq = self.running[index]
        if draft.is_out_of_quota(seq):
            return
        self._acquire_cached(seq)
        start = len(seq.slots)
        wanted = min(len(seq.tokens) - start, self._step_tokens - len(draft.written_slots))
        if seq.client:
            wanted = min(wanted, seq.end_of_chunk(start + draft.quotas[seq.client]) - start)

        # The later sequences have nothing in the batch yet, so nothing relies on their slots.
        while self.cache.make_room(wanted) < wanted and index < len(self.running) - 1:
            self._preempt_last()
        self.cache.allocate(seq.slots, seq.tokens, self.cache.make_room(wanted), seq.salt, seq.image_digests)

        if len(seq.slots) == len(seq.tokens):
            draft.batch.to_sample.append(seq)
            # The cache holds no logits, so the last token must run in this step even if it is cached.
            if seq.slots[-1] not in draft.written_slots:
                start = min(start, len(seq.slots) - 1)
        if start < len(seq.slots):
            draft.batch.chunks.append(Chunk(seq, start))
            draft.written_slots.update(seq.slots[start:])
        if seq.client:
            draft.quotas[seq.client] -= len(seq.slots) - start
            draft.reserved_slots += len(seq.tokens) - len(seq.slots)

    def _admit_leader(self, index: int, draft: _Draft) -> bool:
        """Admit the oldest sequence whose client has none running, at `index`. Return whether one was admitted.

        To make room, it may preempt the followers of a client that has more sequences than its own.
        """
        running_clients = {seq.client for seq in self.running} if draft.quotas else set()
        candidates = (seq for seq in self.waiting if not seq.client or seq.client not in running_clients)
        seq = next(candidates, None)
        if seq is None:
            return False
        while not self._acquire_if_it_fits(seq, draft):
            has_followers = index < len(self.running)
            if not has_followers or self._sequence_count(self.running[-1].client) <= self._sequence_count(seq.client):
                draft.leader_is_blocked = True
                return False
            self._preempt_last()
        self.waiting.remove(seq)
        self.running.insert(index, seq)
        return True

    def _admit_follower(self, draft: _Draft) -> bool:
        """Admit the oldest sequence whose client has quota left, if it fits. Return whether one was admitted."""
        if draft.leader_is_blocked:
            return False
        seq = next((seq for seq in self.waiting if not draft.is_out_of_quota(seq)), None)
        if seq is None or not self._acquire_if_it_fits(seq, draft):
            return False
        self.waiting.remove(seq)
        self.running.append(seq)
        return True

    def _acquire_if_it_fits(self, seq: SequenceState, draft: _Draft) -> bool:
        """Return whether a waiting sequence fits. If it does, it now holds the slots of its cached prefix."""
        if len(self.running) >= self._max_running:
            return False
        self._acquire_cached(seq)
        # Each running sequence needs a spare slot too, or the new one would be preempted at the next step.
        wanted = len(seq.tokens) - len(seq.slots) + len(self.running) + draft.reserved_slots
        if self.cache.make_room(wanted) < wanted:
            self._release(seq)
            return False
        return True

    def _sequence_count(self, client: Client | None) -> int:
        if client is None:
            return 1
        return sum(seq.client is client for seq in chain(self.running, self.waiting))

    def _preempt_last(self) -> None:
        seq = self.running.pop()
        self._release(seq)
        seq.model_state = None
        self.waiting.appendleft(seq)
        self.preemptions += 1

    def _acquire_cached(self, seq: SequenceState) -> None:
        self.cache.acquire_cached(seq.slots, seq.tokens, seq.salt, seq.image_digests, seq.request.episode_id)

    def _release(self, seq: SequenceState) -> None:
        self.cache.release(seq.slots, seq.tokens, seq.image_digests, seq.request.episode_id)
