"""Fast paths for CPUs.

`matmul.py` picks the faster matmul library for the trainer. `native.py` compiles and calls the C kernels of `native.c`,
which speed up decoding, and `ramet.model.fused_block` uses them to decode a whole transformer block in one call.
"""
