"""Injects two kinds of fault from inside a run's processes, without ramet knowing: lack of memory, and lost time.

Python imports this file at start-up, because the fork server has this folder on PYTHONPATH and its descendants inherit
that. `Launch` asks for a fault through the folder that FAULT_REQUESTS names:

- A file that is named after a process id holds a place and a count. After that many modules have run in that place, the
  process removes the file and asks torch's allocator for more memory than any machine has.
- The file `skipped-seconds` holds one double, which every process adds to `time.monotonic`.
"""

import mmap
import os
import sys
import time
from itertools import pairwise
from pathlib import Path


def _add_skipped_seconds_to_the_clock(requests):
    with open(requests / "skipped-seconds", "rb") as file:
        skipped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).cast("d")
    real_monotonic = time.monotonic
    time.monotonic = lambda: real_monotonic() + skipped[0]


def _runs_a_model():
    # The command line of torchrun names the rank's module too, but later.
    modules = [name for flag, name in pairwise(sys.orig_argv) if flag == "-m"]
    return modules[:1] in (["tests.faults.fork_server"], ["ramet.cluster.rank"], ["ramet"])


def _run_out_of_memory_on_request(requests):
    import torch

    modules_passed = 0

    def arrive_at(place):
        nonlocal modules_passed
        request = requests / str(os.getpid())
        if not request.exists():
            return
        wanted_place, count = request.read_text().split()
        if place != wanted_place:
            return
        modules_passed += 1
        if modules_passed > int(count):
            modules_passed = 0
            request.unlink()
            torch.empty(2**60, dtype=torch.uint8)

    def after_a_module(_module, _inputs, output):
        if torch.is_inference_mode_enabled():
            arrive_at("sampler")
        elif isinstance(output, torch.Tensor) and output.requires_grad:
            arrive_at("forward")
            output.register_hook(lambda _gradient: arrive_at("backward"))

    torch.nn.modules.module.register_module_forward_hook(after_a_module)


_requests = Path(os.environ["FAULT_REQUESTS"])
_add_skipped_seconds_to_the_clock(_requests)
if _runs_a_model():
    _run_out_of_memory_on_request(_requests)
