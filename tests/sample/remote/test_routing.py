"""Which engine an episode goes to, and how the engines' load limits the number of episodes in flight."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from ramet.orchestrate.config import ConcurrencyConfig
from ramet.orchestrate.dispatch import InflightCap
from ramet.records import Load
from ramet.sample.remote import pool
from ramet.sample.remote.router import Router


@pytest.mark.parametrize("seed", range(5))
def test_episodes_stay_put_and_a_new_group_goes_to_the_least_loaded_of_64(seed):
    rng = random.Random(seed)
    router = Router()
    placed = {}
    live = set(range(64))
    for engine in live:
        router.join(engine)
    for group in range(1000):
        load = Counter(placed.values())
        engines = {router.place(f"{group}-{sibling}", str(group)) for sibling in range(4)}
        assert len(engines) == 1 and load[min(engines)] == min(load[engine] for engine in live)
        placed |= {f"{group}-{sibling}": min(engines) for sibling in range(4)}
        for episode in rng.sample(sorted(placed), 3):
            assert router.place(episode, episode.split("-")[0]) == placed.pop(episode)
            router.release(episode)
        if group % 20 == 0:
            engine = rng.randrange(64)
            if engine in live:
                router.leave(engine)
            else:
                router.join(engine)
            live ^= {engine}
            placed = {episode: engine for episode, engine in placed.items() if engine in live}
    assert router.open_episodes == {engine: list(placed.values()).count(engine) for engine in live}


def test_the_engines_count_as_idle_while_few_of_the_peak_requests_are_open(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(pool, "time", SimpleNamespace(monotonic=lambda: clock.now))
    timer = pool._IdleTimer()
    for change, idle_seconds in [(0, 1), (8, 1), (-5, 1), (-1, 2)]:
        timer.add_open_requests(change)
        clock.now += 1
        assert timer.seconds == idle_seconds
    timer.reset_peak()
    clock.now += 1
    assert timer.seconds == 2


@pytest.mark.parametrize(("usage", "factor"), [(0.0, 1.2), (0.4, 1.1), (0.8, 1.0)])
def test_the_cap_grows_by_the_formula_in_a_turnover(usage, factor):
    cap = InflightCap(ConcurrencyConfig(initial_inflight=1000, max_inflight=5000))
    cap.observe(Load(usage, 0), inflight=1000)
    finished = 0
    while finished < (1000 + cap.episodes) / 2:
        cap.note_finished()
        finished += 1
    assert cap.episodes == pytest.approx(1000 * factor, rel=0.002)


@pytest.mark.parametrize(
    ("load", "inflight", "expected"),
    [(Load(0.9, 0), 450, 350), (Load(0.5, 1), 400, 350), (Load(0.79, 0), 400, 1000), (Load(1.0, 0), 10, 16)],
)
def test_the_cap_is_cut_by_usage_or_a_preemption(load, inflight, expected):
    cap = InflightCap(ConcurrencyConfig(min_inflight=16, max_inflight=1000))
    cap.observe(load, inflight)
    assert cap.episodes == pytest.approx(expected, abs=1)
