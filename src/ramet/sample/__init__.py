"""Sampling completions from a model.

- `engine` is ramet's own inference engine, which runs on the same model object as the trainer.
- `server` puts that engine behind HTTP, for `ramet serve`.
- `remote` samples from engines in other processes, which may be `ramet serve` or vLLM.

Start with `engine/core.py`.
"""
