"""Fast paths for GPUs: FlexAttention over a forest of tokens (`flex_attention.py`), and FP8 matmuls (`fp8.py`)."""
