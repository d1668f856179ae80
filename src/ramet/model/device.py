"""The device that this process computes on, and the one thread that drives it."""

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

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8


class Device:
    """All tensor work runs on one thread: the event loop stays free, and there is one team of CPU threads."""

    def __init__(self) -> None:
        self.torch_device = default_device()
        self._thread = ThreadPoolExecutor(1, "device")
        if self.torch_device.type == "cpu":
            keep_freed_memory()

    async def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.submit(work, *args, **kwargs)

    def submit(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        def run_or_free() -> T:
            try:
                return work(*args, **kwargs)
            except Exception as error:
                free_tensors_of(error)
                raise

        return asyncio.wrap_future(self._thread.submit(run_or_free))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def default_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def free_tensors_of(error: BaseException) -> None:
    """Free the activations that an error's traceback keeps alive, since saving a checkpoint needs memory too."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    if is_out_of_memory(error):
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the kernel, and faults every page of the next activation in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_ARENA_MAX, 1)  # a thread's own arena maps large blocks whatever the above says


def return_freed_memory() -> None:
    """For a process that holds a shard. Gathered weights come and go between tensors that stay, and leave holes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
