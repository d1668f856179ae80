"""Retaining a path between an episode's turns saves work, and changes nothing else."""

import random

import pytest

from ramet.records import Request
from ramet.sample.engine import prefix_cache
from ramet.sample.engine.prefix_cache import PrefixCache
from ramet.sample.engine.scheduler import Scheduler, SequenceState


def schedule_episodes(seed):
    """Schedule episodes of many turns in a small cache, and list the slots that each step fills."""
    rng = random.Random(seed)
    scheduler = Scheduler(PrefixCache(rng.choice([50, 90, 1000])), step_tokens=rng.choice([8, 100]), max_running=4)
    pending = [(str(episode), [0, 1]) for episode in range(6)]
    batches = []
    for _ in range(400):
        while pending and rng.random() < 0.7:
            episode, prompt = pending.pop(rng.randrange(len(pending)))
            scheduler.waiting.append(SequenceState(Request(prompt, 3, episode_id=episode), list(prompt)))
        if rng.random() < 0.02:
            scheduler.cache.start_version()
        batch = scheduler.schedule()
        batches.append(([(list(seq.slots), start) for seq, start in batch.chunks], scheduler.cache.available))
        for seq in batch.to_sample:
            seq.tokens.append(rng.randrange(2))
            if len(seq.tokens) == len(seq.request.prompt_ids) + 3:
                scheduler.remove(seq)
                length = len(seq.tokens) if len(seq.tokens) < 35 and rng.random() < 0.9 else 2
                pending.append((seq.request.episode_id, [*seq.tokens[:length], rng.randrange(2)]))
    return batches


@pytest.mark.parametrize("seed", range(12))
def test_every_step_is_scheduled_as_if_no_path_were_retained(seed, monkeypatch):
    batches = schedule_episodes(seed)
    monkeypatch.setattr(prefix_cache, "MAX_RETAINED_PATHS", 0)
    assert batches == schedule_episodes(seed)


def test_a_turn_looks_up_only_the_tokens_that_it_adds(monkeypatch):
    looked_up = []
    edge = PrefixCache._next_edge
    monkeypatch.setattr(PrefixCache, "_next_edge", lambda *arguments: looked_up.append(1) or edge(*arguments))
    scheduler = Scheduler(PrefixCache(10_000), step_tokens=100, max_running=4)
    for turn in range(1, 101):
        prompt = list(range(10 * turn))
        seq = SequenceState(Request(prompt, 1, episode_id="episode"), prompt)
        scheduler.waiting.append(seq)
        assert scheduler.schedule().to_sample == [seq]
        scheduler.remove(seq)
    assert len(looked_up) < 2 * 1000
