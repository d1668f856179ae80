"""The built-in environments, which a config can use without any code: `dataset` and `reasoning-gym`.

`config.py` lists them with their options. `dataset.py` builds the first from `prompts.py` and `rewards.py`, and
`reasoning_gym.py` builds the second. A worker imports only the modules of the environment that it runs.
"""
