"""Decides how many episodes run at a time, and when their requests reach the sampler.

An episode holds a *slot* of the `Dispatcher` while it runs. The number of slots is set by `InflightCap`, which follows
the sampler's load, so that the running episodes fit in its KV cache.

With `deterministic = true`, the dispatcher works in *lockstep*. It starts episodes and sends requests only while every
running episode is waiting for the sampler, and then sends all the requests as one *round*, in a fixed order. So the
engine sees the same batches however long the environments take. An episode that is run again after its worker died gets
the replies that it already had, so even that changes no batch.
"""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from itertools import count
from typing import NamedTuple

from ramet.orchestrate.config import ConcurrencyConfig
from ramet.orchestrate.source import Source
from ramet.records import Completion, Load, Metrics, Request, Sampler, TokenSource

LOAD_POLL_SECONDS = 2.0
"""How often the sampler is asked for its load."""

HIGH_KV_USAGE = 0.8
"""The cap is cut when more than this share of the KV cache is in use."""
TARGET_KV_USAGE = 0.7
"""A cut aims for this share of the KV cache to be in use."""
MAX_GROWTH = 0.2
"""With an empty KV cache, a cap of n episodes grows by this share for every n episodes that finish."""


class InflightCap:
    """The number of episodes that may run at a time, adjusted to what the KV cache holds without preempting any.

    The cap grows a little with each finished episode while the cache has room, and is cut at once when it is full.
    """

    def __init__(self, config: ConcurrencyConfig) -> None:
        self._config = config
        self._cap = float(config.initial_inflight or config.max_inflight)
        self._load = Load(kv_usage=0.0, preemptions=0)

    @property
    def episodes(self) -> int:
        """The cap, as a whole number of episodes."""
        return int(self._cap)

    def note_finished(self) -> None:
        """Grow the cap for one finished episode. The emptier the KV cache is, the more it grows."""
        headroom = max(0.0, 1 - self._load.kv_usage / HIGH_KV_USAGE)
        growth = 1 + MAX_GROWTH * headroom
        self._cap = min(self._cap * growth ** (1 / self._cap), self._config.max_inflight)

    def observe(self, load: Load, inflight: int) -> None:
        """Take a new reading of the sampler's load, and cut the cap if the `inflight` episodes do not fit."""
        preempted = load.preemptions > self._load.preemptions
        self._load = load
        if inflight and (preempted or load.kv_usage > HIGH_KV_USAGE):
            # A preemption shows that the cache was full, although it may have drained since.
            usage = max(load.kv_usage, HIGH_KV_USAGE)
            episodes_that_fit = inflight * TARGET_KV_USAGE / usage
            self._cap = max(min(self._cap, episodes_that_fit), self._config.min_inflight)


class _QueuedEpisode(NamedTuple):
    """An episode that is waiting for a slot."""

    ticket: int
    """Its place in the order of arrival, over all sources."""
    granted: asyncio.Future[None]


class _PendingRequest(NamedTuple):
    """A request that is waiting for the next round of lockstep."""

    episode_id: str
    request: Request
    sampler: TokenSource
    sent: asyncio.Future[asyncio.Task[Completion]]
    """When the request is sent, this resolves to the task that samples its completion."""


