"""The config of each command, and the loader that builds it from defaults, files and flags.

`schemas` declares the root configs, out of the tables in each package's `config.py`. To follow how a config is loaded,
start at `loader`. It reads files into trees that remember where each value was written (`tree`), lays them over each
other (`merging`), and hands the result to pydantic (`validation`). `errors` and `prime_rl` explain what is refused.
"""
