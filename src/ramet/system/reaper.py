"""Linux's means of making sure that no process outlives the launcher, however that ends."""

import contextlib
import ctypes
import os
import signal
import sys
from typing import NoReturn

from ramet.system import clock

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LOOK_SECONDS = 0.5


def set_parent_death_signal(send: signal.Signals) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(send))


def become_subreaper() -> None:
    """So that they stay our descendants, even those that have started a session of their own."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants() -> None:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # the usual case, in which a dry run need not wait for psutil to load
        return
    import psutil

    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, 3)


def fork_under_reaper(frozen_seconds: int) -> None:
    """Returns in a forked child. This process stays behind, and exits as the child does, once its descendants are gone.

    It kills the child on SIGTERM, when the parent dies, and when the child has been stopped for `frozen_seconds`.
    That time is read from `clock`, so a child that is suspended together with the launcher lives on.
    """
    become_subreaper()
    parent = os.getppid()
    if child := os.fork():
        _guard(parent, child, frozen_seconds)
    set_parent_death_signal(signal.SIGKILL)


def _guard(parent: int, child: int, frozen_seconds: int) -> NoReturn:
    stopped_at = 0.0

    def kill(number: int, _frame: object) -> None:
        if number == signal.SIGCONT and os.getppid() == parent:
            return
        if number == signal.SIGALRM:
            if clock.now() - stopped_at < frozen_seconds:
                return
            print(f"This process has been stopped for {frozen_seconds} s, and is killed.", file=sys.stderr)
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)

    for kind in (signal.SIGTERM, signal.SIGALRM, signal.SIGCONT):
        signal.signal(kind, kill)
    set_parent_death_signal(signal.SIGCONT)  # which reaches us even while we are stopped
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # or they would hide the child's death
    while True:
        pid, status = os.waitpid(-1, os.WUNTRACED | os.WCONTINUED)
        if pid == child:
            stopped_at = clock.now()
            interval = _LOOK_SECONDS if os.WIFSTOPPED(status) else 0
            signal.setitimer(signal.ITIMER_REAL, interval, interval)
            if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                break
    kill_descendants()
    if (code := os.waitstatus_to_exitcode(status)) < 0:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(abs(code))
