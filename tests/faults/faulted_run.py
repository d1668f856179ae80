"""Injects faults into a run, resumes the run until it ends, and checks it after each fault.

An attempt is one launch of the run's command. Some faults end their attempt, the run outlives others, and a move or a
copy happens between two attempts. `FAULT_KINDS`, at the end, lists them all. Start reading at `run_with_faults`.
"""

import hashlib
import json
import os
import re
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache, partial
from io import StringIO

import psutil

import ramet
from ramet.checkpoint.folder import latest_checkpoint, list_checkpoints
from tests.faults.launch import HANG_SECONDS, Launch
from tests.faults.scenarios import SAVE_INTERVAL, SCENARIOS
from tests.runs import lines, same_weights, status, steps

MOMENTS = "any", "any", "save", "update", "start"
"""When a fault comes. The trial chooses from these, so "any" is twice as likely as each of the others."""
MODULES_IN_A_PASS = 25
ORPHAN_SECONDS = 10
"""In real time, no process may outlive its launcher for this long."""
SIMULATED_TIMEOUT = 3600
"""The seconds of each timeout in a run whose suspensions are simulated. Only a jump of the clock can outlast them."""


@dataclass(frozen=True)
class FaultKind:
    """How to inject one kind of fault, and what that needs."""

    inject: Callable[["FaultedRun", "Fault"], None]
    role: str = "launcher"
    """The fault applies to the scenarios that have this part."""
    output: str | None = None
    """Where the command's output must go."""
    ends_the_attempt: bool = True
    between_attempts: bool = False


@dataclass(eq=False)
class Fault:
    """One planned fault, and how it went."""

    name: str
    moment: str = "any"
    """When the fault is to come. Afterwards, when it came: a run without engines has no update to wait for."""
    injected: bool = False
    failure: str | None = None

    @property
    def kind(self):
        return FAULT_KINDS[self.name]


class _TooLate(Exception):
    """The run was over before the fault could be injected."""


@cache
def undisturbed(scenario_name, model, folder, length):
    """Return a run without faults. It runs in this process, and so shares no hash seed with the forked launchers."""
    scenario = SCENARIOS[scenario_name]
    with redirect_stdout(StringIO()):
        return ramet.run(scenario.command, scenario.config(model, folder, f"{scenario.name}-undisturbed", length))


def run_with_faults(scenario, faults, model, folder, length, rng, reference, real_time=False, idle=nullcontext):
    """Inject each fault, and note in it how it went. Faults for which a run ended too soon get another run.

    `reference` is the undisturbed run of an exact scenario. `FaultedRun` explains the last two arguments.
    Return the most seconds for which a process outlived its launcher.
    """
    longest_orphan = 0.0
    while faults:
        run = FaultedRun(scenario, faults, model, folder, length, rng, real_time, idle)
        run.run_to_the_end(reference)
        longest_orphan = max(longest_orphan, run.longest_orphan)
        late = run.pending_faults()
        if late == faults:
            late.pop(0).failure = f"The run ended before the fault could be injected. ({folder})"
        faults = late
        folder /= "again"
    return longest_orphan


