"""A resumed evaluation keeps its scored episodes, so whatever shaped them must stay as it was."""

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


def refuse_changes(folder: Path, stored: EvalConfig, config: EvalConfig) -> None:
    """Compare the config with that of the run in `folder`. While no episode has a score, anything may change."""
    kept = scored_sources(folder) & {source.name for source in config.source}
    if not kept:
        return
    before, after = comparable_configs(_settings(stored, kept), _settings(config, kept))
    changes = list(_differences(before, after, ""))
    hashes = model_hashes(config)
    for name, earlier in ((read_run(folder) or {}).get("model_hashes") or {}).items():
        if hashes.get(name, earlier) != earlier:
            changes.append(f"the files of the model {name} are no longer the same")
    if changes:
        heading = f"The evaluation {folder} cannot be resumed, as its episodes were played before these changes:"
        advice = "Set another run.name, or give --clean in place of --resume."
        raise UserError("\n  ".join([heading, *changes]) + f"\n{advice}")


def scored_sources(folder: Path) -> set[str]:
    """Return the sources of which the evaluation in `folder` has an episode that a resume would keep."""
    episodes = folder / "episodes.jsonl"
    records = read_lines(episodes) if episodes.exists() else ()
    return {record["source"] for record in records if record["outcome"] != "error"}


def model_hashes(config: EvalConfig) -> dict[str, str]:
    """Hash each model that is a folder here, since a run that goes on writes new weights under the same name."""
    names = [*config.local_frozen_models, *([] if config.client.base_url else [config.model.name])]
    return {name: _sampled_hash(folder) for name in names if (folder := model_files.local_folder(name))}


def _sampled_hash(folder: Path) -> str:
    """Read a megabyte from all over each file. Training changes nearly every part of the weights."""
    parts = (
        [folder / model_files.METADATA_FOLDER, folder / model_files.TENSORS_FOLDER]
        if model_files.is_checkpoint(folder)
        else [folder]
    )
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
    every = config.model_dump(mode="json", exclude={"client": CONNECTION_KEYS, "models": {"__all__": CONNECTION_KEYS}})
    settings = {key: every[key] for key in ("model", "client", "models", "renderer", "seed", "seq_len")}
    settings["source"] = {
        source["name"]: {
            "sampling": source["sampling"],
            "env": {key: source["env"][key] for key in ("id", "args", "taskset", "agent", "timeout", "budget")},
        }
        for source in every["source"]
        if source["name"] in sources
    }
    return settings


def _differences(old: Any, new: Any, key: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield f"{key}: {json.dumps(old)} -> {json.dumps(new)}"
