"""The config table `[weight_broadcast]`."""

from typing import Literal

from ramet.options import Options


class WeightBroadcastConfig(Options):
    """How the trainer's new weights reach engines that run in other processes."""

    type: Literal["filesystem", "collective", "nccl"] = "filesystem"
    """`filesystem` writes each update to a folder that the engines read. `collective` broadcasts it, with gloo on a CPU
    and NCCL on GPUs. `nccl` is another name for `collective`."""

    @property
    def collective(self) -> bool:
        """Whether updates are broadcast, and not written to files."""
        return self.type != "filesystem"
