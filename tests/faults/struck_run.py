"""One run of the fault trial: it meets its faults, is resumed until it ends, and is checked after each fault."""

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
from tests.faults.launch import Launch
from tests.faults.scenarios import SAVE_INTERVAL, SCENARIOS
from tests.runs import lines, same_weights, status, steps

MOMENTS = "any", "any", "save", "update", "start"
MODULES_IN_A_PASS = 25


@dataclass(frozen=True)
class Kind:
    strike: Callable[["StruckRun", "Fault"], None]
    role: str = "launcher"
    """It applies to the scenarios that have this part."""
    output: str | None = None
    """Where the command's output must go."""
    ends_the_try: bool = True
    between_tries: bool = False


@dataclass(eq=False)
class Fault:
    name: str
    moment: str = "any"
    """When it is meant to strike. Afterwards it says when it did: a run without engines has no update to wait for."""
    landed: bool = False
    failure: str | None = None

    @property
    def kind(self):
        return KINDS[self.name]


class _TooLate(Exception):
    """The run was over before the fault could strike."""


@cache
def undisturbed(scenario_name, model, folder, length):
    """Run it in this process, so that it shares no hash seed or other state with the forked launchers."""
    scenario = SCENARIOS[scenario_name]
    with redirect_stdout(StringIO()):
        return ramet.run(scenario.command, scenario.config(model, folder, f"{scenario.name}-undisturbed", length))


