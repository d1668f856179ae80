"""How much memory this process can use on its machine.

A container or a Slurm job limits memory through Linux control groups (cgroups), and `psutil` reports only the whole
machine. The functions here take the smaller of the two, under both cgroup v1 and v2.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")


class _CgroupMemory(NamedTuple):
    limit: int
    used: int
    """The bytes that the cgroup uses, without the file cache, which the kernel can reclaim."""


def total_host_memory() -> int:
    """Return the bytes of memory that this process could have if nothing else used any."""
    limits = [cgroup.limit for cgroup in _limited_cgroups()]
    return min([psutil.virtual_memory().total, *limits])


def free_host_memory() -> int:
    """Return the bytes of memory that this process could still allocate now."""
    unused = [cgroup.limit - cgroup.used for cgroup in _limited_cgroups()]
    return min([psutil.virtual_memory().available, *unused])


def _limited_cgroups() -> Iterator[_CgroupMemory]:
    """Yield every cgroup that holds this process and has a memory limit."""
    try:
        memberships = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, cgroup = line.split(":", 2)
        if not controllers:  # This is cgroup v2, which has one hierarchy for all controllers.
            yield from _with_ancestors(_CGROUP_ROOT, Path(cgroup), "memory.max", "anon")
        elif "memory" in controllers.split(","):
            yield from _with_ancestors(_CGROUP_ROOT / "memory", Path(cgroup), "memory.limit_in_bytes", "total_rss")


def _with_ancestors(root: Path, cgroup: Path, limit_file: str, used_key: str) -> Iterator[_CgroupMemory]:
    """Yield the memory of a cgroup and of each of its ancestors, since all of their limits apply."""
    for path in (cgroup, *cgroup.parents):
        folder = root / path.relative_to("/")
        try:
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            memory = _CgroupMemory(int((folder / limit_file).read_text()), int(statistics[used_key]))
        except (OSError, ValueError, KeyError):  # The cgroup is not visible here, or its limit is "max".
            continue
        yield memory
