"""The queue of the rollout buffer: no group goes stale, and it runs ahead only while that saves time."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from ramet.orchestrate.rollout_buffer import GroupQueue


@pytest.mark.parametrize("bound", [0, 1, 4])
@pytest.mark.parametrize("seed", range(8))
async def test_no_group_goes_stale_or_is_dropped_in_whatever_order_they_finish(seed, bound):
    rng, queue = random.Random(seed), GroupQueue(batch_size=8, max_staleness=bound)
    started_at, overtaken = {}, False

    async def play(turns):
        for _ in range(turns):
            await asyncio.sleep(0)

    for step in range(1, 41):
        queue.batches_ahead = rng.randint(0, bound)
        while queue.has_room(steps_left=41 - step):
            queue.add(SimpleNamespace(group_size=rng.choice([2, 2, 4])), None, step)
            queue.entries[-1].task = asyncio.create_task(play(rng.choice([1, 5, 300])))
            started_at[queue.entries[-1]] = step
        batch = await queue.next_batch(step)
        overtaken |= batch != queue.entries[: len(batch)]
        assert 8 <= sum(entry.source.group_size for entry in batch) < 12
        assert all(step - started_at[entry] <= bound for entry in batch)
        queue.remove(batch)
    assert overtaken or not bound
    assert sum(entry.source.group_size for entry in queue.entries) < 8


async def test_the_queue_runs_ahead_while_both_sides_idle_and_falls_back_when_batches_pile_up():
    queue = GroupQueue(batch_size=2, max_staleness=2)
    queue.pace(step_seconds=10, trainer_idle=5, sampler_idle=0.5)
    assert queue.batches_ahead == 0, "the sampler is busy, so more groups would only wait"
    for expected in (1, 2, 2):
        queue.pace(step_seconds=10, trainer_idle=5, sampler_idle=5)
        assert queue.batches_ahead == expected

    while queue.has_room(steps_left=None):
        queue.add(SimpleNamespace(group_size=2), None, next_step=1)
        queue.entries[-1].task = asyncio.create_task(asyncio.sleep(0))
    await asyncio.gather(*(entry.task for entry in queue.entries))
    queue.pace(step_seconds=10, trainer_idle=0, sampler_idle=5)
    assert len(queue.entries) == 3 and queue.batches_ahead == 1
