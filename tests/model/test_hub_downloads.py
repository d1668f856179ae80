"""Downloading a model with the real hub client, from a local mirror that lacks the hub's route for listing a tree."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

OLD = "a" * 40
NEW = "b" * 40
WANTED = {"config.json", "model.safetensors", "tokenizer_config.json"}
UNWANTED = {"onnx/config.json", "consolidated.safetensors", "README.md", "eval_results.json", "training_args.bin"}
PICKLED = {"pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin", "pytorch_model.bin.index.json"}
LISTED = sorted(WANTED | UNWANTED | PICKLED)


class Mirror(BaseHTTPRequestHandler):
    """Serves the model `org/tiny`. Each file's content is its name and its commit."""

    def do_HEAD(self):
        path = self.path.split("?")[0]
        commit = OLD if OLD in path else NEW
        file = path.split("/")[-1]
        listed = self.server.listed
        self.server.answering.wait()
        if path.removesuffix(f"/revision/{commit}") == "/api/models/org/tiny":
            body = json.dumps({"id": "org/tiny", "sha": commit, "siblings": [{"rfilename": f} for f in listed]})
        else:
            body = f"{file} at {commit}" if path.startswith("/org/tiny/resolve/") else ""
        self.send_response(200 if body and file not in self.server.refused else 404)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body.encode()).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD().encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.refused = set()
        server.listed = LISTED
        server.answering = threading.Event()
        server.answering.set()
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.answering.set()
        server.shutdown()


@pytest.fixture
def download(mirror, tmp_path):
    """Return a function that downloads in a new process, because the client reads its settings on import."""

    def run(*arguments, offline=False, timeout=120):
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_HUB_OFFLINE": str(int(offline))}
        settings |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "NO_PROXY": "127.0.0.1"}
        settings |= {"TQDM_POSITION": "-1"}  # This shows progress bars without a terminal.
        settings |= {"HF_HUB_ETAG_TIMEOUT": str(timeout)}
        code = f"from ramet.model import model_files; print(model_files.download(*{arguments}))"
        return subprocess.run([sys.executable, "-c", code], env=os.environ | settings, capture_output=True, text=True)

    return run


def contents(done):
    """Return the text of each file in the folder that a finished download printed."""
    assert done.returncode == 0, done.stderr
    return {file.name: file.read_text() for file in Path(done.stdout.strip()).iterdir()}


@pytest.mark.parametrize(("revision", "commit"), [(None, NEW), (OLD, OLD)])
def test_a_model_is_fetched_once_and_then_opens_quietly_with_or_without_the_hub(download, revision, commit):
    expected = {file: f"{file} at {commit}" for file in WANTED}
    first = download("org/tiny", revision)
    assert contents(first) == expected
    assert "model.safetensors" in first.stderr, "a download shows a bar"
    for offline in (False, True):
        again = download("org/tiny", revision, offline=offline)
        assert (contents(again), again.stderr) == (expected, "")


def test_a_download_that_fails_says_so_leaves_no_weights_and_is_completed_later(download, mirror, tmp_path):
    mirror.refused.add("tokenizer_config.json")
    assert "could not be fetched from the Hugging Face hub" in download("org/tiny").stderr
    assert [file.name for file in tmp_path.glob("hub/*/snapshots/*/*")] == ["config.json"]
    mirror.refused.clear()
    assert contents(download("org/tiny")).keys() == WANTED


def test_pickled_weights_are_fetched_where_there_are_no_others_and_open_when_the_hub_is_silent(download, mirror):
    mirror.listed = [file for file in LISTED if file != "model.safetensors"] + ["tokenizer.model.v3"]
    expected = {"config.json", "tokenizer_config.json", "tokenizer.model.v3"} | PICKLED
    assert contents(download("org/tiny")).keys() == expected
    mirror.answering.clear()
    assert contents(download("org/tiny", timeout=1)).keys() == expected


@pytest.mark.parametrize(("offline", "cause"), [(False, "404"), (True, "offline mode")])
def test_a_model_that_is_out_of_reach_is_refused_with_the_cause(download, offline, cause):
    refusal = download("org/other", offline=offline).stderr.split("UserError: ")[-1]
    assert "org/other is not a folder here" in refusal
    assert cause in refusal
