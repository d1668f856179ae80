"""Makes sure that no process outlives the launcher, even if the launcher is killed with SIGKILL.

This rests on two features of Linux's `prctl`. A process can ask for a signal when its parent dies. And it can become a
subreaper, which adopts its orphaned descendants, so that it can still find and kill them.

Environment workers call `fork_under_reaper`. The supervisor of ranks and engines, in `cluster`, uses the other
functions directly.
"""

import contextlib
import ctypes
import os
import signal
import sys
from typing import NoReturn

from ramet.system import clock

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.5
"""How often the reaper checks for how long its child has been stopped."""


def set_parent_death_signal(send: signal.Signals) -> None:
    """Ask the kernel to send this process a signal when its parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(send))


def become_subreaper() -> None:
    """Adopt orphaned descendants, so that `kill_descendants` finds even those that have daemonised."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants() -> None:
    """Kill every descendant of this process, and wait until none is left."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return  # Usually there is no child, and then the time to import psutil is saved.
    import psutil

    while True:  # A descendant may start another before it is killed.
        descendants = psutil.Process().children(recursive=True)
        if not descendants:
            return
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=3)


def fork_under_reaper(frozen_seconds: int) -> None:
    """Fork, and return in the child. The original process stays behind as the child's reaper, and never returns.

    The reaper kills the child on SIGTERM, when its own parent dies, and when the child has been stopped for
    `frozen_seconds`. That time is read from `clock`, so a child that is suspended along with the launcher lives on.
    Once the child has ended, the reaper kills all remaining descendants, and exits in the same way as the child.
    """
    become_subreaper()
    parent = os.getppid()
    child = os.fork()
    if child:
        _reap(parent, child, frozen_seconds)
    set_parent_death_signal(signal.SIGKILL)


def _reap(parent: int, child: int, frozen_seconds: int) -> NoReturn:
    """Run the reaper's side of `fork_under_reaper`."""
    stopped_at = 0.0

    def on_signal(number: int, _frame: object) -> None:
        if number == signal.SIGCONT and os.getppid() == parent:
            return  # The parent is alive, so this is an ordinary SIGCONT.
        if number == signal.SIGALRM:
            if clock.now() - stopped_at < frozen_seconds:
                return
            print(f"This process has been stopped for {frozen_seconds} s, and is killed.", file=sys.stderr)
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)

    for number in (signal.SIGTERM, signal.SIGALRM, signal.SIGCONT):
        signal.signal(number, on_signal)
    # SIGCONT announces the parent's death, because it is handled even if this process is stopped at the time.
    set_parent_death_signal(signal.SIGCONT)
    # The launcher learns of the child's death when its socket closes, so no copy of that socket may stay open here.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))

    while True:
        pid, status = os.waitpid(-1, os.WUNTRACED | os.WCONTINUED)
        if pid != child:
            continue  # An adopted orphan has changed its state.
        stopped_at = clock.now()
        interval = _POLL_SECONDS if os.WIFSTOPPED(status) else 0  # An interval of 0 turns the timer off.
        signal.setitimer(signal.ITIMER_REAL, interval, interval)
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            break
    kill_descendants()
    _exit_like(status)


def _exit_like(status: int) -> NoReturn:
    """End this process with the exit code, or by the signal, that a `waitpid` status reports."""
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(abs(code))
