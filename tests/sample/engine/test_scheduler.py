"""The scheduler finishes every sequence, never mixes up cached prefixes, and shares steps fairly between clients."""

import random

import pytest

from ramet.records import Request
from ramet.sample.engine.prefix_cache import PrefixCache
from ramet.sample.engine.scheduler import CPU_SHARE, Client, FairShare, Scheduler, SequenceState


@pytest.mark.parametrize("client_count", [0, 5])
@pytest.mark.parametrize("seed", range(40))
def test_every_sequence_finishes_and_reads_only_its_own_prefix(seed, client_count):
    """Sequences come and go, and versions change. Each slot's content is simulated as the prefix that wrote it."""
    rng = random.Random(seed)
    cache = PrefixCache(rng.choice([20, 30, 200]))
    share = FairShare(max_sequences=40, max_tokens=rng.choice([1, 5]), min_tokens=1)
    scheduler = Scheduler(cache, step_tokens=rng.choice([3, 8, 100]), max_running=rng.choice([2, 16]), share=share)
    clients = [None, *(Client(share) for _ in range(client_count))]
    arrivals = [[rng.randrange(2) for _ in range(rng.randint(1, 12))] for _ in range(40)]
    content = {}
    version = 0
    arrival_version = {}
    for _ in range(5000):
        while arrivals and rng.random() < 0.5:
            prompt = arrivals.pop()
            seq = SequenceState(Request(prompt, rng.randint(1, 8)), list(prompt), client=rng.choice(clients))
            scheduler.waiting.append(seq)
            arrival_version[seq] = version
        if rng.random() < 0.05:
            cache.start_version()
            version += 1
        if scheduler.running and rng.random() < 0.03:
            scheduler.remove(rng.choice(scheduler.running))
        batch = scheduler.schedule()
        written = [
            (seq.slots[at], seq.tokens[: at + 1]) for seq, start in batch.chunks for at in range(start, len(seq.slots))
        ]
        assert len(dict(written)) == len(written), "a token runs twice in one step"
        content |= {slot: (prefix, version) for slot, prefix in written}
        for seq in batch.to_sample:
            assert [content[slot][0] for slot in seq.slots] == [seq.tokens[: n + 1] for n in range(len(seq.tokens))]
            assert all(content[slot][1] >= arrival_version[seq] for slot in seq.slots), (
                "it read entries of older weights"
            )
            assert seq.slots[-1] in dict(written)
            seq.tokens.append(rng.randrange(2))
            if len(seq.tokens) == len(seq.request.prompt_ids) + seq.request.max_tokens:
                scheduler.remove(seq)
        if not (arrivals or scheduler.running or scheduler.waiting):
            break
    assert not (arrivals or scheduler.running or scheduler.waiting)
    assert cache.available == cache.capacity


def submit(scheduler, prompts, client):
    sequences = [SequenceState(Request(prompt, 1000), list(prompt), client=client) for prompt in prompts]
    scheduler.waiting.extend(sequences)
    return sequences


def step(scheduler):
    """Simulate a step, and return the sequences that sampled and the number of tokens that ran."""
    batch = scheduler.schedule()
    tokens = sum(len(seq.slots) - start for seq, start in batch.chunks)
    for seq in batch.to_sample:
        seq.tokens.append(0)
    return batch.to_sample, tokens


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
    submit(scheduler, prompts, Client(CPU_SHARE))
    assert all(0 < step(scheduler)[1] <= CPU_SHARE.max_tokens for _ in range(3))
    (small,) = submit(scheduler, [[99, 99]], Client(CPU_SHARE))
    for _ in range(4):
        sampled, tokens = step(scheduler)
        assert small in sampled
        assert 2 < tokens <= 2 + CPU_SHARE.min_tokens  # The large request goes on too.


def test_the_sequences_of_a_run_fill_each_step_in_the_order_of_their_arrival():
    scheduler = Scheduler(PrefixCache(10_000), 1024, 256)
    sequences = submit(scheduler, [[0] * 2000, *([n] for n in range(1, 300))], None)
    assert step(scheduler) == ([], 1024)
    assert step(scheduler) == (sequences[:49], 1024)
    assert step(scheduler) == (sequences[:256], 256)
