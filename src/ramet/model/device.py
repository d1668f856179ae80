"""The device that this process computes on, and the one thread that drives it.

`Device` lets async code run tensor work without blocking the event loop. The functions below it tune glibc's allocator,
which holds the tensors when the device is a CPU, and free a failed step's memory.
"""

import asyncio
import ctypes
import gc
import platform
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

import torch

from ramet.errors import is_out_of_memory

P = ParamSpec("P")
T = TypeVar("T")

# These are the parameters of glibc's `mallopt`, from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


class Device:
    """Runs all the tensor work of a process on one thread, in the order in which it was submitted.

    The event loop stays free meanwhile. With only one such thread, PyTorch also starts only one pool of CPU threads.
    """

    def __init__(self) -> None:
        self.torch_device = default_device()
        self._thread = ThreadPoolExecutor(1, "device")
        if self.torch_device.type == "cpu":
            keep_freed_memory()

    async def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `work` on the device's thread, and return its result."""
        return await self.submit(work, *args, **kwargs)

    def submit(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        """Queue a call of `work` on the device's thread right away, and return a future for its result."""

        def run_and_free_on_error() -> T:
            try:
                return work(*args, **kwargs)
            except Exception as error:
                free_tensors_of(error)
                raise

        return asyncio.wrap_future(self._thread.submit(run_and_free_on_error))

    def close(self) -> None:
        """Wait for the call that is running, and cancel those that are queued."""
        self._thread.shutdown(cancel_futures=True)


def default_device() -> torch.device:
    """Return the first visible GPU, or the CPU if there is none."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def free_tensors_of(error: BaseException) -> None:
    """Free the activations that an error's traceback keeps alive, since saving a checkpoint needs memory too."""
    chained: BaseException | None = error
    while chained is not None:
        traceback.clear_frames(chained.__traceback__)
        chained = chained.__context__
    if is_out_of_memory(error):
        gc.collect()
        if _uses_glibc():
            ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse.

    By default it gives large blocks back to the kernel, and every page of the next activation then costs a page fault.
    """
    if _uses_glibc():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        # A thread's own arena would still map large blocks, whatever the settings above say.
        mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """Make glibc give every freed block of 1 MiB or more back to the kernel.

    This suits a rank that holds a shard of the model. Its all-gathered weights come and go between tensors that stay,
    and would otherwise fragment the heap.
    """
    if _uses_glibc():
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)


def _uses_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
