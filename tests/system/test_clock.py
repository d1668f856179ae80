"""Suspended time counts against no timeout, and busy time does."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from ramet.system import clock
from tests.servers import until

# Python runs this module at the start of every process of the test. It makes `time.monotonic` jump by a day when the
# file `jump` appears, and leaves a file `seen-<pid>` once the process has read the new time.
SITECUSTOMIZE = """
import os, time
from pathlib import Path

folder = Path(__file__).parent
real_monotonic = time.monotonic

def monotonic():
    if not (folder / "jump").exists():
        return real_monotonic()
    (folder / f"seen-{os.getpid()}").touch()
    return real_monotonic() + 86_400

time.monotonic = monotonic
"""

ENVIRONMENT = """
import asyncio, os
from pathlib import Path
from ramet import Environment

folder = Path(__file__).parent

async def rollout(task, policy):
    async with asyncio.timeout(600):
        (folder / "began").write_text(f"{os.getpid()} {os.getppid()}")
        while not (folder / "resumed").exists():
            await asyncio.sleep(0.05)
    return 1

env = Environment([{}], rollout)
"""

LAUNCHER = """
import asyncio, json, sys
from contextlib import nullcontext
from pathlib import Path
from ramet.env.config import EnvConfig
from ramet.env.jobs import Attempt, RolloutJob
from ramet.env.workers.pool import WorkerPool
from ramet.system import clock

async def main(folder):
    config = EnvConfig(id=f"{folder}/patient.py:env", timeout={"rollout": 600, "idle": 600})
    pool = WorkerPool("s", config, Path(folder, "log"))
    await pool.start()
    async with asyncio.timeout(600):
        job = RolloutJob({}, "episode", 0, "", "secret")
        ending = await pool.run(lambda: nullcontext((job, Attempt(None))))
    await pool.close()
    print(json.dumps([ending.outcome, ending.error]))

clock.run(main(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("stopped", "witness"),
    [(["launcher"], "worker"), (["worker", "launcher"], "reaper"), (["worker", "reaper", "launcher"], None)],
)
def test_an_episode_outlasts_a_suspension_that_is_longer_than_all_its_deadlines(tmp_path, stopped, witness):
    """The `witness` runs on during the suspension, and would end the episode if its clock did too."""
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (tmp_path / "patient.py").write_text(ENVIRONMENT)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-c", LAUNCHER, str(tmp_path)]
    began = tmp_path / "began"
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as launcher:
        try:
            until(lambda: launcher.poll() is not None or (began.exists() and began.read_text()))
            worker, reaper = map(int, began.read_text().split())
            pids = {"launcher": launcher.pid, "reaper": reaper, "worker": worker}
            for name in stopped:
                os.kill(pids[name], signal.SIGSTOP)
                until(lambda pid=pids[name]: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
            (tmp_path / "jump").touch()
            if witness:
                until((tmp_path / f"seen-{pids[witness]}").exists)
            (tmp_path / "resumed").touch()
            for name in reversed(stopped):
                os.kill(pids[name], signal.SIGCONT)
            assert json.loads(launcher.communicate()[0]) == ["ok", None]
        finally:
            launcher.kill()
    assert (tmp_path / f"seen-{launcher.pid}").exists()
    assert len(list(tmp_path.glob("log.worker-*"))) == 1


def test_a_launcher_that_holds_the_gil_still_times_things_out():
    async def wait_after_hogging():
        async with asyncio.timeout(0.6):
            interval = sys.getswitchinterval()
            sys.setswitchinterval(100)  # The clock's thread gets no turn.
            end = time.process_time() + 0.7  # This is CPU time, so the load on the machine makes no difference.
            while time.process_time() < end:
                pass
            sys.setswitchinterval(interval)
            await asyncio.sleep(0.05)

    with pytest.raises(TimeoutError):
        clock.run(wait_after_hogging())
