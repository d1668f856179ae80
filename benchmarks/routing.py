"""Simulates the real router and the real cap on episodes in flight, over engines that are only a KV cache.

    python benchmarks/routing.py [--ticks 3000]

At each tick, every running episode grows by 64 tokens. An engine that overflows preempts its newest episodes, which
lose their tokens. Half-way, episodes become three times as long, and an eighth of the engines leave for a while.
The report compares a cap that follows the KV usage with two fixed caps.
"""

import random
from dataclasses import dataclass
from itertools import count
from statistics import mean

from common import argument_parser

from ramet.orchestrate.config import ConcurrencyConfig
from ramet.orchestrate.dispatch import InflightCap
from ramet.records import Load
from ramet.sample.remote.router import Router

ENGINES = 64
CACHE_TOKENS = 200_000
GROUP_SIZE = 8
PROMPT_TOKENS = 500
TOKENS_PER_TICK = 64
MAX_INFLIGHT = 16_384
CAPS = {
    "following KV usage, from 1024": ConcurrencyConfig(initial_inflight=1024, max_inflight=MAX_INFLIGHT),
    "following KV usage, from the most": ConcurrencyConfig(max_inflight=MAX_INFLIGHT),
    "fixed at 1024": ConcurrencyConfig(min_inflight=1024, max_inflight=1024),
    "fixed at 8192": ConcurrencyConfig(min_inflight=8192, max_inflight=8192),
}


@dataclass
class Episode:
    """A simulated episode, which ends once it has `final_tokens` tokens."""

    id: str
    group_id: str
    final_tokens: int
    tokens: int = PROMPT_TOKENS
    engine: int | None = None


class Simulation:
    """The episodes and engines under one cap, and the statistics of the ticks so far."""

    def __init__(self, config: ConcurrencyConfig) -> None:
        self._rng = random.Random(0)
        self._router = Router()
        self._cap = InflightCap(config)
        self._episode_numbers = count()
        self._running: list[Episode] = []
        """The episodes in flight, oldest first."""
        self._kv_usages: list[float] = []
        self._imbalances: list[float] = []
        self._finished_tokens = 0
        self._lost_tokens = 0
        self._preemptions = 0
        self._needless_moves = 0

    def tick(self, median_reply_tokens: int, absent_engines: range) -> None:
        self._update_engines(absent_engines)
        self._start_episodes(median_reply_tokens)
        cached_tokens = self._grow_episodes(absent_engines)
        self._finish_episodes()
        self._cap.observe(Load(max(cached_tokens) / CACHE_TOKENS, self._preemptions), len(self._running))
        self._kv_usages.append(mean(cached_tokens) / CACHE_TOKENS)
        episode_counts = self._router.open_episodes.values()
        self._imbalances.append(max(episode_counts) / mean(episode_counts))

    def report(self) -> str:
        lost_share = self._lost_tokens / (self._lost_tokens + self._finished_tokens)
        return (
            f"mean KV usage {mean(self._kv_usages):.2f};"
            f" {self._preemptions:,} preemptions, which threw away {lost_share:.1%} of the sampled tokens;"
            f" the busiest engine has {mean(self._imbalances):.2f}x the mean's episodes;"
            f" {self._needless_moves} episodes moved without cause"
        )

    def _update_engines(self, absent_engines: range) -> None:
        for engine in range(ENGINES):
            if engine not in absent_engines:
                self._router.join(engine)
            elif engine in self._router.open_episodes:
                self._router.leave(engine)

    def _start_episodes(self, median_reply_tokens: int) -> None:
        while len(self._running) < self._cap.episodes:
            number = next(self._episode_numbers)
            length_factor = min(self._rng.lognormvariate(0, 0.6), 5)
            final_tokens = PROMPT_TOKENS + int(median_reply_tokens * length_factor)
            self._running.append(Episode(str(number), str(number // GROUP_SIZE), final_tokens))

    def _grow_episodes(self, absent_engines: range) -> list[int]:
        """Grow the episodes that fit in their engine's cache, and preempt the rest. Return each cache's tokens."""
        cached_tokens = dict.fromkeys(self._router.open_episodes, 0)
        for episode in self._running:
            engine = self._router.place(episode.id, episode.group_id)
            if episode.engine not in (None, engine) and episode.engine not in absent_engines:
                self._needless_moves += 1
            episode.engine = engine
            if cached_tokens[engine] + episode.tokens + TOKENS_PER_TICK <= CACHE_TOKENS:
                episode.tokens += TOKENS_PER_TICK
                cached_tokens[engine] += episode.tokens
            elif episode.tokens > PROMPT_TOKENS:
                self._preemptions += 1
                self._lost_tokens += episode.tokens - PROMPT_TOKENS
                episode.tokens = PROMPT_TOKENS
        return list(cached_tokens.values())

    def _finish_episodes(self) -> None:
        for episode in self._running:
            if episode.tokens >= episode.final_tokens:
                self._finished_tokens += episode.tokens - PROMPT_TOKENS
                self._router.release(episode.id)
                self._cap.note_finished()
        self._running = [episode for episode in self._running if episode.tokens < episode.final_tokens]


def simulate(config: ConcurrencyConfig, ticks: int) -> str:
    simulation = Simulation(config)
    half_way = ticks // 2
    outage = range(half_way, ticks * 2 // 3)
    for tick in range(ticks):
        median_reply_tokens = 2000 if tick < half_way else 6000
        absent_engines = range(ENGINES // 8 if tick in outage else 0)
        simulation.tick(median_reply_tokens, absent_engines)
    return simulation.report()


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--ticks", type=int, default=3000)
    ticks = parser.parse_args().ticks
    for name, config in CAPS.items():
        print(f"{name}: {simulate(config, ticks)}", flush=True)


if __name__ == "__main__":
    main()
