"""W&B (offline) and TensorBoard get what `metrics.jsonl` holds, and never stop a run."""

import json
import struct
import subprocess
import sys

import numpy as np

import ramet
from ramet.monitor import sinks
from ramet.monitor.sinks import metric_values
from tests.runs import lines, rl_config, source, status

WAITS_FOR_A_GAUGE = """
import asyncio, re
from pathlib import Path
from ramet import Environment

def make(metrics):
    async def rollout(task, policy):
        reply = await policy.chat([{"role": "user", "content": f"task {task['number']}"}])
        while not re.search('"inference/inflight": ?[1-9]', Path(metrics).read_text()):
            await asyncio.sleep(0.02)
        return reply.token_ids[0] / 300

    return Environment([{"number": number} for number in range(100)], rollout)
"""
"""An environment whose episodes stay in flight until the run has written a gauge that counts some."""


def wandb_rows(file):
    """Yield the logged rows of a `.wandb` file. It is a LevelDB log, whose records are split over blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    header_size = 7
    data = file.read_bytes()
    offset = header_size
    pieces = b""
    while offset < len(data):
        left_in_block = -offset % 2**15
        if left_in_block < header_size:
            offset += left_in_block
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        offset += header_size
        pieces += data[offset : offset + length]
        offset += length
        if kind in (1, 4):  # This is a whole record, or the last piece of one.
            items = Record.FromString(pieces).history.item
            pieces = b""
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            if row:
                yield {key: value for key, value in row.items() if not key.startswith("_")}


def test_wandb_and_tensorboard_hold_what_the_file_holds(model_folder, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = tmp_path / "run"
    (tmp_path / "waiting.py").write_text(WAITS_FOR_A_GAUGE)
    env = {"id": f"{tmp_path}/waiting.py:make", "args": {"metrics": str(run / "metrics.jsonl")}}
    held_out = {"interval": 2, "sampling": {"max_completion_tokens": 6}, "source": [source("letters", "held", count=4)]}
    monitors = {"wandb": {"offline": True}, "tensorboard": {}, "gauge_interval": 0.1}
    config = rl_config(model_folder, tmp_path, [{"name": "waiting", "env": env}], orchestrator={"eval": held_out})
    (tmp_path / "rl.json").write_text(json.dumps(config | {"monitors": monitors, "ckpt": {"interval": 1}}))
    subprocess.run([sys.executable, "-m", "ramet", "rl", "@", tmp_path / "rl.json"], check=True)
    written = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert any(line.get("inference/inflight") for line in written if line["step"] is None)
    expected = [metric_values(line) | ({} if line["step"] is None else {"step": line["step"]}) for line in written]
    assert list(wandb_rows(next(run.glob("wandb/offline-run-*/*.wandb")))) == expected

    # Without its last checkpoint, the resumed run rewinds the metrics, and TensorBoard has to follow.
    (run / "checkpoints/step_3").rename(tmp_path / "lost")
    ramet.run("rl", config | {"max_steps": 4, "monitors": {"tensorboard": {}}}, resume=True)
    events = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()
    all_lines = lines(run, "metrics") + lines(run, "metrics", step=None)
    assert set(events.Tags()["scalars"]) == {key for line in all_lines for key in metric_values(line)}
    for key in events.Tags()["scalars"]:
        key_lines = [line for line in all_lines if key in line]
        assert [event.value for event in events.Scalars(key)] == [np.float32(line[key]) for line in key_lines]
        if key_lines[0]["step"] is not None:
            assert [event.step for event in events.Scalars(key)] == [line["step"] for line in key_lines]


def test_a_failing_sink_never_stops_a_run(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sinks, "metric_values", lambda line: 1 / 0)
    run = ramet.run("rl", rl_config(model_folder, tmp_path, monitors={"tensorboard": {}}))
    assert status(run) == "done"
    assert capsys.readouterr().out.count("TensorBoard did not take a line") == 1
