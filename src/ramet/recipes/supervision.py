"""Runs a recipe to its end, whatever that is, and records the outcome in the run's `run.json`.

A run ends as `done`, `stopped` or `failed`. An unexpected exception becomes a `RunError` that says where the traceback
is and how to resume. A watchdog ends a run in which nothing has moved for too long.
"""

import logging
import os
from collections.abc import Callable, Coroutine
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ramet.checkpoint.folder import list_checkpoints
from ramet.config.schemas import CommandConfig, RLConfig, SFTConfig, TrainingConfig
from ramet.errors import RunError, UserError, first_line, is_out_of_memory
from ramet.monitor.config import WatchdogConfig
from ramet.monitor.monitor import Monitor
from ramet.records import Metrics
from ramet.system import clock
from ramet.system.signals import Stop, Stopped, run_to_completion

logger = logging.getLogger(__name__)

LAST_SAVE_SECONDS = 1800
"""After the watchdog has failed a run, the run has at most this long to save before its process is ended."""

StepCallback = Callable[[int, Metrics], object]
"""The user's function, which is called with the number and the metrics of each training step."""


@dataclass(frozen=True)
class RunContext:
    """What a recipe is given beside its config."""

    monitor: Monitor
    """The recipe reports everything here. It also has the run directory."""
    stop: Stop
    """This interrupts the recipe's waits when a signal arrives or a part of the run fails."""
    on_step: StepCallback | None = None


def supervise(
    main: Callable[[Any, RunContext], Coroutine[Any, Any, None]], config: CommandConfig, context: RunContext
) -> None:
    """Run a recipe's `main` under the watchdog, set the run's status, and close the monitor."""
    monitor = context.monitor
    run = monitor.run
    with closing(monitor):
        try:
            monitor.announce(f"Run directory: {run.path}")
            watchdog = _Watchdog(config.watchdog, monitor, context.stop)
            monitor.periodic_tasks.every(min(1.0, config.watchdog.warn_after / 4), watchdog.check)
            run_to_completion(main(config, context))
            monitor.sync_files()
            run.set_status("done")
        except Stopped:
            run.set_status("stopped")
            monitor.announce(f"Stopped. {_how_to_resume(run.path)}")
        except KeyboardInterrupt:
            run.set_status("stopped")
            raise
        except (UserError, RunError) as error:
            logger.info("The run failed: %s", error)
            run.set_status("failed", str(error))
            raise
        except BaseException as error:  # The user's code may even call `sys.exit`.
            logger.info("The run failed.", exc_info=True)
            message = _describe_unexpected_failure(error, config, monitor)
            run.set_status("failed", message)
            raise RunError(message) from error


def out_of_memory_message(error: BaseException, activity: str, config: CommandConfig) -> str:
    """Say what the run was doing when memory ran out, and which of its settings would save some."""
    remedies = []
    if isinstance(config, TrainingConfig):
        prefix = "trainer." if isinstance(config, RLConfig) else ""
        length_key = "data.seq_len" if isinstance(config, SFTConfig) else "seq_len"
        remedies.append(
            f"Lower {prefix}micro_batch_tokens (now {config.training.micro_batch_tokens}). "
            f"A longer sequence still runs whole, so for that lower {length_key} (now {config.context})."
        )
        if config.training_model.ac is None:
            remedies.append(f"Set {prefix}model.ac.freq = 1, to recompute activations instead of keeping them.")
        remedies.append(f"On a GPU, set {prefix}model.optim_cpu_offload = true, or raise deployment.num_train_gpus.")
    if not isinstance(config, TrainingConfig) or config.samples:
        remedies.append(f"For the sampler, lower inference.kv_cache_tokens (now {config.inference.kv_cache_tokens}).")
    advice = " ".join(remedies)
    return f"The run ran out of memory while {activity}: {first_line(error)}\nThese settings save memory. {advice}"


def _describe_unexpected_failure(error: BaseException, config: CommandConfig, monitor: Monitor) -> str:
    if is_out_of_memory(error):
        cause = out_of_memory_message(error, monitor.status.activity, config)
    else:
        cause = f"{type(error).__name__}: {error}"
    message = f"{cause}\nThe traceback is in {monitor.log_path}."
    saved_steps = list_checkpoints(monitor.run.path)
    if saved_steps:
        message += f" The steps up to {max(saved_steps)} are saved. {_how_to_resume(monitor.run.path)}"
    return message


def _how_to_resume(run: Path) -> str:
    return f"To go on, run the same command with: --run.name {run.name} --resume"


class _Watchdog:
    """The deadline behind all other timeouts. It is checked from a thread, so a stuck event loop does not stop it."""

    def __init__(self, config: WatchdogConfig, monitor: Monitor, stop: Stop) -> None:
        self._config = config
        self._monitor = monitor
        self._stop = stop
        self._next_warning_after = config.warn_after
        self._failed_at: float | None = None

    def check(self) -> None:
        still_seconds = self._monitor.status.still_seconds
        self._warn_if_due(still_seconds)
        limit = self._config.fail_after
        if not limit:
            return
        if self._failed_at is None:
            if still_seconds >= limit:
                self._fail_run(limit)
        elif min(still_seconds, clock.now() - self._failed_at) > min(limit, LAST_SAVE_SECONDS):
            self._exit_process()

    def _warn_if_due(self, still_seconds: float) -> None:
        """Warn after `warn_after` seconds without progress, and again each time that the wait has doubled."""
        if still_seconds < self._config.warn_after:
            self._next_warning_after = self._config.warn_after
        elif still_seconds >= self._next_warning_after:
            self._next_warning_after = 2 * still_seconds
            logger.warning("%s", self._report(f"{still_seconds:.0f} s"))

    def _fail_run(self, limit: float) -> None:
        self._failed_at = clock.now()
        failure = RunError(self._report(f"watchdog.fail_after ({limit:g} s)"))
        self._stop.fail(failure)
        for component in self._monitor.status.components:
            component.give_up(failure)

    def _exit_process(self) -> None:
        """End a run that has not even reacted to failing. What hangs is then a thread or a device of this process."""
        self._monitor.run.set_status("failed", str(self._stop.failure))
        logger.error("failed: %s\nThe launcher is stuck, and ends without saving.", self._stop.failure)
        os._exit(1)

    def _report(self, duration: str) -> str:
        return "\n  ".join([f"Nothing has moved for {duration}.", *self._monitor.status.waits()])
