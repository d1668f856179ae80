"""A path that rests between an episode's turns saves work, and changes nothing else."""

import random

import pytest

from ramet.records import Request
from ramet.sample.engine import prefix_cache
from ramet.sample.engine.prefix_cache import PrefixCache
from ramet.sample.engine.scheduler import Scheduler, SequenceState


def plans_of_episodes(seed):
    """Play episodes of many turns in a small cache, and list the slots that each step fills."""
    rng = random.Random(seed)
    scheduler = Scheduler(PrefixCache(rng.choice([50, 90, 1000])), step_tokens=rng.choice([8, 100]), max_running=4)
    pending = [(str(episode), [0, 1]) for episode in range(6)]
    plans = []
    for _ in range(400):
        while pending and rng.random() < 0.7:
            episode, prompt = pending.pop(rng.randrange(len(pending)))
            scheduler.waiting.append(SequenceState(Request(prompt, 3, episode_id=episode), list(prompt)))
        if rng.random() < 0.02:
            scheduler.cache.start_version()
        plan = scheduler.plan()
        plans.append(([(list(job.slots), start) for job, start in plan.spans], scheduler.cache.available))
        for job in plan.to_sample:
            job.tokens.append(rng.randrange(2))
            if len(job.tokens) == len(job.request.prompt_ids) + 3:
                scheduler.remove(job)
                kept = len(job.tokens) if len(job.tokens) < 35 and rng.random() < 0.9 else 2
                pending.append((job.request.episode_id, [*job.tokens[:kept], rng.randrange(2)]))
    return plans


@pytest.mark.parametrize("seed", range(12))
def test_every_step_is_planned_as_if_no_path_had_rested(seed, monkeypatch):
    plans = plans_of_episodes(seed)
    monkeypatch.setattr(prefix_cache, "MAX_RESTING", 0)
    assert plans == plans_of_episodes(seed)


def test_a_turn_looks_up_only_the_tokens_that_it_adds(monkeypatch):
    looked_up = []
    edge = PrefixCache._edge
    monkeypatch.setattr(PrefixCache, "_edge", lambda *arguments: looked_up.append(1) or edge(*arguments))
    scheduler = Scheduler(PrefixCache(10_000), step_tokens=100, max_running=4)
    for turn in range(1, 101):
        prompt = list(range(10 * turn))
        job = SequenceState(Request(prompt, 1, episode_id="episode"), prompt)
        scheduler.waiting.append(job)
        assert scheduler.plan().sampling == [job]
        scheduler.remove(job)
    assert len(looked_up) < 2 * 1000
