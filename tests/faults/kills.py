"""Kills a run's processes at seeded moments, resumes it, and checks what survives.

python -m tests.faults.kills [--kills 100] [--seed 0]
"""

import argparse
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.runs import lines, rl_config, same_weights, source, status, steps

GROUP, SAVE_INTERVAL, STEPS_PER_KILL = 4, 3, 8
MOMENTS = "any", "any", "save", "update", "start"


@dataclass(frozen=True)
class Scenario:
    kind: str
    victims: tuple[str, ...]
    exact: bool
    """Whether its weights must equal those of a run that nobody disturbs."""
    settings: dict = field(default_factory=dict)

    def config(self, model, folder, name, steps):
        """Two epochs, of `steps` together."""
        config = {"epochs": 2, "max_steps": None, "ckpt": {"interval": SAVE_INTERVAL, "keep_last": 2}} | self.settings
        if self.kind == "sft":
            data = {"type": "fake", "size": 2 * steps, "batch_size": 4, "seq_len": 40}
            places = {"output_dir": str(folder), "run": {"name": name}, "model": {"name": str(model)}}
            return config | places | {"data": data, "optim": {"lr": 1e-3}}
        tasks = source("with_a_daemon", count=steps, jitter=0.02, turns=2) | {"select": {"shuffle": True}}
        held_out = {"interval": 7, "source": [source("letters", workers=0, count=2)]}
        held_out["sampling"] = {"max_completion_tokens": 3}
        settings = {"max_off_policy_steps": 0 if self.exact else 2, "eval": held_out}
        return rl_config(model, folder, [tasks], name, settings, **config) | {"trainer": {"optim": {"lr": 1e-3}}}


_ENGINE = {"inference": {"health_interval": 1}, "deployment": {"num_infer_devices": 1}}
_CLUSTER = {"deployment": {"num_train_devices": 2, "num_infer_devices": 1}, "weight_broadcast": {"type": "collective"}}
_ANYONE = "launcher", "rank", "engine", "worker"
SCENARIOS = {
    "RL, an engine, updates by file": Scenario("rl", _ANYONE, False, _ENGINE),
    "RL, two ranks and an engine, collective updates": Scenario("rl", _ANYONE, False, _ENGINE | _CLUSTER),
    "RL, deterministic": Scenario("rl", ("launcher", "worker"), True, {"deterministic": True}),
    "SFT, two ranks": Scenario("sft", ("launcher", "rank"), True, {"deployment": {"num_train_devices": 2}}),
    "SFT": Scenario("sft", ("launcher",), True),
}


class Launch:
    """One attempt at a run, in a process of its own."""

    def __init__(self, kind, config, *flags):
        self.run = Path(config["output_dir"], config["run"]["name"])
        file, self.output = self.run.with_suffix(".json"), self.run.with_suffix(".out")
        file.write_text(json.dumps(config))
        with self.output.open("w") as output:
            command = [sys.executable, "-m", "ramet", kind, "@", file, *flags]
            self.process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        self.family = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.alive:
            self.process.kill()
        self.process.wait()

    @property
    def alive(self):
        return self.process.poll() is None

    @property
    def steps_done(self):
        return len(re.findall(r"^step +\d+  (?:reward|loss)", self.output.read_text(), re.MULTILINE))

    def until(self, condition, seconds=300):
        """False if the launcher ends first."""
        deadline = time.monotonic() + seconds
        while self.alive and not condition():
            assert time.monotonic() < deadline, f"it hangs:\n{self.output.read_text()}"
            time.sleep(0.003)
        return self.alive

    def advance(self, count):
        goal = self.steps_done + count
        return self.until(lambda: self.steps_done >= goal)

    def find(self, role):
        """Its processes of that role. It notes all of them, for `seconds_to_the_last_death`."""
        found = {"launcher": [self.process]}
        with suppress(psutil.Error):
            for process in self.process.children(recursive=True):
                self.family.add(process)
                with suppress(psutil.Error):
                    found.setdefault(_role(process), []).append(process)
        return found.get(role, [])

    def seconds_to_the_last_death(self):
        started = time.monotonic()
        while survivors := [process for process in self.family if _lives(process)]:
            assert time.monotonic() - started < 10, f"these outlived the launcher: {survivors}"
            time.sleep(0.05)
        return time.monotonic() - started


def _role(process):
    command = process.cmdline()
    if "ramet.env.worker" in command:
        return "worker" if "ramet.env.worker" in process.parent().cmdline() else "guard"
    if "ramet.launch.cluster.rank" in command and "torch.distributed.run" not in command:
        return "rank"
    return "engine" if "serve" in command else "other"


