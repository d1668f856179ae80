"""Attention over a flat list of tokens, in which a layout decides which keys each query sees.

`interface.py` plugs this into `transformers`, and is the place to start. `forest_attention.py` is the trainer's layout,
which is built on the block-wise kernels in `kernels.py`.
"""
