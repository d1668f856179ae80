"""How the clients of a server share its engine's steps, so that a large request delays no small one.

A step cannot be interrupted, and each of its tokens delays every job in it. So a client's part of a step is bounded
even when it is alone, and it shrinks to a few tokens while another client needs only a few.

The jobs of a run have no client. They are all alike and only their throughput counts, so nothing here bounds them.

Which tokens run in the next forward pass. No tensors.

The oldest request always makes progress, and the cache holds any one request: so when it is full, younger ones wait
or are preempted, and none fails. A preempted request keeps its tokens, and computes again what was evicted.

On a server, one client may have many jobs. Its oldest running job is its leader, and the others are followers. Every
leader comes before any follower, and a client's jobs together run no more tokens in a step than its fair share. A job
without a client is always a leader, so a run's jobs are served strictly by age.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

from ramet.records import Completion, Request
from ramet.sample.engine.prefix_cache import Marks, PrefixCache


@dataclass(frozen=True)
class Shares:
    """What one client may take of an engine."""

    jobs: int
    """How many of its jobs are in the engine at a time."""
    most_tokens: int
    """Its tokens in a step, when no other client needs fewer."""
    least_tokens: int
    """Its tokens in a step, however few another client needs."""

    def quotas(self, needs: Mapping["Client", int]) -> Counter["Client"]:
        """Give each client as many tokens of the next step as the one that needs the fewest, within the bounds."""
        # Among many clients, a step is long anyway, and a prompt that crept through it would help nobody.
        least = max(self.least_tokens, 2 * len(needs))
        quota = min(self.most_tokens, max(least, min(needs.values(), default=0)))
        return Counter(dict.fromkeys(needs, quota))


CPU_SHARES = Shares(jobs=32, most_tokens=64, least_tokens=8)
"""With these, a lone client loses about a tenth of the speed of full steps, and 8 tokens cost little more than one."""
GPU_SHARES = Shares(jobs=128, most_tokens=2048, least_tokens=256)
"""These assume that a GPU takes about as long for a few hundred tokens as for one."""


class Client:
    """One request to a server. All the jobs that it makes have one share between them."""

    def __init__(self, shares: Shares) -> None:
        self.places = asyncio.Semaphore(shares.jobs)
        """Each of its jobs holds one while it is in the engine."""


@dataclass(eq=False)
class SequenceState:
    """A request in the engine."""

    request: Request
    tokens: list[int]
    """The prompt, and what has been sampled."""
    slots: list[int] = field(default_factory=list)
    """Where the cache has the first `len(slots)` of them."""
    salt: str = ""
    """Jobs share slots only if they agree on this."""
    state: Any = None
    """What a model that cannot use the slots keeps for this job instead. The slots then only count its tokens."""
    completion: Completion = field(default_factory=Completion)
    routes: list[Any] = field(default_factory=list)
    """With router replay: per token, the experts that it had when this job first used it."""
    version_starts: list[int] = field(default_factory=list)
    """For each of the completion's versions, the first token that it sampled."""
    client: Client | None = None
    targets: list[int] = field(default_factory=list)
    """To score a prompt: for each of its positions, the token whose log-probability there is wanted."""
    scores: list[float] = field(default_factory=list)
    """Those log-probabilities, as far as they are known."""

    @cached_property
    def marks(self) -> Marks:
        return {place: image.digest for image in self.request.images for place in image.places.tolist()}

    def end_of_chunk(self, position: int) -> int:
        """Move a chunk's end out of an image, since the vision tower runs the whole image for any part of it."""
        for image in self.request.images:
            if image.start < position < image.start + len(image.token_ids):
                return image.start + len(image.token_ids)
        return position


@dataclass
class ScheduledBatch:
    spans: list[tuple[SequenceState, int]] = field(default_factory=list)
    """Jobs with tokens to run, each with the first such position. They run to the end of the job's slots."""
    to_sample: list[SequenceState] = field(default_factory=list)
    """Jobs whose next token is drawn. Their last token is in a span, though maybe in a sibling's."""


@dataclass
class _Draft:
    """A plan while it is being made."""

    quotas: Counter[Client]
    """How many more tokens each client may run."""
    plan: ScheduledBatch = field(default_factory=ScheduledBatch)
    slots: set[int] = field(default_factory=set)
    """Those that the plan fills."""
    owed_slots: int = 0
    """Those that prompts will take in later steps, because their quotas cut them short in this one."""
    is_full: bool = False

    def is_spent(self, job: SequenceState) -> bool:
        return job.client is not None and self.quotas[job.client] <= 0