def _lives(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _strike(launch, victim, moment, chance):
    """Returns the moment that was really hit, or None if the run ended first."""
    # An engine that dies again before it has served is not meant to come back for ever.
    if moment == "start" and victim == "launcher" and not launch.steps_done:
        time.sleep(chance.uniform(0, 6))
    elif not launch.advance(chance.randint(3 if victim == "engine" else 1, 5)):
        return None
    if not (targets := launch.find(victim)):
        return None
    target, hit = chance.choice(targets), "any" if launch.steps_done else "start"
    if moment == "save":
        hit = launch.until(lambda: any(launch.run.glob("checkpoints/.*.draft"))) and moment
    elif moment == "update" and (launch.run / "weights").is_dir():
        staged = set(os.listdir(launch.run / "weights"))
        hit = launch.until(lambda: set(launch.run.glob("weights/*")) - {launch.run / "weights" / n for n in staged})
        hit = hit and moment
    else:
        time.sleep(chance.uniform(0, 0.15))
    with suppress(psutil.NoSuchProcess):
        if hit and (hit == "start" or status(launch.run) == "running"):
            target.send_signal(signal.SIGKILL)
            return hit
    return None


def survive(scenario, blows, model, folder, chance):
    """`blows` are (victim, moment). Returns those that landed, and the longest that a process outlived its launcher."""
    count = STEPS_PER_KILL * len(blows) + 2 * SAVE_INTERVAL
    config, blows, landed, outlived = scenario.config(model, folder, "struck", count), list(blows), [], 0.0
    while True:
        with Launch(scenario.kind, config, "--resume") as launch:
            fatal = None
            while blows and launch.alive and not fatal:
                if hit := _strike(launch, *blows[0], chance):
                    landed.append((victim := blows.pop(0)[0], hit))
                    fatal = victim if victim in ("launcher", "rank") else None
            launch.until(lambda: False)
            outlived = max(outlived, launch.seconds_to_the_last_death())
            said, code = launch.output.read_text(), launch.process.returncode
        if not fatal:
            assert code == 0 and status(launch.run) == "done", said
            break
        if fatal == "rank":
            assert code == 1 and re.search(r"failed: Trainer rank \d died. See \S+rank-\d.log", said), said
    check_history(launch.run, scenario, count)
    if scenario.exact:
        with Launch(scenario.kind, scenario.config(model, folder, "spared", count)) as spared:
            spared.until(lambda: False)
        assert same_weights(launch.run, spared.run), "the weights differ from those of an undisturbed run"
    return landed, outlived


def check_history(run, scenario, count):
    assert [line["step"] for line in steps(run)] == list(range(1, count + 1))
    if scenario.kind == "sft":
        assert [line["data/epoch"] for line in steps(run)] == [2 * step / count for step in range(1, count + 1)]
        return
    assert [line["step"] for line in lines(run, "metrics") if "time/eval" in line] == [*range(0, count, 7), count]
    trained = lines(run, "episodes", kind="train")
    uses = Counter((episode["epoch"], episode["task_id"]) for episode in trained)
    assert uses == {(epoch, task): GROUP for epoch in range(2) for task in range(count)}
    assert all(episode["outcome"] == "ok" or episode["error"] for episode in trained)


def main():
    from tests import tiny

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args, root = parser.parse_args(), Path(tempfile.mkdtemp(prefix="kills-"))
    os.environ["OMP_NUM_THREADS"], model = "1", tiny.save(root / "model")
    print(f"The runs are in {root}", flush=True)

    def trial(name):
        scenario, chance = SCENARIOS[name], random.Random(f"{args.seed} {name}")
        owed = -(-args.kills * len(scenario.victims) // sum(len(each.victims) for each in SCENARIOS.values()))
        landed, outlived = [], 0.0
        while len(landed) < owed:
            victims = [scenario.victims[n % len(scenario.victims)] for n in range(len(landed), owed)][:16]
            blows = [(victim, chance.choice(MOMENTS)) for victim in chance.sample(victims, len(victims))]
            more, longest = survive(scenario, blows, model, Path(tempfile.mkdtemp(dir=root)), chance)
            landed, outlived = landed + more, max(outlived, longest)
        print(f"{name}: passed {len(landed)} kills; the last process went after {outlived:.1f} s", flush=True)
        return landed

    with ThreadPoolExecutor(2) as threads:
        landed = [blow for blows in threads.map(trial, SCENARIOS) for blow in blows]
    print(f"{len(landed)} kills of {dict(Counter(v for v, _ in landed))}, at {dict(Counter(m for _, m in landed))}")


if __name__ == "__main__":
    main()
