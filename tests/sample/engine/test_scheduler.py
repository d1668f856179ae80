import random

import pytest

from ramet.records import Request
from ramet.sample.engine.prefix_cache import PrefixCache
from ramet.sample.engine.scheduler import CPU_SHARES, Client, Scheduler, SequenceState, Shares


@pytest.mark.parametrize("client_count", [0, 5])
@pytest.mark.parametrize("seed", range(40))
def test_every_job_finishes_and_reads_only_its_own_prefix(seed, client_count):
    """Under arrivals, departures and new versions, with a slot's content simulated as the prefix that wrote it."""
    rng = random.Random(seed)
    cache = PrefixCache(rng.choice([20, 30, 200]))
    shares = Shares(jobs=40, most_tokens=rng.choice([1, 5]), least_tokens=1)
    scheduler = Scheduler(cache, step_tokens=rng.choice([3, 8, 100]), max_running=rng.choice([2, 16]), shares=shares)
    clients = [None, *(Client(shares) for _ in range(client_count))]
    arrivals = [[rng.randrange(2) for _ in range(rng.randint(1, 12))] for _ in range(40)]
    content, version, born = {}, 0, {}
    for _ in range(5000):
        while arrivals and rng.random() < 0.5:
            prompt = arrivals.pop()
            job = SequenceState(Request(prompt, rng.randint(1, 8)), list(prompt), client=rng.choice(clients))
            scheduler.waiting.append(job)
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
        for job in plan.to_sample:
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


def submit(scheduler, prompts, client):
    jobs = [SequenceState(Request(prompt, 1000), list(prompt), client=client) for prompt in prompts]
    scheduler.waiting.extend(jobs)
    return jobs


def step(scheduler):
    """Returns the jobs that sampled, and how many tokens ran."""
    plan = scheduler.plan()
    tokens = sum(len(job.slots) - start for job, start in plan.spans)
    for job in plan.to_sample:
        job.tokens.append(0)
    return plan.to_sample, tokens


@pytest.mark.parametrize(
    ("prompts", "capacity", "max_running"),
    [
        ([[n] for n in range(32)], 10_000, 256),
        ([[n] for n in range(32)], 100, 256),
        ([[n] for n in range(32)], 10_000, 32),
        ([[1] * 2000], 10_000, 256),
        ([[n] * 500 for n in range(32)], 10_000, 256),
    ],
    ids=["many choices", "a full cache", "a full batch", "a long prompt", "many long prompts"],
)
def test_a_small_request_samples_in_every_step_and_those_steps_are_small(prompts, capacity, max_running):
    scheduler = Scheduler(PrefixCache(capacity), 1024, max_running)
    submit(scheduler, prompts, Client(CPU_SHARES))
    assert all(0 < step(scheduler)[1] <= CPU_SHARES.most_tokens for _ in range(3))
    (small,) = submit(scheduler, [[99, 99]], Client(CPU_SHARES))
    for _ in range(4):
        sampled, tokens = step(scheduler)
        assert small in sampled
        assert 2 < tokens <= 2 + CPU_SHARES.least_tokens  # The large request goes on too.


def test_the_jobs_of_a_run_fill_each_step_in_the_order_of_their_arrival():
    scheduler = Scheduler(PrefixCache(10_000), 1024, 256)
    jobs = submit(scheduler, [[0] * 2000, *([n] for n in range(1, 300))], None)
    assert step(scheduler) == ([], 1024)
    assert step(scheduler) == (jobs[:49], 1024)
    assert step(scheduler) == (jobs[:256], 256)
