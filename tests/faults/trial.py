"""The fault trial: it injects seeded faults into runs, resumes the runs, and checks that nothing is lost.

python -m tests.faults.trial [--faults 300] [--seed 0]
"""

import argparse
import math
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from tests import tiny
from tests.faults.faulted_run import FAULT_KINDS, MOMENTS, Fault, run_with_faults, undisturbed
from tests.faults.launch import fork_server
from tests.faults.scenarios import SCENARIOS, Scenario

FAULTS_IN_A_RUN = 18
RUNS_FOR_EACH_CORE = 4
"""Only one of these runs has the core. The others are suspended, or wait for it."""


@dataclass
class PlannedRun:
    """The faults that are planned for one run."""

    name: str
    scenario: Scenario
    faults: list[Fault]
    length: int
    longest_orphan: float = 0.0


def plan(total, seed):
    """Share out the faults. A scenario gets every kind that applies to it before it gets any kind again."""
    runs = []
    shares = 0
    for scenario in SCENARIOS.values():
        count = total * (shares + scenario.share) // 100 - total * shares // 100
        shares += scenario.share
        if not count:
            continue
        rng = random.Random(f"{seed} {scenario.name}")
        kinds = [name for name, kind in FAULT_KINDS.items() if kind.role in scenario.roles]
        # Only a kill can strike between any two instructions, so each round has the kills again.
        kills = [name for name in kinds if name.startswith("kill")]
        names = []
        while len(names) < count:
            names += rng.sample(kinds, len(kinds)) + rng.sample(kills, len(kills))
        faults = [Fault(name, rng.choice(MOMENTS)) for name in rng.sample(names[:count], count)]
        run_count = math.ceil(count / FAULTS_IN_A_RUN)
        length = scenario.length_for(math.ceil(count / run_count))
        for index in range(run_count):
            runs.append(PlannedRun(f"{scenario.name}-{index + 1}", scenario, faults[index::run_count], length))
    return runs


class Trial:
    """Carries out planned runs side by side, with at most one at work for each core."""

    def __init__(self, seed, cores):
        self.folder = Path(tempfile.mkdtemp(prefix="faults-"))
        self._seed = seed
        self._threads = RUNS_FOR_EACH_CORE * cores
        self._cores = threading.Semaphore(cores)
        self._model = tiny.save(self.folder / "model")

    def run(self, runs):
        references = [self._reference(planned) for planned in runs]
        with ThreadPoolExecutor(self._threads) as threads:
            list(threads.map(self._run_one, runs, references))

    def _reference(self, planned):
        if planned.scenario.exact:
            return undisturbed(planned.scenario.name, self._model, self.folder, planned.length)
        return None

    def _run_one(self, planned, reference):
        rng = random.Random(f"{self._seed} {planned.name}")
        with self._cores:
            started = time.monotonic()
            planned.longest_orphan = run_with_faults(
                planned.scenario,
                planned.faults,
                self._model,
                self.folder / planned.name,
                planned.length,
                rng,
                reference,
                real_time=True,
                idle=self._core_lent,
            )
        print(f"{planned.name}: {_survived(planned.faults)}, in {time.monotonic() - started:.0f} s", flush=True)

    @contextmanager
    def _core_lent(self):
        self._cores.release()
        try:
            yield
        finally:
            self._cores.acquire()


def _survived(faults):
    return f"{sum(not fault.failure for fault in faults)} of {len(faults)}" if faults else ""


def print_table(runs):
    """Print a Markdown table of how many faults were survived, by kind of fault and by scenario."""
    columns = {}
    for planned in runs:
        columns.setdefault(planned.scenario.name, []).extend(planned.faults)
    columns["all"] = [fault for planned in runs for fault in planned.faults]

    rows = [["Fault", *columns]]
    for kind in FAULT_KINDS:
        cells = [_survived([fault for fault in faults if fault.name == kind]) for faults in columns.values()]
        rows.append([kind, *cells])
    rows.append(["all", *map(_survived, columns.values())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")


def report(runs, seed):
    print()
    print_table(runs)
    print()
    faults = [fault for planned in runs for fault in planned.faults]
    for planned in runs:
        for fault in planned.faults:
            if fault.failure:
                print(f"FAILED with seed {seed} in the run {planned.name}: {fault.name}. {fault.failure}")
    moments = Counter(fault.moment for fault in faults if fault.injected)
    print("Moments:", ", ".join(f"{moment} {count}" for moment, count in moments.most_common()))
    print(f"No process outlived its launcher by more than {max(planned.longest_orphan for planned in runs):.1f} s.")
    print(f"{_survived(faults)} faults ended with nothing lost.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)), help="runs that work at a time")
    parser.add_argument("--only", nargs="+", metavar="RUN", help="repeat these runs of the trial, such as sft-2")
    options = parser.parse_args()
    runs = plan(options.faults, options.seed)
    chosen = [planned for planned in runs if not options.only or planned.name in options.only]
    if not chosen:
        parser.error(f"There is nothing to run. The trial's runs are: {[planned.name for planned in runs]}")
    started = time.monotonic()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    fork_server()
    trial = Trial(options.seed, options.cores)
    print(f"The runs are in {trial.folder}", flush=True)
    trial.run(chosen)
    report(chosen, options.seed)
    print(f"It took {(time.monotonic() - started) / 60:.1f} minutes.")
    sys.exit(any(fault.failure for planned in chosen for fault in planned.faults))


if __name__ == "__main__":
    main()
