"""No secret is stored or shown, and a run that has one still resumes. Every key here is made up."""

import json
import shutil
import subprocess
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import ramet
from ramet import redaction
from ramet.checkpoint.folder import read_state, write_state
from ramet.cli import main
from ramet.cluster import slurm
from ramet.config.loader import load_arguments
from ramet.config.schemas import RLConfig
from ramet.dashboard.app import dashboard_app
from ramet.monitor import sinks
from ramet.recipes import launch
from ramet.redaction import PLACEHOLDER, LogScrubber, without_secrets
from tests.orchestrate.mock_endpoint import completion, mock_endpoint
from tests.runs import lines, rl_config, source, steps

KEY = "Zq7SEKRET81x"
CARELESS = """
import subprocess
import ramet

def make(api_key, service):
    print("connecting with", api_key, service)
    subprocess.run(["echo", api_key])

    async def rollout(task, policy):
        await policy.chat([{"role": "user", "content": "hello"}])
        if task["n"] == 0:
            raise ConnectionError(f"{service['url']} refused {api_key!r}")
        return ramet.Result(float(api_key.startswith("Zq7")), info={"used": api_key})

    return ramet.Environment([{"n": n} for n in range(3)], rollout)
"""


@pytest.fixture(autouse=True)
def forget_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_known", [])


def files_with_a_secret(folder):
    """List the files that hold any of this module's secrets, all of which contain "SEKRET"."""
    return [file for file in folder.rglob("*") if file.is_file() and b"SEKRET" in file.read_bytes()]


@pytest.mark.parametrize(
    "template",
    [
        {"api_key": "#"},
        {"judge": {"clientSecret": "#", "model": "big"}},
        {"tools": [{"env": {"GITHUB_TOKEN": "#"}}]},
        {"headers": {"Authorization": "#", "Accept": "text/plain"}},
        {"api_keys": ["#", "#"]},
        {"credentials": {"user": "me", "value": "#"}},
        {"key": "#"},
        {"token": "#"},
        {"judge_key": "#"},
        {"url": "http://127.0.0.1:1/v1?api-version=2024-02-01&key=#"},
        {"database": "postgres://me:#@127.0.0.1:5432/db"},
        {"repository": "clone https://#@127.0.0.1/x.git first"},
        {"command": ["tool", "--api-key", "#", "--verbose", "HF_TOKEN=#"]},
        {"script": "export WANDB_API_KEY='#'; tool --password # -H 'Authorization: Bearer #'"},
        {"settings": '{"api_key": "#", "depth": 2}'},
        {"password": "#", "note": "log in with #"},
    ],
    ids=str,
)
def test_exactly_the_secret_is_taken_out(template):
    def filled(value):
        return {"args": json.loads(json.dumps(template).replace("#", value))}

    assert without_secrets(filled(KEY)) == filled(PLACEHOLDER) == without_secrets(filled(PLACEHOLDER))


def test_ordinary_values_stay():
    args = {
        "max_tokens": 1000000,
        "budget_tokens": "2000000",
        "banned_tokens": ["Therefore", "FINAL_ANSWER"],
        "max_secret": 1000000,
        "eos_token": "<|im_end|>",
        "stop_token": "END_OF_TURN",
        "token": "the",
        "tokenizer": "org/model-7b",
        "answer_key": "gold_answer_v2",
        "api_key_var": "OPENAI_API_KEY",
        "api_key": "EMPTY",
        "key": "question",
        "keys": ["sentence1", "gpt4_answer", "meta.groundTruth"],
        "secret": "banana",
        "author": "someone",
        "headers_from_env": {"X-Api-Key": "MY_KEY_2"},
        "url": "https://127.0.0.1/a@b/data?page=2&sort_key=name",
        "remote": "ssh://git@127.0.0.1/x.git",
        "prompt": "Guess the password: it is short. Put it in <secret> tags, as key=value.",
    }
    assert without_secrets({"args": args}) == {"args": args}


