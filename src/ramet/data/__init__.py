"""Reads datasets, for SFT and for the built-in `dataset` environment.

The work has two stages. First, `load.open_rows` opens a file, a folder or a hub id as `Rows`, a table of plain dicts,
with the help of `splits` and `readers/`. Second, `shapes.ExampleReader` turns a row into an `SFTExample`, which is a
conversation in one canonical form or a plain text. `sft_dataset` joins the two stages and shuffles the rows, and is the
place to start reading. Nothing here tokenizes: `orchestrate/sft_loader.py` does that.
"""
