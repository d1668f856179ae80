"""ramet's own inference engine, with continuous batching and a prefix cache.

Start with `core.py`, whose `Engine.step` calls the other modules in turn. `scheduler` chooses the tokens to run, and
takes slots for them from `prefix_cache`. `model_runner` runs the model on them, with `attention` over the KV cache.
`sampler` turns the logits into tokens. `embedded` drives the engine from an event loop.
"""