def test_an_eval_stores_and_prints_no_secret_and_still_resumes(tmp_path, monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["ramet", "eval", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main.main()
        return ending.value.code, "".join(capsys.readouterr())

    sent_to_wandb = []
    monkeypatch.setattr(launch, "check_installed", lambda config: None)
    monkeypatch.setattr(sinks, "weights_and_biases", lambda *given: sent_to_wandb.append(given[-1]) or nullcontext(id))
    (tmp_path / "careless.py").write_text(CARELESS)
    env = {"id": "careless.py:make", "args": {"service": {"url": "db://me:pSEKRET2@127.0.0.1/x"}}}
    config = {"model": {"name": "m"}, "source": [{"name": "s", "env": env}], "monitors": {"wandb": {"offline": True}}}
    (tmp_path / "eval.json").write_text(json.dumps(config | {"output_dir": str(tmp_path), "run": {"name": "run"}}))
    run = tmp_path / "run"
    with mock_endpoint(lambda body: completion("hi")) as server:
        start = ["@", tmp_path / "eval.json", "--client.base_url", f"{server.url}?key=uSEKRET3"]
        code, shown = command(*start, "--source.s.env.args.api_key", KEY)
        assert code == 0 and "SEKRET" not in shown + str(sent_to_wandb) and not files_with_a_secret(run)
        assert len(sent_to_wandb) == 1 and f"refused '{PLACEHOLDER}'" in lines(run, "episodes", task_id=0)[0]["error"]

        code, shown = command("@", run / "config.json", "--resume")
        assert code == 2 and "--source.s.env.args.api_key" in shown and "RAMET_SECRET_CLIENT_BASE_URL" in shown

        monkeypatch.setenv("RAMET_SECRET_CLIENT_BASE_URL", "rotatedSEKRET4")
        monkeypatch.setenv("RAMET_SECRET_SOURCE_S_ENV_ARGS_SERVICE_URL", "db://me:newSEKRET5@127.0.0.1/x")
        again = ["@", run / "config.json", "--resume", "--group_size", 2, f"--source.s.env.args.api_key={KEY}b"]
        assert command(*again)[0] == 0 and not files_with_a_secret(run)
        assert [episode["reward"] for episode in lines(run, "episodes", outcome="ok")] == [1.0] * 4
        assert {request["path"].partition("?")[2] for request in server.requests} == {
            "key=uSEKRET3",
            "key=rotatedSEKRET4",
        }

        code, shown = command(*again, "--source.s.env.args.service.url", "db://me:newSEKRET5@127.0.0.1/other")
        assert code == 2 and "/other" in shown and "SEKRET" not in shown


def test_an_error_that_repeats_a_secret_is_raised_without_it(model_folder, tmp_path):
    (tmp_path / "mine.py").write_text("def make(password):\n    raise ValueError(f'{password} is wrong')")
    leaky = {"name": "s", "env": {"id": f"{tmp_path}/mine.py:make", "args": {"password": KEY}, "workers": 0}}
    with pytest.raises(ramet.UserError, match=f"{PLACEHOLDER} is wrong") as raised:
        ramet.run("rl", rl_config(model_folder, tmp_path, [leaky]))
    assert KEY not in "".join(traceback.format_exception(raised.value))


def test_a_format_1_run_that_stored_a_secret_resumes_and_writes_it_no_more(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "fixtures/format-1", tmp_path / "project"))
    run = Path("runs/sft").absolute()
    config = json.loads((run / "config.json").read_text())
    config["models"] = {"judge": {"name": "judge", "base_url": f"http://127.0.0.1:1/v1?key={KEY}"}}
    write_state(run / "checkpoints/step_4", read_state(run / "checkpoints/step_4") | {"config": config, "kind": "sft"})
    (run / "config.json").write_text(json.dumps(config))
    shown = TestClient(dashboard_app(run.parent, hosts=None)).get("/api/run?run=sft").text
    assert "127.0.0.1:1" in shown and KEY not in shown

    config |= {"output_dir": "runs", "max_steps": 5}
    fork = ramet.run("sft", config | {"run": {"name": "fork"}}, resume=run)
    assert steps(fork)[:4] == steps(run) and not files_with_a_secret(fork)
    ramet.run("sft", config, resume=True)
    assert len(steps(run)) == 5 and files_with_a_secret(run) == [run / "checkpoints/step_4/state.json"]


def test_a_slurm_job_gets_its_secrets_through_the_environment(model_folder, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(
        slurm, "run_slurm_command", lambda *command, variables=None: calls.append((command, variables)) or "7"
    )
    job = {"pre_run_command": f"export HF_TOKEN={KEY}", "options": {"export": f"ALL,DB_PASSWORD={KEY}"}}
    config = rl_config(model_folder, tmp_path, [source("letters", workers=0)], slurm=job)
    config["models"] = {"judge": {"name": "judge", "base_url": f"http://127.0.0.1:1/v1?key={KEY}"}}
    run = ramet.run("rl", config)
    sbatch, variables = calls[0]
    assert not files_with_a_secret(run) and f"--export=ALL,DB_PASSWORD={KEY}" in sbatch

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert load_arguments(RLConfig, ["@", str(run / "config.json")]).models["judge"].base_url.endswith(KEY)
    before_ramet = (run / "job.sh").read_text().partition("\nexec ")[0]
    assert subprocess.check_output(["bash", "-c", f"{before_ramet}\necho $HF_TOKEN"], text=True) == f"{KEY}\n"


def test_a_log_is_scrubbed_under_its_writer_even_if_a_secret_comes_in_pieces(tmp_path):
    redaction.remember_secret_values(KEY)
    scrubber = LogScrubber(tmp_path)
    with (tmp_path / "attempt-1.engine-0.log").open("a", buffering=1) as log:
        for piece in (f"key {KEY[:5]}", f"{KEY[5:]} taken", "\n"):
            print(piece, end="", file=log, flush=True)
            scrubber.scrub()
    assert Path(log.name).read_text() == "key ************ taken\n"
