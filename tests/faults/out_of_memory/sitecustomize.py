"""Makes a launcher, a trainer rank or an engine run out of memory on request. ramet knows nothing of it.

Python imports this file at start-up, because the fork server has this folder on PYTHONPATH and its descendants inherit
that. A request is a file that is named after a process id, and holds a place and a count. After that many modules have
run in that place, the process removes the file and asks torch's allocator for more memory than any machine has.
"""

import os
import sys
from pathlib import Path


def _runs_a_model():
    # The command line of torchrun names the rank's module too, but later.
    modules = [name for flag, name in zip(sys.orig_argv, sys.orig_argv[1:], strict=False) if flag == "-m"]
    return modules[:1] in (["tests.faults.fork_server"], ["ramet.cluster.rank"], ["ramet"])


def _watch_modules(requests):
    import torch

    passed = 0

    def arrive_at(place):
        nonlocal passed
        request = requests / str(os.getpid())
        if not request.exists():
            return
        wanted, count = request.read_text().split()
        if place != wanted:
            return
        passed += 1
        if passed > int(count):
            passed = 0
            request.unlink()
            torch.empty(2**60, dtype=torch.uint8)

    def after_a_module(_module, _inputs, output):
        if torch.is_inference_mode_enabled():
            arrive_at("sampler")
        elif isinstance(output, torch.Tensor) and output.requires_grad:
            arrive_at("forward")
            output.register_hook(lambda _gradient: arrive_at("backward"))

    torch.nn.modules.module.register_module_forward_hook(after_a_module)


if _runs_a_model():
    _watch_modules(Path(os.environ["OUT_OF_MEMORY_REQUESTS"]))
