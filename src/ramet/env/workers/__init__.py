"""The worker processes that run an environment, so that a rollout which hangs or crashes cannot take the run along.

Start with `pool.py`, which the rest of ramet uses: it hands jobs to workers, and replaces workers that fail.
`process.py` is the launcher's handle on one worker, and `worker.py` is the program that runs inside it. The two talk
through `protocol.py`. `diagnostics.py` finds out which job is to blame when a worker hangs, dies or runs out of a
resource.
"""