class FaultedRun:
    """One run and its faults. A failed check is noted in its fault, and the run goes on to the next fault."""

    def __init__(self, scenario, faults, model, folder, length, rng, real_time, idle):
        """With `real_time`, a suspension really outlasts short timeouts, and descendants have to end promptly.

        That needs a machine that is not overloaded, so the test suite moves the clock forward instead.
        `idle` is a context manager that is entered during a real suspension, in which the run needs no processor.
        """
        self.scenario = scenario
        self.folder = folder
        self.run = folder / "run"
        self.longest_orphan = 0.0
        self._faults = faults
        self._length = length
        self._rng = rng
        self._real_time = real_time
        self._idle = idle
        self._attempts = 0
        self._latest_fault = faults[0]
        self._old_places = []
        """For each move or copy: the fault, the old place, and what that must still hold."""
        self._timeout = None
        if any(fault.name.startswith("suspend") for fault in faults):
            self._timeout = scenario.shortest_timeout if real_time else SIMULATED_TIMEOUT
        self._config = folder / "run.json"
        folder.mkdir(parents=True, exist_ok=True)
        self._config.write_text(json.dumps(scenario.config(model, folder, "run", length, self._timeout)))

    def run_to_the_end(self, reference=None):
        """Take the run to its end. A fault that is still pending by then came too late."""
        with self._blaming(*self._faults):  # This catches what no single fault was blamed for.
            self._inject_all_faults()
        # What is wrong at the end may be due to any of the faults.
        with self._blaming(*(fault for fault in self._faults if fault.injected)):
            assert self._is_done(), "The run could not be finished."
            assert any(self.run.glob("model/*.safetensors")), "The run is done, and has no model."
            self._check_saved(at_most_unsaved=0)
            self.scenario.check_history(self.run, self._length)
            if self.scenario.exact:
                assert same_weights(self.run, reference), "The weights differ from those of an undisturbed run."

    def _inject_all_faults(self):
        while self.pending_faults() and not self._is_done():
            self._attempt(self._next_faults())
            pending = self.pending_faults()
            can_be_resumed = (self.run / "config.json").exists() and not self._is_done()
            if pending and pending[0].kind.between_attempts and can_be_resumed:
                self._apply(pending[0])
        if not self._is_done():
            self._attempt([])

    def pending_faults(self):
        return [fault for fault in self._faults if not (fault.injected or fault.failure)]

    def _is_done(self):
        return (self.run / "run.json").exists() and status(self.run) == "done"

    def _next_faults(self):
        """Choose the faults of one attempt: those up to the first that ends it, as far as they can share an output."""
        chosen = []
        for fault in self.pending_faults():
            if fault.kind.between_attempts or (fault.kind.output and any(other.kind.output for other in chosen)):
                continue
            chosen.append(fault)
            if fault.kind.ends_the_attempt:
                break
        return chosen

    def _attempt(self, faults):
        """Launch the run, inject these faults, and check that it resumed after its latest checkpoint."""
        self._attempts += 1
        output = next((fault.kind.output for fault in faults if fault.kind.output), "file")
        arguments = [self.scenario.command, "@", self._config, "--resume"]
        previous = self._latest_fault
        saved = max(list_checkpoints(self.run), default=0)
        with Launch(arguments, self.run, self.folder / f"attempt-{self._attempts}.out", output) as self._launch:
            self._output_is_open = True
            for fault in faults:
                self._apply(fault)
                if fault.failure or not fault.injected:
                    break
            else:
                if not (faults and faults[-1].kind.ends_the_attempt):
                    self._end_without_a_fault()
            with self._blaming(previous):
                printed = self._launch.printed_steps
                assert printed[:1] in ([], [saved + 1]), (
                    f"The run resumed at step {printed[0]}, not after step {saved}."
                )
        for fault, place, contents in self._old_places:
            with self._blaming(fault):
                assert _contents(place) == contents, f"The resumed run has written to its old place, {place}."

    def _end_without_a_fault(self):
        """Let the run finish, or stop it if a fault needs another attempt."""
        blamed = next(iter(self.pending_faults()), self._latest_fault)
        with self._blaming(blamed), suppress(_TooLate):
            if self.pending_faults():
                self._advance(1)
                self._launch.process.terminate()
                self._check_stopped()
            else:
                self._let_it_finish()

    def _apply(self, fault):
        with self._blaming(fault), suppress(_TooLate):
            fault.kind.inject(self, fault)
            fault.injected = True
            self._latest_fault = fault

    @contextmanager
    def _blaming(self, *faults):
        """Note any exception as the failure of these faults, and do not raise it."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, AssertionError) else repr(error)
            for fault in faults:
                fault.failure = fault.failure or f"{cause} (attempt {self._attempts} in {self.folder})"

    # Waiting for the run

    def _step(self):
        """Return the last step that this attempt has finished, or 0."""
        if self._output_is_open:
            return max(self._launch.printed_steps, default=0)
        time.sleep(0.03)  # Reading all the metrics is too slow for every poll.
        return steps(self.run)[-1]["step"]

    def _until(self, condition):
        """Wait for the condition, and raise if the launcher ends first."""
        if not self._launch.until(condition):
            self._let_it_finish()

    def _let_it_finish(self):
        """Wait for the end, and raise: `_TooLate` if the run is done, and otherwise a failed check."""
        self._await_end()
        raise AssertionError(f"The run ended by itself, with code {self._launch.exit_code}.")

    def _advance(self, count):
        """Wait until that many more steps have finished."""
        for _ in range(count):
            self._until(partial(lambda step: self._step() > step, self._step()))

    def _await_moment(self, fault):
        """Let up to three steps pass, and then wait for a save, a weight update or a random instant."""
        self._advance(self._rng.randint(1, 3) - bool(self._step()))
        if fault.moment == "save":
            self._until(lambda: any(self.run.glob("checkpoints/.*.draft")))
        elif fault.moment == "update" and (self.run / "weights").is_dir():
            staged = set(self.run.glob("weights/*"))
            self._until(lambda: set(self.run.glob("weights/*")) - staged)
        else:
            fault.moment = "any"
            time.sleep(self._rng.uniform(0, 0.15 if self.scenario.command == "rl" else 0.05))
        if self._step() > self._length - 5:  # No room is left to see that the run goes on.
            self._let_it_finish()

    def _await_end(self):
        self._launch.wait()
        orphan_seconds = self._launch.wait_for_descendants(ORPHAN_SECONDS if self._real_time else HANG_SECONDS)
        self.longest_orphan = max(self.longest_orphan, orphan_seconds)
        if self._is_done():
            assert self._launch.exit_code == 0, f"The run is done, and its exit code is {self._launch.exit_code}."
            raise _TooLate

    def _choose_process(self, role):
        self._until(lambda: self._launch.find(role))  # One that was killed may not be back yet.
        return self._rng.choice(self._launch.find(role))

    # What must hold after a fault

    def _check_end(self, exit_code, wanted_status):
        self._await_end()
        found = (self._launch.exit_code, status(self.run))
        assert found == (exit_code, wanted_status), f"The run ended as {found}, not as {(exit_code, wanted_status)}."

    def _check_saved(self, at_most_unsaved):
        _, state = latest_checkpoint(self.run)  # This verifies every checksum.
        saved = state["step"] if state else 0
        finished = max([*self._launch.printed_steps, *(line["step"] for line in steps(self.run))], default=0)
        assert 0 <= finished - saved <= at_most_unsaved, f"Step {finished} was finished, and step {saved} is saved."

    def _check_stopped(self):
        self._check_end(0, "stopped")
        self._check_saved(at_most_unsaved=0)

    def _check_failed(self, pattern):
        self._check_end(1, "failed")
        error = json.loads((self.run / "run.json").read_text())["error"]
        assert re.search(pattern, error), f"The error in run.json does not name the cause: {error}"
        if self._output_is_open:
            assert re.search(f"failed: .*{pattern}", self._launch.printed), "The output does not name the cause."

    def _check_out_of_memory(self):
        self._check_failed("(?i:out of memory)")
        self._check_saved(at_most_unsaved=0)

    def _check_goes_on(self):
        """Wait until a step has trained on episodes that began after the fault."""
        with suppress(_TooLate):
            self._advance(2 if self.scenario.exact else 4)
            assert status(self.run) in ("running", "done"), f"The run goes on, and its status is {status(self.run)}."

    # The faults

    def kill_the_launcher(self, fault):
        if fault.moment == "start" and not self._step():
            self._until(partial(_has_passed, time.monotonic(), self._rng.uniform(0, self._start_seconds())))
            fault.moment = "any" if self._step() else "start"
        else:
            self._await_moment(fault)
        self._launch.process.kill()
        self._await_end()
        assert self._launch.exit_code == -signal.SIGKILL, f"The run ended with code {self._launch.exit_code}."
        if self._launch.printed_steps:  # Before that, the files may be those of the attempt before, or absent.
            assert status(self.run) == "running", f"Nothing could write the status {status(self.run)}."
            self._check_saved(at_most_unsaved=2 * SAVE_INTERVAL)  # One checkpoint may have been on its way.

    def _start_seconds(self):
        """Return about how long the run takes to start."""
        if "rank" in self.scenario.roles:
            return 8
        return 1 if "worker" in self.scenario.roles else 0.3

    def kill_a_rank(self, fault):
        process = self._choose_process_at(fault)
        process.kill()
        self._check_failed(r"Trainer rank \d died. See \S+rank-\d.log")
        self._check_saved(at_most_unsaved=2 * SAVE_INTERVAL)

    def kill_what_is_replaced(self, fault):
        self._choose_process_at(fault).kill()
        self._check_goes_on()

    def _choose_process_at(self, fault):
        """Return a process at the fault's moment. Finding one takes longer than a save, so that comes first."""
        if not self._step():
            self._advance(1)
        process = self._choose_process(fault.kind.role)
        self._await_moment(fault)
        return process

    def close_the_terminal(self, fault):
        self._await_moment(fault)
        self._launch.close_output()
        self._check_stopped()

    def close_the_pipe(self, fault):
        """Do what `head` does when it has read enough."""
        self._await_moment(fault)
        self._launch.close_output()
        self._output_is_open = False
        self._check_goes_on()

    def interrupt_a_pipeline(self, fault):
        """Do what Ctrl-C does to `ramet | tee`: the reader of the pipe dies of the same signal."""
        self._await_moment(fault)
        self._launch.close_output()
        os.killpg(self._launch.process.pid, signal.SIGINT)
        self._check_stopped()

    def suspend(self, fault, everything):
        """Ctrl-Z stops only the launcher's process group. A scheduler stops every process."""
        self._await_moment(fault)
        launcher = self._launch.process
        os.killpg(launcher.pid, signal.SIGSTOP if everything else signal.SIGTSTP)
        self._until(lambda: launcher.status() == psutil.STATUS_STOPPED)
        stopped = self._launch.processes() if everything else []
        _signal_all(stopped, signal.SIGSTOP)
        parts = [process for role in self.scenario.roles for process in self._launch.find(role)]
        self._outlast_the_timeouts()
        _signal_all(reversed(stopped), signal.SIGCONT)
        os.killpg(launcher.pid, signal.SIGCONT)
        self._check_goes_on()
        replaced = [process for process in parts if not process.is_running()]
        assert not replaced or self._step() == self._length, f"These did not run_to_the_end the suspension: {replaced}"
        assert not lines(self.run, "episodes", outcome="timeout"), "Episodes timed out."
        assert "Nothing has moved" not in self._launch.printed, "The watchdog counted the suspension."

    def _outlast_the_timeouts(self):
        if self._real_time:
            with self._idle():
                time.sleep(self._timeout + 1)
        else:
            self._launch.skip_time(self._timeout + 1)

    def exhaust_the_trainer(self, fault, place):
        self._exhaust_memory(fault, "rank" if "rank" in self.scenario.roles else "launcher", place)
        self._check_out_of_memory()

    def exhaust_the_embedded_sampler(self, fault):
        self._exhaust_memory(fault, "launcher", "sampler")
        self._check_out_of_memory()

    def exhaust_an_engine(self, fault):
        self._exhaust_memory(fault, "engine", "sampler")
        self._check_goes_on()

    def _exhaust_memory(self, fault, role, place):
        """Fail one allocation, at a seeded module of the model."""
        fault.moment = "any"
        self._await_moment(fault)
        count = self._rng.randrange(MODULES_IN_A_PASS)
        has_happened = self._launch.exhaust_memory(self._choose_process(role), place, after=count)
        self._launch.until(has_happened)
        if not has_happened():
            self._let_it_finish()

    def relocate(self, fault, how):
        """Give the run another parent and another name. From now on it is resumed by its stored config."""
        fault.moment = "between attempts"
        place = self.folder / f"elsewhere-{self._attempts}" / f"renamed-{self._attempts}"
        place.parent.mkdir()
        how(self.run, place)
        self._old_places.append((fault, self.run, _contents(self.run)))
        self.run = place
        self._config = place / "config.json"


