"""A server that imports torch and transformers once, and forks a `ramet` command for each request of `Launch`.

Importing them takes ten times as long as the rest of a tiny run's start. Ranks, engines and workers are not forked:
the launcher starts them as it always does.

A request is a command line and two descriptors: one for the command's output, and one on which it is reported.
The report is the launcher's process id, then its exit code, and then the end of the stream once all that it started
has ended.
"""

import fcntl
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import termios
import time
from contextlib import suppress

import numpy as np
import torch

from ramet.system.reaper import become_subreaper, set_parent_death_signal

PRELOADED = [
    "ramet.cli.main",
    "ramet.runtime.async_session",
    "ramet.recipes.rl",
    "ramet.recipes.sft",
    "transformers.models.llama.modeling_llama",
]


def serve():
    """Fork for each request, and return its command line in the child. The server ends when its client hangs up."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, 65_536, 2)
        if not message:
            os._exit(0)
        if os.fork() == 0:
            requests.close()
            start_a_job(*descriptors)
            return json.loads(message)
        for descriptor in descriptors:
            os.close(descriptor)


def start_a_job(output, report):
    """Fork, and return in a child that leads a process group, as a shell's job does. The parent acts as the shell."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    set_parent_death_signal(signal.SIGKILL)
    become_subreaper()
    os.setsid()
    if os.isatty(output):
        fcntl.ioctl(output, termios.TIOCSCTTY, 0)
    job = os.fork()
    if job:
        os.close(output)
        _act_as_shell(job, report)
    set_parent_death_signal(signal.SIGKILL)
    os.setpgid(0, 0)
    if os.isatty(output):
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It would stop a job that takes the terminal for itself.
        os.tcsetpgrp(output, os.getpid())
        os.dup2(output, 0)
    # These would be inherited as ignored from a trial that runs in the background, or under nohup.
    for number in (signal.SIGHUP, signal.SIGTSTP, signal.SIGTTOU):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.write(report, b"%d\n" % os.getpid())
    os.close(report)


def _act_as_shell(job, report):
    """Pass hang-ups on to the job, report its exit code, and exit once no descendant is left."""

    def hang_up(*_):
        # A job gets SIGHUP twice: from its shell, and then from the kernel when that shell exits.
        with suppress(ProcessLookupError):
            os.killpg(job, signal.SIGHUP)
            time.sleep(0.005)
            os.killpg(job, signal.SIGHUP)

    signal.signal(signal.SIGHUP, hang_up)
    with suppress(ChildProcessError, BrokenPipeError):
        while True:
            child, status = os.wait()
            if child == job:
                os.write(report, b"%d\n" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def run_ramet(arguments):
    """Do what `python -m ramet` does, with the streams and the random state that a new interpreter would have."""
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    sys.__stdout__ = sys.stdout
    sys.__stderr__ = sys.stderr
    torch.seed()
    np.random.seed()
    sys.argv = ["ramet", *arguments]
    runpy.run_module("ramet", run_name="__main__")


if __name__ == "__main__":
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    run_ramet(serve())
