"""Running a command to its end, whatever that is, and leaving its fate in `run.json`.

What to tell a user whose run has run out of memory.
"""

import logging
import os
from collections.abc import Callable, Coroutine
from contextlib import closing
from pathlib import Path
from typing import Any

from ramet.checkpoint.folder import list_checkpoints
from ramet.config.schemas import CommandConfig, RLConfig, SFTConfig, TrainingConfig
from ramet.errors import RunError, UserError, first_line, is_out_of_memory
from ramet.monitor.config import WatchdogConfig
from ramet.monitor.monitor import Monitor
from ramet.system import clock
from ramet.system.signals import Stop, Stopped, run_to_completion

logger = logging.getLogger(__name__)

LAST_SAVE_SECONDS = 1800


def supervise(
    main: Callable[[Stop], Coroutine[Any, Any, None]], config: WatchdogConfig, monitor: Monitor, stop: Stop
) -> None:
    run = monitor.run
    with closing(monitor):
        try:
            monitor.announce(f"Run directory: {run.path}")
            monitor.periodic_tasks.every(min(1.0, config.warn_after / 4), _Watchdog(config, monitor, stop).check)
            run_to_completion(main(stop))
            monitor.sync_files()  # every line is on disk
            run.set_status("done")
        except Stopped:
            run.set_status("stopped")
            monitor.announce(f"Stopped. {_how_to_go_on(run.path)}")
        except KeyboardInterrupt:
            run.set_status("stopped")
            raise
        except (UserError, RunError) as error:
            logger.info("The run failed: %s", error)
            run.set_status("failed", str(error))
            raise
        except BaseException as error:  # The user's code may even call `sys.exit`.
            logger.info("The run failed.", exc_info=True)
            message = _unexpected_failure(error, monitor)
            run.set_status("failed", message)
            raise RunError(message) from error


def _unexpected_failure(error: BaseException, monitor: Monitor) -> str:
    if is_out_of_memory(error) and isinstance(monitor.config, CommandConfig):
        cause = out_of_memory_message(error, monitor.status.activity, monitor.config)
    else:
        cause = f"{type(error).__name__}: {error}"
    ending = f"The traceback is in {monitor.log_path}."
    saved = list_checkpoints(monitor.run.path)
    if saved:
        ending += f" The steps up to {max(saved)} are saved. {_how_to_go_on(monitor.run.path)}"
    return f"{cause}\n{ending}"


def _how_to_go_on(run: Path) -> str:
    return f"To go on, run the same command with: --run.name {run.name} --resume"


class _Watchdog:
    """The deadline behind all others. It runs on the monitor's clock, so a stuck event loop does not stop it."""

    def __init__(self, config: WatchdogConfig, monitor: Monitor, stop: Stop) -> None:
        self._config, self._monitor, self._stop = config, monitor, stop
        self._warn_at, self._failed_at = config.warn_after, 0.0

    def check(self) -> None:
        still, limit = self._monitor.status.still_seconds, self._config.fail_after
        if still < self._config.warn_after:
            self._warn_at = self._config.warn_after
        elif still >= self._warn_at:
            self._warn_at = 2 * still
            logger.warning("%s", self._report(f"{still:.0f} s"))
        if limit and still >= limit and not self._failed_at:
            self._failed_at = clock.now()
            self._stop.fail(failure := RunError(self._report(f"watchdog.fail_after ({limit:g} s)")))
            for part in self._monitor.status.components:
                part.give_up(failure)
        elif limit and self._failed_at and min(still, clock.now() - self._failed_at) > min(limit, LAST_SAVE_SECONDS):
            # What hangs is the launcher's own thread or device, which nothing can interrupt.
            self._monitor.run.set_status("failed", str(self._stop.failure))
            logger.error("failed: %s\nThe launcher is stuck, and ends without saving.", self._stop.failure)
            os._exit(1)

    def _report(self, duration: str) -> str:
        return "\n  ".join([f"Nothing has moved for {duration}.", *self._monitor.status.waits()])


def out_of_memory_message(error: BaseException, activity: str, config: CommandConfig) -> str:
    remedies = " ".join(_remedies(config))
    return f"The run ran out of memory while {activity}: {first_line(error)}\nThese settings save memory. {remedies}"


def _remedies(config: CommandConfig) -> list[str]:
    remedies = []
    if isinstance(config, TrainingConfig):
        trainer = "trainer." if isinstance(config, RLConfig) else ""
        length = "data.seq_len" if isinstance(config, SFTConfig) else "seq_len"
        remedies.append(
            f"Lower {trainer}micro_batch_tokens (now {config.training.micro_batch_tokens}). "
            f"A longer sequence still runs whole, so for that lower {length} (now {config.context})."
        )
        if config.training_model.ac is None:
            remedies.append(f"Set {trainer}model.ac.freq = 1, to recompute activations instead of keeping them.")
        remedies.append(f"On a GPU, set {trainer}model.optim_cpu_offload = true, or raise deployment.num_train_gpus.")
    if not isinstance(config, TrainingConfig) or config.samples:
        remedies.append(f"For the sampler, lower inference.kv_cache_tokens (now {config.inference.kv_cache_tokens}).")
    return remedies
