"""Configs for short runs of a tiny model, and functions that read what a run leaves in its directory."""

import json
from pathlib import Path

from safetensors.torch import load_file

ENVIRONMENTS = str(Path(__file__).with_name("environments.py"))


def source(function, name=None, workers=1, timeout=None, **args):
    """Return the config of a source, whose environment is that function of tests/environments.py called with `args`."""
    env = {"id": f"{ENVIRONMENTS}:{function}", "args": args, "workers": workers, "timeout": timeout or {}}
    return {"name": name or function, "env": env}


def rl_config(model, output_dir, sources=None, name="run", orchestrator=None, **top):
    """Return the config of three on-policy RL steps. `orchestrator` and `top` replace keys at those two levels."""
    if orchestrator and "eval" in orchestrator:
        # The environments of the tests all number their tasks from 0, so held-out tasks look like training tasks.
        orchestrator = orchestrator | {"eval": {"allow_overlap": True} | orchestrator["eval"]}
    default_orchestrator = {
        "batch_size": 8,
        "group_size": 4,
        "max_off_policy_steps": 0,
        "train": {
            "sampling": {"max_completion_tokens": 6},
            "select": {"shuffle": False},  # A test then knows at which step a task comes.
            "source": sources or [source("letters")],
        },
    }
    config = {
        "max_steps": 3,
        "seq_len": 96,
        "output_dir": str(output_dir),
        "run": {"name": name},
        "model": {"name": str(model)},
        "trainer": {"optim": {"lr": 1e-2}},
        "orchestrator": default_orchestrator | (orchestrator or {}),
    }
    return config | top


def fake_data(**changes):
    """Return the `data` table of an SFT run on random tokens. By default, it lasts for 20 steps."""
    return {"type": "fake", "size": 40, "batch_size": 2, "seq_len": 20} | changes


def sft_config(model, output_dir, name="run", **top):
    """Return the config of an SFT run on random tokens. `top` replaces top-level keys."""
    config = {
        "output_dir": str(output_dir),
        "run": {"name": name},
        "model": {"name": str(model)},
        "data": fake_data(),
        "optim": {"lr": 1e-2},
    }
    return config | top


def lines(run, name, **wanted):
    """Return the records of a run's `<name>.jsonl` that have the wanted values. Gauges need `step=None`."""
    *whole_lines, _unfinished = (run / f"{name}.jsonl").read_bytes().split(b"\n")  # A live run may be writing one.
    records = map(json.loads, whole_lines)
    matching = [record for record in records if wanted.items() <= record.items()]
    return [record for record in matching if record["step"] is not None or "step" in wanted]


def steps(run):
    """Return the metrics of each training step."""
    return [record for record in lines(run, "metrics") if "time/step" in record]


def losses(run):
    return [record["loss/mean"] for record in steps(run)]


def metric_history(run, key):
    """Return a (step, value) pair for each time that a metric was recorded."""
    return [(record["step"], record[key]) for record in lines(run, "metrics") if key in record]


def status(run):
    return json.loads((run / "run.json").read_text())["status"]


def saved_steps(run):
    """Return the steps that have a checkpoint. Anything else in `checkpoints/`, such as a draft, raises an error."""
    return sorted(int(path.name.removeprefix("step_")) for path in (run / "checkpoints").iterdir())


def contents(folder):
    """Return the bytes of every file under a folder, by its relative path."""
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def same_weights(first_run, second_run):
    """Return whether both runs have exported a model, and the two are equal bit for bit."""
    first = _exported_weights(first_run)
    second = _exported_weights(second_run)
    return len(first) > 0 and first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


def _exported_weights(run):
    weights = {}
    for file in run.glob("model/*.safetensors"):
        weights |= load_file(file)
    return weights
