"""The heartbeat, against a local server that stands in for an uptime service."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import ramet
from ramet.monitor import heartbeat
from ramet.monitor.heartbeat import Heartbeat
from tests.runs import rl_config, source, status, steps
from tests.servers import until


class _RecordingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.server.answering.wait()
        self.send_response_only(200)
        self.end_headers()


@pytest.fixture
def uptime():
    """A server that lists the `paths` of its requests, and answers them only once `answering` is set."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _RecordingHandler) as server:
        server.paths = []
        server.answering = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/made-up-token"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.answering.set()
        server.shutdown()


def wait_for_requests():
    for thread in threading.enumerate():
        if thread.name == "heartbeat":
            thread.join()


def test_a_heartbeat_goes_out_at_most_once_in_30_seconds(uptime, monkeypatch):
    uptime.answering.set()
    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(monotonic=lambda: now))
    sender = Heartbeat(uptime.url)
    sent_at = []
    for now in range(7, 140, 7):
        sender.send()
        wait_for_requests()
        sent_at += [now] * (len(uptime.paths) - len(sent_at))
    assert sent_at == [7, 42, 77, 112]


def test_a_heartbeat_follows_steps_and_its_url_is_stored_nowhere(uptime, model_folder, tmp_path, monkeypatch):
    uptime.answering.set()
    monkeypatch.setattr(heartbeat, "MIN_SECONDS", 0)
    monkeypatch.setattr(sys, "argv", ["ramet", "--heartbeat.url", uptime.url, f"--heartbeat.url={uptime.url}"])
    real_send = Heartbeat.send
    steps_at_each_send = []

    def send_and_wait(self):
        steps_at_each_send.append(len(steps(tmp_path / "run")))
        real_send(self)
        wait_for_requests()

    broken = rl_config(
        model_folder, tmp_path, [source("broken")], "broken", max_steps=1, orchestrator={"batch_size": 32}
    )
    with pytest.raises(ramet.RunError):
        ramet.run("rl", broken | {"heartbeat": {"url": uptime.url}})
    wait_for_requests()
    assert not uptime.paths

    monkeypatch.setattr(Heartbeat, "send", send_and_wait)
    run = ramet.run("rl", rl_config(model_folder, tmp_path, heartbeat={"url": uptime.url}))
    assert steps_at_each_send == [1, 2, 3]
    assert len(uptime.paths) == 3
    assert not [file for file in run.rglob("*") if file.is_file() and b"made-up-token" in file.read_bytes()]
    assert status(ramet.run("rl", json.loads((run / "config.json").read_text()), resume=True)) == "done"


def test_a_heartbeat_that_hangs_does_not_delay_the_run(uptime, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "MIN_SECONDS", 0)
    monkeypatch.setattr(heartbeat, "TIMEOUT_SECONDS", None)  # A run that waited for the request would never end.
    monkeypatch.setenv("RAMET_HEARTBEAT_URL", uptime.url)
    run = ramet.run("rl", rl_config(model_folder, tmp_path, max_steps=5, heartbeat={}))
    until(lambda: uptime.paths)
    assert len(steps(run)) == 5
    assert uptime.paths == ["/made-up-token"]
