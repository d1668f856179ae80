from typing import Literal

from ramet.options import Options


class GRPOConfig(Options):
    type: Literal["grpo"] = "grpo"
