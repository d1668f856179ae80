"""Suspended time counts against no timeout, and busy time does."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from ramet.system import clock
from tests.env.workers import unruly_environments

LAUNCHER = """
import asyncio, json, sys
from pathlib import Path
from ramet import clock
from ramet.env import process
from ramet.env.jobs import Attempt
from ramet.env.config import EnvConfig
from ramet.env.workers.pool import WorkerPool
from ramet.env.jobs import RolloutJob
from contextlib import nullcontext

async def main(environment, folder):
    process.FROZEN_SECONDS = 2
    config = EnvConfig(id=environment, args={"began": f"{folder}/began"}, timeout={"rollout": 2, "idle": 2})
    pool = WorkerPool("s", config, Path(folder, "log"))
    await pool.start()
    async with asyncio.timeout(2):
        job = RolloutJob({}, "episode", 0, "", "secret")
        ending = await pool.run(lambda: nullcontext((job, Attempt(None))))
    await pool.close()
    print(json.dumps([ending.outcome, ending.error]))

clock.run(main(*sys.argv[1:]))
"""


@pytest.mark.parametrize("stopped", [["launcher"], ["worker", "launcher"], ["worker", "guard", "launcher"]])
def test_an_episode_outlasts_a_suspension_that_is_longer_than_all_its_deadlines(tmp_path, stopped):
    command = [sys.executable, "-c", LAUNCHER, f"{unruly_environments.__file__}:patient", str(tmp_path)]
    began = tmp_path / "began"
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        while launcher.poll() is None and not (began.exists() and began.read_text()):
            time.sleep(0.01)
        worker, guard = map(int, began.read_text().split())
        ids = {"launcher": launcher.pid, "guard": guard, "worker": worker}
        for name in stopped:
            os.kill(ids[name], signal.SIGSTOP)
        time.sleep(2.6)
        (tmp_path / "began.resumed").touch()
        for name in reversed(stopped):
            os.kill(ids[name], signal.SIGCONT)
        assert json.loads(launcher.communicate()[0]) == ["ok", None]
    assert len(list(tmp_path.glob("log.worker-*"))) == 1


def test_a_launcher_that_holds_the_gil_still_times_things_out():
    async def wait_after_hogging():
        async with asyncio.timeout(0.6):
            interval = sys.getswitchinterval()
            sys.setswitchinterval(100)  # The clock's thread gets no turn.
            end = time.process_time() + 0.7
            while time.process_time() < end:
                pass
            sys.setswitchinterval(interval)
            await asyncio.sleep(0.05)

    with pytest.raises(TimeoutError):
        clock.run(wait_after_hogging())
