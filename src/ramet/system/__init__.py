"""Helpers for working with the operating system and the Python runtime. None of them knows about models.

`clock` is the time source of every timeout, and `concurrency` has the asyncio helpers. `signals`, `streams` and
`reaper` keep a process well-behaved when it is interrupted, loses its terminal or is killed. `user_code` imports the
user's Python files, and `code_versions` notices when they are edited during a run. `host_memory` finds out how much
memory a process may use.
"""
