"""What leaves a run beside its own files."""

import json
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import numpy as np
import pytest
from torch.utils.flop_counter import FlopCounterMode

import ramet
from ramet.chat.renderer import Renderer
from ramet.monitor import heartbeat, sinks
from ramet.monitor.sinks import metric_values
from ramet.records import TARGET, Sample
from ramet.rundir.episode_records import make_token_texts
from ramet.train.forest import pack
from ramet.train.metrics import Utilisation
from tests import tiny
from tests.dashboard.showcase import HOSTILE
from tests.runs import lines, rl_config, source, status, steps
from tests.servers import until


def wandb_rows(file):
    """The file is a LevelDB log: blocks of 32 KiB, in which a record may be split into pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pieces = file.read_bytes(), 7, b""
    while place < len(data):
        if (left := -place % 2**15) < 7:
            place += left
        _, length, kind = struct.unpack_from("<IHB", data, place)
        pieces, place = pieces + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):  # whole, or the last piece
            items, pieces = Record.FromString(pieces).history.item, b""
            if row := {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}:
                yield {key: value for key, value in row.items() if not key.startswith("_")}


def test_wandb_and_tensorboard_hold_what_the_file_holds(model_folder, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    held_out = {"interval": 2, "sampling": {"max_completion_tokens": 6}, "source": [source("letters", "held", count=4)]}
    monitors = {"wandb": {"offline": True}, "tensorboard": {}, "gauge_interval": 0.1}
    config = rl_config(model_folder, tmp_path, [source("paced", seconds=0.2)], orchestrator={"eval": held_out})
    (tmp_path / "rl.json").write_text(json.dumps(config | {"monitors": monitors, "ckpt": {"interval": 1}}))
    subprocess.run([sys.executable, "-m", "ramet", "rl", "@", tmp_path / "rl.json"], check=True)
    run = tmp_path / "run"
    written = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert any(line.get("inference/inflight") for line in written if line["step"] is None)
    expected = [metric_values(line) | ({} if line["step"] is None else {"step": line["step"]}) for line in written]
    assert list(wandb_rows(next(run.glob("wandb/offline-run-*/*.wandb")))) == expected

    (run / "checkpoints/step_3").rename(tmp_path / "lost")
    ramet.run("rl", config | {"max_steps": 4, "monitors": {"tensorboard": {}}}, resume=True)
    events = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()
    by_step, gauges = lines(run, "metrics"), lines(run, "metrics", step=None)
    assert set(events.Tags()["scalars"]) == {key for line in by_step + gauges for key in metric_values(line)}
    for key in events.Tags()["scalars"]:
        own = [line for line in by_step + gauges if key in line]
        assert [event.value for event in events.Scalars(key)] == [np.float32(line[key]) for line in own]
        assert own[0]["step"] is None or [event.step for event in events.Scalars(key)] == [o["step"] for o in own]


def test_a_failing_monitor_never_stops_a_run(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sinks, "metric_values", lambda line: 1 / 0)
    run = ramet.run("rl", rl_config(model_folder, tmp_path, monitors={"tensorboard": {}}))
    assert status(run) == "done" and capsys.readouterr().out.count("TensorBoard did not take a line") == 1


class _Counter(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.calls.append((self.path, time.monotonic()))
        self.server.answering.wait()
        self.send_response_only(200)
        self.end_headers()


@pytest.fixture
def uptime():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Counter) as server:
        server.calls, server.answering = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/made-up-token"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.answering.set()
        server.shutdown()


def test_a_heartbeat_goes_out_at_most_once_in_30_seconds(uptime, monkeypatch):
    uptime.answering.set()
    clock, sent = type("Clock", (), {"monotonic": lambda: now}), []
    monkeypatch.setattr(heartbeat, "time", clock)
    beating = heartbeat.Heartbeat(uptime.url)
    for now in range(7, 140, 7):
        beating.beat()
        until(lambda: not any(thread.name == "heartbeat" for thread in threading.enumerate()))
        sent += [now] * (len(uptime.calls) - len(sent))
    assert sent == [7, 42, 77, 112]


def test_a_heartbeat_follows_steps_and_its_url_is_stored_nowhere(uptime, model_folder, tmp_path, monkeypatch):
    uptime.answering.set()
    monkeypatch.setattr(heartbeat, "MIN_SECONDS", 0)
    monkeypatch.setattr(sys, "argv", ["ramet", "--heartbeat.url", uptime.url, f"--heartbeat.url={uptime.url}"])
    with pytest.raises(ramet.RunError):
        ramet.run(
            "rl",
            rl_config(
                model_folder,
                tmp_path,
                [source("broken")],
                "broken",
                max_steps=1,
                heartbeat={"url": uptime.url},
                orchestrator={"batch_size": 32},
            ),
        )
    assert not uptime.calls
    run = ramet.run(
        "rl", rl_config(model_folder, tmp_path, [source("paced", seconds=0.3)], heartbeat={"url": uptime.url})
    )
    until(lambda: len(uptime.calls) == 3)
    assert all(later - earlier > 0.1 for (_, earlier), (_, later) in pairwise(uptime.calls))
    assert not [file for file in run.rglob("*") if file.is_file() and b"made-up-token" in file.read_bytes()]
    assert status(ramet.run("rl", json.loads((run / "config.json").read_text()), resume=True)) == "done"


def test_a_heartbeat_that_hangs_holds_nothing_up(uptime, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "MIN_SECONDS", 0)
    monkeypatch.setattr(heartbeat, "TIMEOUT_SECONDS", None)  # a run that waited for it would never end
    monkeypatch.setenv("RAMET_HEARTBEAT_URL", uptime.url)
    run = ramet.run("rl", rl_config(model_folder, tmp_path, max_steps=5, heartbeat={}))
    until(lambda: uptime.calls)
    assert len(steps(run)) == 5 and [path for path, _ in uptime.calls] == ["/made-up-token"]


def test_the_console_shows_a_models_markup_and_escapes_as_text(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Renderer, "decode", lambda self, tokens: HOSTILE)
    monkeypatch.setenv("COLUMNS", "300")
    ramet.run("rl", rl_config(model_folder, tmp_path, max_steps=1))
    printed = capsys.readouterr().out
    assert "</script> [red]rich[/nothing] \\x1b]0;title\\x07\\x9b2J" in printed
    assert not {"\x1b", "\x07", "\x9b"} & set(printed)


def test_a_character_that_is_split_over_tokens_is_recorded_whole():
    tokenizer = tiny.tokenizer()
    texts = make_token_texts(tokenizer.decode)(tokenizer.encode("the ∑🌱") + tokenizer.encode("é")[:1])
    assert texts == ["the", " ", "", "", "∑", "", "", "", "🌱", "\ufffd"]


def test_mfu_counts_what_torch_counts_with_the_real_head_size(tmp_path):
    folder, length = tiny.save(tmp_path, "qwen3", head_dim=24), 40  # hidden_size / heads would be 8
    targets = np.zeros(length, TARGET)
    targets["index"] = 1 + np.arange(length)
    hf_model, tokens = tiny.hf_model(folder), np.arange(length + 1)
    with FlopCounterMode(display=False) as counter:
        hf_model(hf_model.get_input_embeddings().weight.new_tensor(tokens[None, :-1]).long()).logits.sum().backward()
    counted = {str(operation): flops for operation, flops in counter.get_flop_counts()["Global"].items()}
    rotary = 2 * length * 24 // 2
    causal = (counted["aten.bmm"] - rotary) * (length + 1) / (2 * length)  # eager attention fills the whole square
    flops = Utilisation(tiny.ramet_model(folder)).flops(pack([Sample(tokens, targets)], 100))
    assert flops == pytest.approx(counted["aten.mm"] + causal, rel=1e-3)
