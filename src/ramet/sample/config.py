from typing import Literal

from pydantic import PositiveInt

from ramet.options import Options


class InferenceConfig(Options):
    kv_cache_tokens: PositiveInt | Literal["auto"] = "auto"
    """Size of the KV cache; at least `seq_len`. `auto`: 1 GiB on a CPU, else a fifth of the device's memory."""
