"""The worker processes that run an environment, so that a rollout which hangs or crashes cannot bring the run down.

Start with `pool.py`, which the rest of ramet uses: it hands jobs to workers, and replaces workers that fail.
`process.py` is the handle that the launcher (the main process of a run) has on one worker, and `worker.py` is the
program that runs inside the worker. The two talk through `protocol.py`. `diagnostics.py` finds out which job is to
blame when a worker hangs, dies or runs out of a resource.
"""
