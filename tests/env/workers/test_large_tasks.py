"""A task is sent to a worker once for its whole group, and large tasks are read a few at a time."""

import asyncio
import socket

import numpy as np

from ramet.env import tasks
from ramet.env.jobs import JobResult, RolloutJob
from ramet.env.tasks import TaskReader
from ramet.env.workers.protocol import Channel


def test_a_read_is_bounded_by_bytes_and_the_next_goes_on_from_there(monkeypatch):
    monkeypatch.setattr(tasks, "FETCH_BYTES", 2500)
    rows = [{"id": index, "text": "x" * size} for index, size in enumerate([1000, 1000, 1000, 9000, 1, 1])]
    for reader in (TaskReader(rows), TaskReader(lambda: iter(rows))):
        reads = [reader.read(list(range(start, 64))) for start in (0, 3, 4, 6)]
        assert reads == [rows[:3], rows[3:4], rows[4:], []]


async def test_siblings_share_a_tasks_texts_but_not_what_a_rollout_can_change():
    started = asyncio.Queue()
    ended = asyncio.Queue()
    launcher_end, worker_end = socket.socketpair()
    launcher = await Channel.open(launcher_end, lambda verb, number, result: ended.put_nowait(number))
    worker = await Channel.open(worker_end, lambda verb, number, rollout: started.put_nowait(rollout.task))
    task = {"text": "x" * 10**6, "cases": [{"inputs": [1, 2]}], "seen": {1}, "board": np.zeros(2)}

    async def start(number):
        launcher.send("start", number, RolloutJob(task, f"episode-{number}", 0, "", ""))
        return await started.get()

    first = await start(1)
    first["cases"][0]["inputs"].append(3)
    first["seen"].add(2)
    first["board"] += 1
    second = await start(2)
    assert second["text"] is first["text"]
    assert (second["cases"], second["seen"], second["board"].tolist()) == ([{"inputs": [1, 2]}], {1}, [0, 0])
    for number in (1, 2):
        worker.send("end", number, JobResult("ok"))
        await ended.get()
    later = await start(3)
    assert later["text"] == first["text"] and later["text"] is not first["text"], "the worker had let the task go"
    launcher.close()
    worker.close()
