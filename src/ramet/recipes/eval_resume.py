"""Refuses to resume an evaluation whose config or model has changed.

A resumed evaluation keeps the episodes that it has already scored. Its score would be a mix of two experiments unless
everything that shaped those episodes is still the same.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ramet.config.schemas import EvalConfig
from ramet.errors import UserError
from ramet.model import model_files
from ramet.redaction import comparable_configs
from ramet.rundir.json_lines import read_lines
from ramet.rundir.run_directory import read_run

CONNECTION_KEYS = {"api_key_var", "headers", "headers_from_env", "timeout", "max_retries"}
"""These keys of an endpoint say how to reach it, and cannot change a reply."""
MODEL_FILES = ("*.safetensors", "*.bin", "*.distcp", "*.jinja")
PROBES = 64
PROBE_BYTES = 2**14
"""A weight file is hashed by reading `PROBES` pieces of this size, spread evenly over it."""


def refuse_changes(folder: Path, stored: EvalConfig, config: EvalConfig) -> None:
    """Compare the config with that of the run in `folder`. While no episode has a score, anything may change."""
    sources = scored_sources(folder) & {source.name for source in config.source}
    if not sources:
        return
    before, after = comparable_configs(_settings(stored, sources), _settings(config, sources))
    changes = list(_differences(before, after, ""))
    hashes = model_hashes(config)
    earlier_hashes = (read_run(folder) or {}).get("model_hashes") or {}
    for name, earlier in earlier_hashes.items():
        if hashes.get(name, earlier) != earlier:
            changes.append(f"the files of the model {name} are no longer the same")
    if changes:
        heading = f"The evaluation {folder} cannot be resumed, as its episodes ran before these changes:"
        advice = "Set another run.name, or give --clean in place of --resume."
        raise UserError("\n  ".join([heading, *changes]) + f"\n{advice}")


def scored_sources(folder: Path) -> set[str]:
    """Return the names of the sources for which the evaluation in `folder` has an episode that a resume keeps."""
    episodes = folder / "episodes.jsonl"
    records = read_lines(episodes) if episodes.exists() else ()
    return {record["source"] for record in records if record["outcome"] != "error"}


def model_hashes(config: EvalConfig) -> dict[str, str]:
    """Hash each model that is a local folder, since a training run may write new weights under the same path."""
    names = list(config.local_frozen_models)
    if not config.client.base_url:
        names.append(config.model.name)
    hashes = {}
    for name in names:
        folder = model_files.local_folder(name)
        if folder:
            hashes[name] = _sampled_hash(folder)
    return hashes


def _sampled_hash(folder: Path) -> str:
    """Hash a megabyte from all over each weight file. That is enough, as training changes nearly every weight."""
    parts = [folder]
    if model_files.is_checkpoint(folder):
        parts = [folder / model_files.METADATA_FOLDER, folder / model_files.TENSORS_FOLDER]
    total = hashlib.sha256()
    for file in sorted(file for part in parts for pattern in MODEL_FILES for file in part.glob(pattern)):
        size = file.stat().st_size
        with file.open("rb") as stream:
            for start in range(0, size, max(PROBE_BYTES, size // PROBES)):
                stream.seek(start)
                total.update(stream.read(PROBE_BYTES))
    return total.hexdigest()[:16]


def _settings(config: EvalConfig, sources: set[str]) -> dict[str, Any]:
    """Return the part of the config that decides what an episode of these sources is."""
    dumped = config.model_dump(mode="json", exclude={"client": CONNECTION_KEYS, "models": {"__all__": CONNECTION_KEYS}})
    settings = {key: dumped[key] for key in ("model", "client", "models", "renderer", "seed", "seq_len")}
    settings["source"] = {
        source["name"]: {
            "sampling": source["sampling"],
            "env": {key: source["env"][key] for key in ("id", "args", "taskset", "agent", "timeout", "budget")},
        }
        for source in dumped["source"]
        if source["name"] in sources
    }
    return settings


def _differences(old: Any, new: Any, key: str) -> Iterator[str]:
    """Yield a line such as `seed: 0 -> 1` for each value that differs."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield f"{key}: {json.dumps(old)} -> {json.dumps(new)}"
