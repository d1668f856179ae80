"""This machine's memory, within the limits that a container or a Slurm job sets."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_GROUPS = Path("/sys/fs/cgroup")


def total_host_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits())])


def free_host_memory() -> int:
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _limits())])


def _limits() -> Iterator[tuple[int, int]]:
    """Of every control group that we are in, with what it uses beside the file cache."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                yield from _limits_along(_GROUPS, Path(group), "memory.max", "anon")
            elif "memory" in controllers.split(","):
                yield from _limits_along(_GROUPS / "memory", Path(group), "memory.limit_in_bytes", "total_rss")


def _limits_along(root: Path, group: Path, limit_file: str, used_key: str) -> Iterator[tuple[int, int]]:
    for folder in (root / path.relative_to("/") for path in (group, *group.parents)):
        with suppress(OSError, ValueError, KeyError):  # a limit of "max" is none
            usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            yield int((folder / limit_file).read_text()), int(usage[used_key])