def _has_passed(start, seconds):
    return time.monotonic() - start > seconds


def _signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _contents(folder):
    if not folder.exists():
        return None
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in folder.rglob("*") if file.is_file()}


FAULT_KINDS = {
    "kill the launcher": FaultKind(FaultedRun.kill_the_launcher),
    "kill a rank": FaultKind(FaultedRun.kill_a_rank, "rank"),
    "kill an engine": FaultKind(FaultedRun.kill_what_is_replaced, "engine", ends_the_attempt=False),
    "kill a worker": FaultKind(FaultedRun.kill_what_is_replaced, "worker", ends_the_attempt=False),
    "close the terminal": FaultKind(FaultedRun.close_the_terminal, output="terminal"),
    "close the pipe": FaultKind(FaultedRun.close_the_pipe, output="pipe", ends_the_attempt=False),
    "Ctrl-C on a pipeline": FaultKind(FaultedRun.interrupt_a_pipeline, output="pipe"),
    "suspend by Ctrl-Z": FaultKind(partial(FaultedRun.suspend, everything=False), ends_the_attempt=False),
    "suspend every process": FaultKind(partial(FaultedRun.suspend, everything=True), ends_the_attempt=False),
    "move the run": FaultKind(partial(FaultedRun.relocate, how=shutil.move), between_attempts=True),
    "copy the run": FaultKind(partial(FaultedRun.relocate, how=shutil.copytree), between_attempts=True),
    "out of memory, forward": FaultKind(partial(FaultedRun.exhaust_the_trainer, place="forward")),
    "out of memory, backward": FaultKind(partial(FaultedRun.exhaust_the_trainer, place="backward")),
    "out of memory, sampler": FaultKind(FaultedRun.exhaust_the_embedded_sampler, "embedded sampler"),
    "out of memory, engine": FaultKind(FaultedRun.exhaust_an_engine, "engine", ends_the_attempt=False),
}
