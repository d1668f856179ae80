"""How many episodes may run at a time: as many as the KV cache holds without preempting them.

How many episodes run at a time, and when their requests reach the sampler.

In lockstep (`deterministic = true`), episodes start and requests go out only while every live episode is waiting for
the sampler, and in a fixed order. The engine then sees the same batches however long the environments take.
An episode that lost its worker gets the replies that it already had, so even a kill changes no batch.
"""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from itertools import count

from ramet.orchestrate.config import ConcurrencyConfig
from ramet.orchestrate.source import Source
from ramet.records import Completion, Load, Metrics, Request, Sampler, TokenSource

HIGH_USAGE, AIMED_USAGE = 0.8, 0.7
MAX_GROWTH = 0.2
"""Per turnover, which is as many finished episodes as the cap."""


class InflightCap:
    def __init__(self, config: ConcurrencyConfig) -> None:
        self._config = config
        self._cap = float(config.initial_inflight or config.max_inflight)
        self.load = Load(kv_usage=0.0, preemptions=0)

    @property
    def episodes(self) -> int:
        return int(self._cap)

    def note_finished(self) -> None:
        growth = 1 + MAX_GROWTH * max(0.0, 1 - self.load.kv_usage / HIGH_USAGE)
        self._cap = min(self._cap * growth ** (1 / self._cap), self._config.max_inflight)

    def observe(self, load: Load, inflight: int) -> None:
        preempted, self.load = load.preemptions > self.load.preemptions, load
        if inflight and (preempted or load.kv_usage > HIGH_USAGE):
            # A preemption shows that the cache was full, although it may have drained since.
            fitting = inflight * AIMED_USAGE / max(load.kv_usage, HIGH_USAGE)
            self._cap = max(min(self._cap, fitting), self._config.min_inflight)


LOAD_SECONDS = 2.0

_Sampling = asyncio.Task[Completion]
_Held = tuple[str, Request, asyncio.Future[_Sampling], TokenSource]


def _gist(request: Request) -> Hashable:
    prompt = hash(tuple(request.prompt_ids))  # The ids themselves would be kept once for every turn.
    return request.seed, request.max_tokens, request.stop, prompt, *(image.digest for image in request.images)


class Dispatcher:
    def __init__(self, config: ConcurrencyConfig, lockstep: bool) -> None:
        self.cap, self._lockstep = InflightCap(config), lockstep
        self._load = Load(0.0, 0)
        self._queues: dict[Source, deque[tuple[int, asyncio.Future[None]]]] = defaultdict(deque)
        self._tickets = count()
        self._live: Counter[Source] = Counter()
        self._held: list[_Held] = []
        self._round: asyncio.Future[list[Completion | BaseException]] | None = None
        self._sampled: dict[str, dict[Hashable, _Sampling]] = defaultdict(dict)
        self._parked = 0
        self._pump_due = False

    @asynccontextmanager
    async def slot(self, source: Source) -> AsyncIterator[None]:
        """Held by an episode while it runs. First come, first served."""
        granted = asyncio.get_running_loop().create_future()
        self._queues[source].append((next(self._tickets), granted))
        self._pump_soon()
        try:
            await granted
            yield
        finally:
            if not granted.cancelled():
                self._live[source] -= 1
                self.cap.note_finished()
            self._pump_soon()

    @contextmanager
    def parked(self) -> Iterator[None]:
        """While a live episode waits for others to finish, so that lockstep does not wait for it in turn."""
        self._parked += 1
        self._pump_soon()
        try:
            yield
        finally:
            self._parked -= 1

    async def sample(self, episode_id: str, sampler: TokenSource, request: Request) -> Completion:
        if not self._lockstep:
            return await sampler.sample(request)
        if not (sampling := self._sampled[episode_id].get(_gist(request))):
            turn = asyncio.get_running_loop().create_future()
            self._held.append((episode_id, request, turn, sampler))
            self._pump_soon()
            sampling = await turn
        if self._round:  # all replies of a round come together
            await asyncio.shield(self._round)
        return await asyncio.shield(sampling)

    def forget(self, episode_id: str) -> None:
        self._sampled.pop(episode_id, None)

    def gauges(self) -> Metrics:
        return {
            "inference/inflight": sum(list(self._live.values())),
            "inference/inflight_cap": self.cap.episodes,
            "inference/queued": sum(map(len, list(self._queues.values()))),
            "inference/kv_usage": self._load.kv_usage,
            "inference/preemptions": self._load.preemptions,
        }

    async def track_load(self, sampler: Sampler) -> None:
        """Keep the cap in step with the sampler's load, until cancelled."""
        while True:
            await asyncio.sleep(LOAD_SECONDS)
            self._load = await sampler.load()
            if not self._lockstep:  # where the clock must not shape a batch
                self.cap.observe(self._load, self._live.total())

    def _pump_soon(self) -> None:
        if not self._pump_due:
            self._pump_due = True
            asyncio.get_running_loop().call_soon(self._pump)

    def _pump(self) -> None:
        self._pump_due = False
        self._held = [held for held in self._held if not held[2].cancelled()]
        waiting = len({held[0] for held in self._held}) + self._parked
        if self._lockstep and (self._round or waiting < self._live.total()):
            return
        if not self._grant_slots() and self._held:
            held, self._held = sorted(self._held, key=lambda held: (held[0], held[1].seed)), []
            self._round = asyncio.gather(*map(self._begin, held), return_exceptions=True)
            self._round.add_done_callback(self._end_round)

    def _grant_slots(self) -> bool:
        before = self._live.total()
        while self._live.total() < self.cap.episodes:
            ready = [
                source
                for source, queue in self._queues.items()
                if queue and self._live[source] < (source.config.env.max_inflight or self.cap.episodes)
            ]
            if not ready:
                break
            source = min(ready, key=lambda source: self._queues[source][0][0])
            _, granted = self._queues[source].popleft()
            if not granted.cancelled():
                self._live[source] += 1
                granted.set_result(None)
        return self._live.total() > before

    def _begin(self, held: _Held) -> _Sampling:
        episode_id, request, turn, sampler = held
        sampling = self._sampled[episode_id][_gist(request)] = asyncio.create_task(sampler.sample(request))
        turn.set_result(sampling)
        return sampling

    def _end_round(self, _: object) -> None:
        self._round = None
        self._pump_soon()
