"""ramet's client against recorded replies of vLLM. The slow tests start a real vLLM, if VLLM_COMMAND is set."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ramet
from ramet.records import Load
from ramet.sample.remote.engine_state import ExternalEngine
from ramet.web.client import HttpClient, HttpResponse
from tests import tiny
from tests.runs import lines, rl_config, steps
from tests.sample.remote import vllm_exchanges as vllm

QUICKSTART = Path(__file__).parents[3] / "examples/reverse-words/rl.toml"
CHECKS = "/health", "/v1/models"
"""Health checks come at intervals, and so have no fixed place among the other requests."""
needs_vllm = pytest.mark.skipif("VLLM_COMMAND" not in os.environ, reason="VLLM_COMMAND is not set")


@pytest.mark.parametrize("kind", vllm.KINDS)
async def test_the_recorded_replies_are_read_as_the_hf_models(tmp_path, monkeypatch, kind):
    recorded = json.loads(vllm.RECORDING.read_text())[kind]
    checks = {f"http://recorded{path}": text for _, path, _, _, text in recorded if path in CHECKS}
    exchanges = [exchange for exchange in recorded if exchange[1] not in CHECKS]

    async def replay(self, method, url, body=None):
        if url in checks:
            return HttpResponse(200, checks[url].encode())
        *asked, status, text = exchanges.pop(0)
        assert vllm.question(method, url, body, tmp_path) == asked, "the client has changed: record anew"
        return HttpResponse(status, text.encode())

    monkeypatch.setattr(HttpClient, "request", replay)
    models = vllm.versions(tmp_path, kind)
    prompt = vllm.REQUEST.prompt_ids
    replies = await vllm.converse(ExternalEngine("http://recorded"), tmp_path, kind)
    for version, (model, completion) in enumerate(zip(models, replies.completions, strict=True)):
        expected = tiny.hf_logprobs(model, prompt + completion.token_ids, vllm.REQUEST.temperature)[-4:]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
        assert (completion.versions, completion.finish_reason) == ([version], "length")
    assert (replies.stopped.token_ids, replies.stopped.finish_reason) == (completion.token_ids[:2], "stop")
    scorer = tiny.hf_model(tmp_path / "base") if kind == "lora" else models[-1]
    assert replies.scores == pytest.approx(tiny.hf_logprobs(scorer, prompt[:5]).tolist(), abs=1e-3)
    assert replies.tokens.token_ids == tiny.tokenizer().encode("the user<|end|>")
    assert replies.server_info.is_vllm
    assert replies.load == Load(0, 0)
    assert not exchanges


async def test_a_vllm_that_reports_raw_probabilities_is_refused(tmp_path, monkeypatch):
    recorded = {
        path: text for _, path, _, _, text in json.loads(vllm.RECORDING.read_text())["full"] if path != "/weight_info"
    }
    answers = [
        text for *_, text in json.loads(vllm.RECORDING.read_text())["full"] if '"finish_reason":"length"' in text
    ]
    recorded |= {"/weight_info": '{"weight_version": "0"}', "/inference/v1/generate": answers[1]}

    async def replay(self, method, url, body=None):
        return HttpResponse(200, recorded[url.removeprefix("http://recorded")].encode())

    monkeypatch.setattr(HttpClient, "request", replay)
    vllm.versions(tmp_path, "full")
    with pytest.raises(ramet.RunError, match="--logprobs-mode processed_logprobs"):
        await vllm.converse(ExternalEngine("http://recorded"), tmp_path, "full")


@needs_vllm
@pytest.mark.slow
def test_vllm_follows_the_trainers_adapter(tmp_path):
    more = {"deployment": {"num_infer_devices": 1}, "inference": vllm.inference(), "max_steps": 6}
    config = rl_config(tiny.save(tmp_path / "model", **vllm.SIZES), tmp_path, **more)
    config["trainer"]["model"] = {"lora": {"rank": 4}}
    done = steps(ramet.run("rl", config))
    assert len(done) == 6
    assert max(line["mismatch_kl/mean"] for line in done) < 1e-7


@needs_vllm
@pytest.mark.slow
def test_the_quickstart_learns_against_vllm(tmp_path):
    overlay = {"deployment": {"num_infer_devices": 1}, "inference": vllm.inference(), "output_dir": str(tmp_path)}
    (tmp_path / "vllm.json").write_text(json.dumps(overlay))
    command = [sys.executable, "-m", "ramet", "rl", "@", QUICKSTART, "@", tmp_path / "vllm.json", "--run.name", "run"]
    subprocess.run(command, check=True)
    key = "eval/exact-match/reward"
    before, *_, after = [line[key] for line in lines(tmp_path / "run", "metrics") if key in line]
    assert before < 0.05
    assert after >= 0.95
    assert max(line["mismatch_kl/mean"] for line in steps(tmp_path / "run") if "mismatch_kl/mean" in line) < 1e-7