class Dispatcher:
    """Gives slots to episodes, first come, first served, and passes their requests on to a sampler."""

    def __init__(self, config: ConcurrencyConfig, lockstep: bool) -> None:
        self.cap = InflightCap(config)
        self._lockstep = lockstep
        self._load = Load(kv_usage=0.0, preemptions=0)
        self._queues: dict[Source, deque[_QueuedEpisode]] = defaultdict(deque)
        self._tickets = count()
        self._running: Counter[Source] = Counter()
        self._dispatch_is_scheduled = False

        # The rest matters only in lockstep.
        self._pending: list[_PendingRequest] = []
        self._round: asyncio.Future[list[Completion | BaseException]] | None = None
        self._sent_by_episode: dict[str, dict[Hashable, asyncio.Task[Completion]]] = defaultdict(dict)
        self._parked_count = 0

    @asynccontextmanager
    async def slot(self, source: Source) -> AsyncIterator[None]:
        """Wait for a free slot, and hold it for the duration of the block, in which one episode runs."""
        granted = asyncio.get_running_loop().create_future()
        self._queues[source].append(_QueuedEpisode(next(self._tickets), granted))
        self._schedule_dispatch()
        try:
            await granted
            yield
        finally:
            # An episode that was cancelled in the queue never held a slot.
            if not granted.cancelled():
                self._running[source] -= 1
                self.cap.note_finished()
            self._schedule_dispatch()

    @contextmanager
    def parked(self) -> Iterator[None]:
        """Mark a running episode as waiting for other episodes to finish, so that lockstep does not wait for it too."""
        self._parked_count += 1
        self._schedule_dispatch()
        try:
            yield
        finally:
            self._parked_count -= 1

    async def sample(self, episode_id: str, sampler: TokenSource, request: Request) -> Completion:
        """Sample a completion for an episode. In lockstep, the request first waits for the next round."""
        if not self._lockstep:
            return await sampler.sample(request)
        sampling = self._sent_by_episode[episode_id].get(_request_key(request))
        if sampling is None:
            sent = asyncio.get_running_loop().create_future()
            self._pending.append(_PendingRequest(episode_id, request, sampler, sent))
            self._schedule_dispatch()
            sampling = await sent
        # All the replies of a round are returned together. Cancelling one episode must not cancel the round.
        if self._round:
            await asyncio.shield(self._round)
        return await asyncio.shield(sampling)

    def forget(self, episode_id: str) -> None:
        """Drop the completions that lockstep kept in case this episode had to run again."""
        self._sent_by_episode.pop(episode_id, None)

    async def track_load(self, sampler: Sampler) -> None:
        """Poll the sampler's load and adjust the cap to it, until this coroutine is cancelled."""
        while True:
            await asyncio.sleep(LOAD_POLL_SECONDS)
            self._load = await sampler.load()
            # In lockstep, the moment of a reading must not be able to change a batch.
            if not self._lockstep:
                self.cap.observe(self._load, self._running.total())

    def gauges(self) -> Metrics:
        """Return the current state as metrics. Another thread calls this, so it iterates over copies of the dicts."""
        return {
            "inference/inflight": sum(list(self._running.values())),
            "inference/inflight_cap": self.cap.episodes,
            "inference/queued": sum(map(len, list(self._queues.values()))),
            "inference/kv_usage": self._load.kv_usage,
            "inference/preemptions": self._load.preemptions,
        }

    def _schedule_dispatch(self) -> None:
        """Run `_dispatch` once in the event loop's next iteration, so that it sees all the changes of this one."""
        if not self._dispatch_is_scheduled:
            self._dispatch_is_scheduled = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        """Grant the free slots. In lockstep, do so only when all episodes are waiting, or else start the next round."""
        self._dispatch_is_scheduled = False
        self._pending = [pending for pending in self._pending if not pending.sent.cancelled()]
        if self._lockstep:
            waiting_count = len({pending.episode_id for pending in self._pending}) + self._parked_count
            if self._round or waiting_count < self._running.total():
                return
        # Episodes that start now have their first requests still to make, so the round waits for them.
        started_any = self._grant_slots()
        if self._pending and not started_any:
            self._start_round()

    def _grant_slots(self) -> bool:
        """Give the free slots to the episodes that have waited longest, and return whether any episode got one."""
        granted_any = False
        while self._running.total() < self.cap.episodes:
            ready = [source for source, queue in self._queues.items() if queue and self._is_below_own_limit(source)]
            if not ready:
                break
            source = min(ready, key=lambda source: self._queues[source][0].ticket)
            episode = self._queues[source].popleft()
            if not episode.granted.cancelled():
                self._running[source] += 1
                episode.granted.set_result(None)
                granted_any = True
        return granted_any

    def _is_below_own_limit(self, source: Source) -> bool:
        limit = source.config.env.max_inflight or self.cap.episodes
        return self._running[source] < limit

    def _start_round(self) -> None:
        """Send all the pending requests, in an order that does not depend on when they arrived."""
        requests = sorted(self._pending, key=lambda pending: (pending.episode_id, pending.request.seed))
        self._pending = []
        tasks = []
        for pending in requests:
            task = asyncio.create_task(pending.sampler.sample(pending.request))
            self._sent_by_episode[pending.episode_id][_request_key(pending.request)] = task
            pending.sent.set_result(task)
            tasks.append(task)
        self._round = asyncio.gather(*tasks, return_exceptions=True)
        self._round.add_done_callback(self._end_round)

    def _end_round(self, _: object) -> None:
        self._round = None
        self._schedule_dispatch()


def _request_key(request: Request) -> Hashable:
    """Return a key that recognises a request when its episode is run again."""
    # The key has a hash of the prompt, because keeping the ids of every turn would take too much memory.
    prompt_hash = hash(tuple(request.prompt_ids))
    image_digests = tuple(image.digest for image in request.images)
    return request.seed, request.max_tokens, request.stop, prompt_hash, image_digests
