import asyncio
import random
from types import SimpleNamespace

import pytest

from ramet.orchestrate.rollout_buffer import RolloutBuffer


@pytest.mark.parametrize("bound", [0, 1, 4])
@pytest.mark.parametrize("seed", range(8))
async def test_no_group_goes_stale_or_is_dropped_in_whatever_order_they_finish(seed, bound):
    rng, buffer = random.Random(seed), RolloutBuffer(batch_size=8, bound=bound)
    started_at, overtaken = {}, False

    async def play(turns):
        for _ in range(turns):
            await asyncio.sleep(0)

    for step in range(1, 41):
        buffer.batches_ahead = rng.randint(0, bound)
        while buffer.has_room(steps_left=41 - step):
            buffer.add(SimpleNamespace(group_size=rng.choice([2, 2, 4])), None, step)
            buffer.entries[-1].running = asyncio.create_task(play(rng.choice([1, 5, 300])))
            started_at[buffer.entries[-1]] = step
        batch = await buffer.next_batch(step)
        overtaken |= batch != buffer.entries[: len(batch)]
        assert 8 <= sum(entry.source.group_size for entry in batch) < 12
        assert all(step - started_at[entry] <= bound for entry in batch)
        buffer.remove(batch)
    assert overtaken or not bound
    assert sum(entry.source.group_size for entry in buffer.entries) < 8
