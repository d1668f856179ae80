"""Environments: the API that users write them against, and the machinery that runs them.

A user's environment is a set of tasks and a rollout function. Start with `environment.py`, `policy.py` and
`tool_loop.py`, which are the public API. The rollouts run in worker processes (`workers/`), and their model calls go
back to the launcher, the main process of the run, either over the worker's socket or through an OpenAI-compatible
endpoint (`gateway.py`). `builtin/` holds the environments that need no code.
"""
