"""The run directory, `<output_dir>/<run.name>/`, and the files in it. docs/run-directory.md describes their formats.

Start with `run_directory`, which creates and locks the folder and maintains `run.json`. `json_lines` appends to
`metrics.jsonl` and `episodes.jsonl`, and `episode_records` builds the lines of the latter. `cleanup` replaces and
removes what ramet wrote, without touching the user's own files. Checkpoints have their own package, `checkpoint`.
"""