class StruckRun:
    """A failed check is noted in its fault, and the run goes on to the next fault."""

    def __init__(self, scenario, faults, model, folder, length, chance, idle=nullcontext):
        """`idle` is entered while the run is suspended, and needs no processor."""
        self.scenario = scenario
        self.folder = folder
        self.run = folder / "run"
        self.longest_orphan = 0.0
        self._faults = faults
        self._length = length
        self._chance = chance
        self._idle = idle
        self._tries = 0
        self._latest_fault = faults[0]
        self._left_behind = []
        """For each move or copy: the fault, the old place, and what that must still hold."""
        suspends = any(fault.name.startswith("suspend") for fault in faults)
        self._config = folder / "run.json"
        folder.mkdir(parents=True, exist_ok=True)
        self._config.write_text(json.dumps(scenario.config(model, folder, "run", length, with_timeouts=suspends)))

    def survive(self, reference=None):
        """Take the run to its end. A fault that has neither landed nor failed by then came too late."""
        with self._blaming(*self._faults):  # This catches what no single fault was blamed for.
            self._meet_the_faults()
        # What is wrong at the end may be due to any of the faults.
        with self._blaming(*(fault for fault in self._faults if fault.landed)):
            assert self._is_done(), "The run could not be finished."
            assert any(self.run.glob("model/*.safetensors")), "The run is done, and has no model."
            self._check_saved(at_most_unsaved=0)
            self.scenario.check_history(self.run, self._length)
            if self.scenario.exact:
                assert same_weights(self.run, reference), "The weights differ from those of an undisturbed run."

    def _meet_the_faults(self):
        while self._pending() and not self._is_done():
            self._try(self._next_faults())
            pending = self._pending()
            can_be_resumed = (self.run / "config.json").exists() and not self._is_done()
            if pending and pending[0].kind.between_tries and can_be_resumed:
                self._apply(pending[0])
        if not self._is_done():
            self._try([])

    def _pending(self):
        return [fault for fault in self._faults if not (fault.landed or fault.failure)]

    def _is_done(self):
        return (self.run / "run.json").exists() and status(self.run) == "done"

    def _next_faults(self):
        """Choose the faults of one try: those up to the first that ends it, as far as they can share an output."""
        chosen = []
        for fault in self._pending():
            if fault.kind.between_tries or (fault.kind.output and any(other.kind.output for other in chosen)):
                continue
            chosen.append(fault)
            if fault.kind.ends_the_try:
                break
        return chosen

    def _try(self, faults):
        self._tries += 1
        output = next((fault.kind.output for fault in faults if fault.kind.output), "file")
        arguments = [self.scenario.command, "@", self._config, "--resume"]
        previous = self._latest_fault
        saved = max(list_checkpoints(self.run), default=0)
        with Launch(arguments, self.run, self.folder / f"try-{self._tries}.out", output) as self._launch:
            self._output_is_open = True
            for fault in faults:
                self._apply(fault)
                if fault.failure or not fault.landed:
                    break
            else:
                if not (faults and faults[-1].kind.ends_the_try):
                    self._end_without_a_fault()
            with self._blaming(previous):
                printed = self._launch.printed_steps
                assert printed[:1] in ([], [saved + 1]), f"It went on at step {printed[0]}, not after step {saved}."
        for fault, place, contents in self._left_behind:
            with self._blaming(fault):
                assert _contents(place) == contents, f"The resumed run has written to its old place, {place}."

    def _end_without_a_fault(self):
        """Let the run finish, or stop it if a fault needs another try."""
        with self._blaming(*self._pending()[:1] or [self._latest_fault]), suppress(_TooLate):
            if self._pending():
                self._advance(1)
                self._launch.process.terminate()
                self._check_stopped()
            else:
                self._let_it_finish()

    def _apply(self, fault):
        with self._blaming(fault), suppress(_TooLate):
            fault.kind.strike(self, fault)
            fault.landed = True
            self._latest_fault = fault

    @contextmanager
    def _blaming(self, *faults):
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, AssertionError) else repr(error)
            for fault in faults:
                fault.failure = fault.failure or f"{cause} (try {self._tries} in {self.folder})"

    # Waiting for the run

    def _step(self):
        """Return the last step that this try has finished, or 0."""
        if self._output_is_open:
            return max(self._launch.printed_steps, default=0)
        time.sleep(0.03)  # Reading all the metrics is too slow for every poll.
        return steps(self.run)[-1]["step"]

    def _until(self, condition):
        if not self._launch.until(condition):
            self._let_it_finish()

    def _let_it_finish(self):
        """It always raises: `_TooLate` if the run gets done, and otherwise a failed check."""
        self._await_end()
        raise AssertionError(f"It ended by itself, with code {self._launch.exit_code}.")

    def _advance(self, count):
        for _ in range(count):
            self._until(partial(lambda step: self._step() > step, self._step()))

    def _await_moment(self, fault):
        self._advance(self._chance.randint(1, 3) - bool(self._step()))
        if fault.moment == "save":
            self._until(lambda: any(self.run.glob("checkpoints/.*.draft")))
        elif fault.moment == "update" and (self.run / "weights").is_dir():
            staged = set(self.run.glob("weights/*"))
            self._until(lambda: set(self.run.glob("weights/*")) - staged)
        else:
            fault.moment = "any"
            time.sleep(self._chance.uniform(0, 0.15 if self.scenario.command == "rl" else 0.05))
        if self._step() > self._length - 5:  # No room is left to see that the run goes on.
            self._let_it_finish()

    def _await_end(self):
        self._launch.wait()
        self.longest_orphan = max(self.longest_orphan, self._launch.wait_for_descendants())
        if self._is_done():
            assert self._launch.exit_code == 0, f"The run is done, and its exit code is {self._launch.exit_code}."
            raise _TooLate

    def _victim(self, role):
        self._until(lambda: self._launch.find(role))  # One that was killed may not be back yet.
        return self._chance.choice(self._launch.find(role))

    # What must hold after a fault

    def _check_end(self, exit_code, wanted_status):
        self._await_end()
        found = (self._launch.exit_code, status(self.run))
        assert found == (exit_code, wanted_status), f"It ended as {found}, not as {(exit_code, wanted_status)}."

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
            assert re.search(f"failed: .*{pattern}", self._launch.said), "The output does not name the cause."

    def _check_out_of_memory(self):
        self._check_failed("(?i:out of memory)")
        self._check_saved(at_most_unsaved=0)

    def _check_goes_on(self):
        """Wait until a step has trained on episodes that began after the fault."""
        with suppress(_TooLate):
            self._advance(2 if self.scenario.exact else 4)
            assert status(self.run) in ("running", "done"), f"It goes on, and its status is {status(self.run)}."

    # The faults

    def kill_the_launcher(self, fault):
        if fault.moment == "start" and not self._step():
            self._until(partial(_has_passed, time.monotonic(), self._chance.uniform(0, self._start_seconds())))
            fault.moment = "any" if self._step() else "start"
        else:
            self._await_moment(fault)
        self._launch.process.kill()
        self._await_end()
        assert self._launch.exit_code == -signal.SIGKILL, f"It ended with code {self._launch.exit_code}."
        if self._launch.printed_steps:  # Before that, the files may be those of the try before, or absent.
            assert status(self.run) == "running", f"Nothing could write the status {status(self.run)}."
            self._check_saved(at_most_unsaved=2 * SAVE_INTERVAL)  # One checkpoint may have been on its way.

    def _start_seconds(self):
        if "rank" in self.scenario.roles:
            return 8
        return 1 if "worker" in self.scenario.roles else 0.3

    def kill_a_rank(self, fault):
        victim = self._victim_at(fault)
        victim.kill()
        self._check_failed(r"Trainer rank \d died. See \S+rank-\d.log")
        self._check_saved(at_most_unsaved=2 * SAVE_INTERVAL)

    def kill_what_is_replaced(self, fault):
        self._victim_at(fault).kill()
        self._check_goes_on()

    def _victim_at(self, fault):
        """Look for the victim first, because that takes longer than a save or an update."""
        if not self._step():
            self._advance(1)
        victim = self._victim(fault.kind.role)
        self._await_moment(fault)
        return victim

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
        with self._idle():
            time.sleep(self.scenario.timeout + 1)
        _signal_all(reversed(stopped), signal.SIGCONT)
        os.killpg(launcher.pid, signal.SIGCONT)
        self._check_goes_on()
        replaced = [process for process in parts if not process.is_running()]
        assert not replaced or self._step() == self._length, f"These did not survive the suspension: {replaced}"
        assert not lines(self.run, "episodes", outcome="timeout"), "Episodes timed out."
        assert "Nothing has moved" not in self._launch.said, "The watchdog counted the suspension."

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
        count = self._chance.randrange(MODULES_IN_A_PASS)
        has_struck = self._launch.exhaust_memory(self._victim(role), place, after=count)
        self._launch.until(has_struck)
        if not has_struck():
            self._let_it_finish()

    def relocate(self, fault, how):
        """Give the run another parent and another name. From now on it is resumed by its stored config."""
        fault.moment = "between tries"
        place = self.folder / f"elsewhere-{self._tries}" / f"renamed-{self._tries}"
        place.parent.mkdir()
        how(self.run, place)
        self._left_behind.append((fault, self.run, _contents(self.run)))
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


