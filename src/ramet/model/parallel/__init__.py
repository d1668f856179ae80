"""Training one model on several ranks.

`dims.py` turns the config into the degree of each kind of parallelism, and is the place to start. `mesh.py` builds the
process groups, `fsdp.py` shards the weights over them, and `context_parallel.py` splits a micro-batch's tokens.
Expert parallelism is part of `ramet.model.moe`.
"""
