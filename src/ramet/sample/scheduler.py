"""Which tokens run in the next forward pass. No tensors.

The oldest request always makes progress, and the cache holds any one request: so when it is full, younger ones wait
or are preempted, and none fails. A preempted request keeps its tokens, and computes again what was evicted.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ramet.records import Completion, Request
from ramet.sample.cache import Marks, PrefixCache


@dataclass(eq=False)
class Job:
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

    @cached_property
    def marks(self) -> Marks:
        return {place: image.digest for image in self.request.images for place in image.places.tolist()}


@dataclass
class Plan:
    spans: list[tuple[Job, int]] = field(default_factory=list)
    """Jobs with tokens to run, each with the first such position. They run to the end of the job's slots."""
    sampling: list[Job] = field(default_factory=list)
    """Jobs whose next token is drawn. Their last token is in a span, though maybe in a sibling's."""


class Scheduler:
    def __init__(self, cache: PrefixCache, step_tokens: int, max_running: int) -> None:
        self.cache, self._step_tokens, self._max_running = cache, step_tokens, max_running
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.preemptions = 0

    def remove(self, job: Job) -> None:
        (self.running if job in self.running else self.waiting).remove(job)
        self.cache.release(job.slots)

    def plan(self) -> Plan:
        plan = Plan()
        planned: set[int] = set()  # slots
        preemptions, turn = self.preemptions, 0
        while len(planned) < self._step_tokens:
            if turn == len(self.running) and (self.preemptions > preemptions or not self._admit()):
                break
            job, turn = self.running[turn], turn + 1
            self.cache.hold_cached(job.slots, job.tokens, job.salt, job.marks)
            start = len(job.slots)
            wanted = min(len(job.tokens) - start, self._step_tokens - len(planned))
            # Those younger than this job have nothing in the plan yet, so nobody relies on their slots.
            while self.cache.available < wanted and turn < len(self.running):
                self._preempt_youngest()
            self.cache.hold_new(job.slots, job.tokens, min(wanted, self.cache.available), job.salt, job.marks)
            if len(job.slots) == len(job.tokens):
                plan.sampling.append(job)
                if job.slots[-1] not in planned:  # the cache has keys and values, but no logits
                    start = min(start, len(job.slots) - 1)
            if start < len(job.slots):
                plan.spans.append((job, start))
                planned.update(job.slots[start:])
        return plan

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_running:
            return False
        job = self.waiting[0]
        self.cache.hold_cached(job.slots, job.tokens, job.salt, job.marks)
        # With a slot to spare for each running job, or it would be preempted at the next step.
        if len(job.tokens) - len(job.slots) + len(self.running) > self.cache.available:
            self.cache.release(job.slots)
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _preempt_youngest(self) -> None:
        job = self.running.pop()
        self.cache.release(job.slots)
        job.state = None
        self.waiting.appendleft(job)
        self.preemptions += 1
