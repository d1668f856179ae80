"""The recipes behind `ramet rl`, `ramet sft` and `ramet eval`. Each is a short program on the verbs of a session.

Start with `RLRecipe.step` in `rl.py`. `loop.py` calls a recipe's step again and again, and adds what all training runs
share: checkpoints, evaluations and metrics. `launch.py` prepares the run directory before a recipe starts.
"""