class Scheduler:
    def __init__(self, cache: PrefixCache, step_tokens: int, max_running: int, shares: Shares = CPU_SHARES) -> None:
        self.cache = cache
        self.shares = shares
        self._step_tokens = step_tokens
        self._max_running = max_running
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self.preemptions = 0

    def remove(self, job: SequenceState) -> None:
        (self.running if job in self.running else self.waiting).remove(job)
        self._release(job)

    def plan(self) -> ScheduledBatch:
        draft = _Draft(self.shares.quotas(self._needs()))
        leaders = self._put_leaders_first()
        preemptions = self.preemptions
        turn = 0
        while len(draft.slots) < self._step_tokens:
            # Nobody is let in once the jobs that are here have run out of room.
            admits = self.preemptions == preemptions
            if turn == leaders and admits and self._admit_leader(turn, draft):
                leaders += 1
                preemptions = self.preemptions
            elif turn == len(self.running) and not (admits and self._admit_follower(draft)):
                break
            self._plan_job(turn, draft)
            turn += 1
        return draft.plan

    def _needs(self) -> Counter[Client]:
        """Count the tokens that each client would run in a step of its own."""
        needs: Counter[Client] = Counter()
        for job in chain(self.running, self.waiting):
            if job.client:
                needs[job.client] += len(job.tokens) - len(job.slots)
        return needs

    def _put_leaders_first(self) -> int:
        """Returns how many leaders are running."""
        oldest = {job.client: job for job in reversed(self.running)}
        leaders = [job for job in self.running if not job.client or oldest[job.client] is job]
        followers = [job for job in self.running if job.client and oldest[job.client] is not job]
        self.running = leaders + followers
        return len(leaders)

    def _plan_job(self, turn: int, draft: _Draft) -> None:
        job = self.running[turn]
        if draft.is_spent(job):
            return
        self._hold_cached(job)
        start = len(job.slots)
        wanted = min(len(job.tokens) - start, self._step_tokens - len(draft.slots))
        if job.client:
            wanted = min(wanted, job.end_of_chunk(start + draft.quotas[job.client]) - start)
        # Those after this job have nothing in the plan yet, so nobody relies on their slots.
        while self.cache.make_room(wanted) < wanted and turn < len(self.running) - 1:
            self._preempt_last()
        self.cache.hold_new(job.slots, job.tokens, self.cache.make_room(wanted), job.salt, job.marks)
        if len(job.slots) == len(job.tokens):
            draft.plan.to_sample.append(job)
            if job.slots[-1] not in draft.slots:  # the cache has keys and values, but no logits
                start = min(start, len(job.slots) - 1)
        if start < len(job.slots):
            draft.plan.spans.append((job, start))
            draft.slots.update(job.slots[start:])
        if job.client:
            draft.quotas[job.client] -= len(job.slots) - start
            draft.owed_slots += len(job.tokens) - len(job.slots)

    def _admit_leader(self, turn: int, draft: _Draft) -> bool:
        """Let in the oldest job whose client has none running. It may take the place of a larger client's follower."""
        present = {job.client for job in self.running} if draft.quotas else set()
        job = next((job for job in self.waiting if not job.client or job.client not in present), None)
        if job is None:
            return False
        while not self._fits(job, draft):
            if turn == len(self.running) or self._open_jobs(self.running[-1].client) <= self._open_jobs(job.client):
                draft.is_full = True
                return False
            self._preempt_last()
        self.waiting.remove(job)
        self.running.insert(turn, job)
        return True

    def _admit_follower(self, draft: _Draft) -> bool:
        if draft.is_full:  # A leader is waiting for whatever room comes free.
            return False
        job = next((job for job in self.waiting if not draft.is_spent(job)), None)
        if job is None or not self._fits(job, draft):
            return False
        self.waiting.remove(job)
        self.running.append(job)
        return True

    def _fits(self, job: SequenceState, draft: _Draft) -> bool:
        """Tell whether a waiting job fits. If it does, it now holds what the cache has of its tokens."""
        if len(self.running) >= self._max_running:
            return False
        self._hold_cached(job)
        # With a slot to spare for each running job, or it would be preempted at the next step.
        wanted = len(job.tokens) - len(job.slots) + len(self.running) + draft.owed_slots
        if self.cache.make_room(wanted) < wanted:
            self._release(job)
            return False
        return True

    def _open_jobs(self, client: Client | None) -> int:
        return sum(job.client is client for job in chain(self.running, self.waiting)) if client else 1

    def _preempt_last(self) -> None:
        job = self.running.pop()
        self._release(job)
        job.state = None
        self.waiting.appendleft(job)
        self.preemptions += 1

    def _hold_cached(self, job: SequenceState) -> None:
        self.cache.hold_cached(job.slots, job.tokens, job.salt, job.marks, job.request.episode_id)

    def _release(self, job: SequenceState) -> None:
        self.cache.release(job.slots, job.tokens, job.marks, job.request.episode_id)
