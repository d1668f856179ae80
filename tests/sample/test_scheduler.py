import random

import pytest

from ramet.records import Request
from ramet.sample.cache import PrefixCache
from ramet.sample.scheduler import Job, Scheduler


@pytest.mark.parametrize("seed", range(40))
def test_every_job_finishes_and_reads_only_its_own_prefix(seed):
    """Under arrivals, departures and new versions, with a slot's content simulated as the prefix that wrote it."""
    rng = random.Random(seed)
    cache = PrefixCache(rng.choice([20, 30, 200]))
    scheduler = Scheduler(cache, step_tokens=rng.choice([3, 8, 100]), max_running=rng.choice([2, 16]))
    arrivals = [[rng.randrange(2) for _ in range(rng.randint(1, 12))] for _ in range(40)]
    content, version, born = {}, 0, {}
    for _ in range(5000):
        while arrivals and rng.random() < 0.5:
            prompt = arrivals.pop()
            scheduler.waiting.append(job := Job(Request(prompt, rng.randint(1, 8)), list(prompt)))
            born[job] = version
        if rng.random() < 0.05:
            cache.start_version()
            version += 1
        if scheduler.running and rng.random() < 0.03:
            scheduler.remove(rng.choice(scheduler.running))
        plan = scheduler.plan()
        written = [
            (job.slots[at], job.tokens[: at + 1]) for job, start in plan.spans for at in range(start, len(job.slots))
        ]
        assert len(dict(written)) == len(written), "a token runs twice in one step"
        content |= {slot: (prefix, version) for slot, prefix in written}
        for job in plan.sampling:
            assert [content[slot][0] for slot in job.slots] == [job.tokens[: n + 1] for n in range(len(job.tokens))]
            assert all(content[slot][1] >= born[job] for slot in job.slots), "it read entries of older weights"
            assert job.slots[-1] in dict(written)
            job.tokens.append(rng.randrange(2))
            if len(job.tokens) == len(job.request.prompt_ids) + job.request.max_tokens:
                scheduler.remove(job)
        if not (arrivals or scheduler.running or scheduler.waiting):
            break
    assert not (arrivals or scheduler.running or scheduler.waiting)
    assert cache.available == cache.capacity
