from typing import Literal

from ramet.options import Options


class WeightBroadcastConfig(Options):
    type: Literal["filesystem", "collective", "nccl"] = "filesystem"
    """How new weights reach the engines. `collective` is gloo on a CPU and NCCL on GPUs; `nccl` is its alias."""

    @property
    def collective(self) -> bool:
        return self.type != "filesystem"
