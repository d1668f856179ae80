"""Training one model on several ranks.

`dims.py` turns the config into the degree of each kind of parallelism, and is the place to start. `mesh.py` builds the
process groups, and `context_parallel.py` splits a micro-batch's tokens. `ramet.model.fsdp` shards a model's weights
over those groups, and expert parallelism is part of `ramet.model.moe`.
"""