KINDS = {
    "kill the launcher": Kind(StruckRun.kill_the_launcher),
    "kill a rank": Kind(StruckRun.kill_a_rank, "rank"),
    "kill an engine": Kind(StruckRun.kill_what_is_replaced, "engine", ends_the_try=False),
    "kill a worker": Kind(StruckRun.kill_what_is_replaced, "worker", ends_the_try=False),
    "close the terminal": Kind(StruckRun.close_the_terminal, output="terminal"),
    "close the pipe": Kind(StruckRun.close_the_pipe, output="pipe", ends_the_try=False),
    "Ctrl-C on a pipeline": Kind(StruckRun.interrupt_a_pipeline, output="pipe"),
    "suspend by Ctrl-Z": Kind(partial(StruckRun.suspend, everything=False), ends_the_try=False),
    "suspend every process": Kind(partial(StruckRun.suspend, everything=True), ends_the_try=False),
    "move the run": Kind(partial(StruckRun.relocate, how=shutil.move), between_tries=True),
    "copy the run": Kind(partial(StruckRun.relocate, how=shutil.copytree), between_tries=True),
    "out of memory, forward": Kind(partial(StruckRun.exhaust_the_trainer, place="forward")),
    "out of memory, backward": Kind(partial(StruckRun.exhaust_the_trainer, place="backward")),
    "out of memory, sampler": Kind(StruckRun.exhaust_the_embedded_sampler, "embedded sampler"),
    "out of memory, engine": Kind(StruckRun.exhaust_an_engine, "engine", ends_the_try=False),
}
