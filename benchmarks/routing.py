"""Simulates the real router and the real cap on episodes in flight, over engines that are only a KV cache.

    python benchmarks/routing.py

Each tick, every running episode grows by 64 tokens. An engine that overflows preempts its newest episodes, which
lose their tokens. Half-way, episodes become three times as long, and an eighth of the engines leave for a while.
"""

import random
from dataclasses import dataclass
from itertools import count
from statistics import mean

from ramet.orchestrate.config import ConcurrencyConfig
from ramet.orchestrate.dispatch import InflightCap
from ramet.records import Load
from ramet.sample.remote.router import Router

ENGINES, CACHE_TOKENS, GROUP_SIZE, PROMPT_TOKENS, TOKENS_PER_TICK, TICKS = 64, 200_000, 8, 500, 64, 3000
MAX_INFLIGHT = 16_384


@dataclass
class Episode:
    id: str
    group: str
    length: int
    tokens: int = PROMPT_TOKENS
    engine: int | None = None


def simulate(config: ConcurrencyConfig) -> str:
    rng, router, cap, numbers = random.Random(0), Router(), InflightCap(config), count()
    live: list[Episode] = []
    usages, balance = [], []
    finished_tokens = lost_tokens = preemptions = moves = 0
    for tick in range(TICKS):
        away = range(ENGINES // 8 if TICKS // 2 <= tick < TICKS * 2 // 3 else 0)
        for engine in range(ENGINES):
            if engine not in away:
                router.join(engine)
            elif engine in router.open_episodes:
                router.leave(engine)
        while len(live) < cap.episodes:
            number, typical = next(numbers), 2000 if tick < TICKS // 2 else 6000
            length = PROMPT_TOKENS + int(typical * min(rng.lognormvariate(0, 0.6), 5))
            live.append(Episode(str(number), str(number // GROUP_SIZE), length))
        used = dict.fromkeys(router.open_episodes, 0)
        for episode in live:  # oldest first
            engine = router.place(episode.id, episode.group)
            moves += episode.engine not in (None, engine, *away)
            episode.engine = engine
            if used[engine] + episode.tokens + TOKENS_PER_TICK <= CACHE_TOKENS:
                episode.tokens += TOKENS_PER_TICK
                used[engine] += episode.tokens
            elif episode.tokens > PROMPT_TOKENS:
                preemptions, lost_tokens = preemptions + 1, lost_tokens + episode.tokens - PROMPT_TOKENS
                episode.tokens = PROMPT_TOKENS
        for episode in live:
            if episode.tokens >= episode.length:
                finished_tokens += episode.tokens - PROMPT_TOKENS
                router.release(episode.id)
                cap.note_finished()
        live = [episode for episode in live if episode.tokens < episode.length]
        cap.observe(Load(max(used.values()) / CACHE_TOKENS, preemptions), len(live))
        usages.append(mean(used.values()) / CACHE_TOKENS)
        balance.append(max(router.open_episodes.values()) / mean(router.open_episodes.values()))
    return (
        f"mean KV usage {mean(usages):.2f}; {preemptions:,} preemptions, which threw away"
        f" {lost_tokens / (lost_tokens + finished_tokens):.1%} of the sampled tokens;"
        f" the busiest engine has {mean(balance):.2f}x the mean's episodes; {moves} episodes moved without cause"
    )


if __name__ == "__main__":
    for name, config in {
        "following KV usage, from 1024": ConcurrencyConfig(initial_inflight=1024, max_inflight=MAX_INFLIGHT),
        "following KV usage, from the most": ConcurrencyConfig(max_inflight=MAX_INFLIGHT),
        "fixed at 1024": ConcurrencyConfig(min_inflight=1024, max_inflight=1024),
        "fixed at 8192": ConcurrencyConfig(min_inflight=8192, max_inflight=8192),
    }.items():
        print(f"{name}: {simulate(config)}", flush=True)
