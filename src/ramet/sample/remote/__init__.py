"""Sampling from engines in other processes, which may be `ramet serve` or vLLM. Nothing here imports torch.

Start with `pool.py`, which makes several engines look like one sampler. It calls each through `client.py`, in the
format of `token_format.py`. `teacher.py` uses the same client for a frozen model.
"""
