"""Slurm job scripts, and real jobs on two nodes. The real jobs are slow, and need root, Slurm, munge and iproute2."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

import ramet
from ramet.config.loader import load_dict
from ramet.config.schemas import RLConfig
from ramet.recipes.launch import launch
from tests.runs import lines, rl_config, source, status, steps
from tests.servers import until

AWKWARD = """it's "a" $(touch planted) `b`; #c %j"""
GATED_ENVIRONMENT = Path(__file__).with_name("gated_environment.py")


def dry_run(capsys, config):
    """Return the job script that a dry run prints."""
    launch("rl", load_dict(RLConfig, config), resume=False, clean=False, dry_run=True)
    return capsys.readouterr().out.partition("would be:\n\n")[2]


def test_the_script_asks_for_what_the_plan_needs(model_folder, tmp_path, capsys):
    deployment = {"num_train_devices": 2, "num_infer_devices": 3}
    slurm = {"time": "1:00:00", "options": {"exclusive": False, "cpus_per_task": 16}}
    script = dry_run(capsys, rl_config(model_folder, tmp_path, deployment=deployment, slurm=slurm))
    wanted = 'nodes="1"', 'gpus-per-node="5"', 'time="1:00:00"', 'cpus-per-task="16"', "requeue"
    assert all(f"#SBATCH --{option}\n" in script for option in wanted) and "exclusive" not in script
    assert not (tmp_path / "run").exists()


def test_the_shell_takes_an_awkward_path_as_it_is(model_folder, tmp_path, capsys):
    script = dry_run(capsys, rl_config(model_folder, tmp_path / AWKWARD, slurm={}))
    printed = subprocess.check_output(
        ["bash", "-c", script.replace("\nexec ", "\nprintf '%s\\n' ")], cwd=tmp_path, text=True
    )
    assert printed.splitlines()[1:] == ["-m", "ramet", "rl", "@", f"{tmp_path / AWKWARD}/run/config.json", "--resume"]
    assert not (tmp_path / "planted").exists()


@pytest.mark.parametrize("slurm", [{"partition": "a\nrm x"}, {"options": {"a b": 1}}, {"options": {"qos": "a\nrm x"}}])
def test_a_value_cannot_add_a_line_to_the_script(model_folder, tmp_path, slurm):
    with pytest.raises(ramet.UserError, match="slurm"):
        load_dict(RLConfig, rl_config(model_folder, tmp_path, slurm=slurm))


def test_a_job_that_is_refused_leaves_no_run(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ramet.UserError, match="needs sbatch"):
        ramet.run("rl", rl_config(model_folder, tmp_path, slurm={}))
    assert not (tmp_path / "run").exists()


def test_a_mistake_that_only_the_job_finds_is_left_in_the_run(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("RAMET_IN_SLURM_JOB", "1")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(ramet.UserError, match="seq_len"):
        ramet.run("rl", rl_config(model_folder, tmp_path, [source("long_prompt")], slurm={}), resume=True)
    run = json.loads((tmp_path / "run/run.json").read_text())
    assert (run["status"], run["slurm_job"]) == ("failed", "7") and "seq_len" in run["error"]


@pytest.fixture(scope="module")
def on_cluster():
    """Start a cluster of two nodes, and return a function that runs a command in its network namespace."""
    if os.geteuid() or not shutil.which("slurmctld"):
        pytest.skip("needs root and Slurm")
    namespaces = "unshare", "--net", "--pid", "--kill-child", "--mount-proc"
    with tempfile.TemporaryDirectory() as folder:
        command = [*namespaces, "bash", Path(__file__).with_name("slurm_cluster.sh"), folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as cluster:

            def on_cluster(*command):
                inside = ["nsenter", f"--target={cluster.pid}", "--net", *map(str, command)]
                environment = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf"}
                return subprocess.run(
                    inside, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
                )

            try:
                assert cluster.stdout.readline() == "ready\n"
                yield on_cluster
            finally:
                cluster.kill()


def submit(on_cluster, command, config, tmp_path):
    config["deployment"]["gpus_per_node"] = 0
    config["slurm"] = {"job_name": AWKWARD + "\\", "pre_run_command": "export GLOO_SOCKET_IFNAME=lo"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    arguments = sys.executable, "-m", "ramet", command, "@", tmp_path / "config.json"
    output = on_cluster(*arguments).stdout
    assert "Submitted Slurm job" in output, output
    assert "has not ended" in on_cluster(*arguments, "--clean").stdout
    assert on_cluster("squeue", "--noheader", "--format=%j %D").stdout == f"{AWKWARD}\\ 2\n"
    return Path(config["output_dir"], "run")


def wait_for_the_end(on_cluster, run):
    until(lambda: not on_cluster("squeue", "--noheader").stdout, seconds=600)
    assert status(run) == "done", (run / "logs/slurm.log").read_text()


@pytest.mark.slow
def test_sft_on_two_nodes_equals_sft_on_one_device(on_cluster, model_folder, tmp_path):
    config = {
        "output_dir": str(tmp_path / AWKWARD),
        "run": {"name": "run"},
        "model": {"name": str(model_folder)},
        "optim": {"lr": 1e-3},
        "data": {"type": "fake", "size": 16, "batch_size": 4, "seq_len": 40},
    }
    run = submit(on_cluster, "sft", config | {"deployment": {"num_train_nodes": 2}}, tmp_path)
    wait_for_the_end(on_cluster, run)
    alone = ramet.run("sft", config | {"run": {"name": "alone"}})
    for key in ("loss/mean", "optim/grad_norm"):
        assert [line[key] for line in steps(run)] == pytest.approx([line[key] for line in steps(alone)], rel=1e-5)
    assert (run / "logs/attempt-1.torchrun-1.log").exists() and (run / "logs/slurm.log").exists()


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["filesystem", "collective"])
def test_rl_with_its_engine_on_another_node_survives_a_requeue(on_cluster, model_folder, tmp_path, transport):
    more = {"deployment": {"num_infer_nodes": 1}, "weight_broadcast": {"type": transport}, "max_steps": 20}
    gate = tmp_path / "gate"
    # A step takes two tasks, so the run cannot get past step 6 before it has been requeued.
    env = {"id": f"{GATED_ENVIRONMENT}:gated", "args": {"gate": str(gate), "first_gated_task": 12}, "workers": 1}
    config = rl_config(model_folder, tmp_path, [{"name": "gated", "env": env}], **more)
    run = submit(on_cluster, "rl", config, tmp_path)
    until(lambda: (run / "metrics.jsonl").exists() and len(steps(run)) >= 3, seconds=600)
    job = json.loads((run / "run.json").read_text())["slurm_job"]
    assert on_cluster("scontrol", "requeue", job).returncode == 0
    until(lambda: on_cluster("squeue", "--noheader", "--format=%T").stdout == "PENDING\n")
    gate.touch()
    on_cluster("scontrol", "update", f"job={job}", "starttime=now")
    wait_for_the_end(on_cluster, run)
    assert "Resuming after step" in (run / "logs/attempt-2.launcher.log").read_text()
    assert "http://127.0.0.2:" in (run / "logs/attempt-2.engine-0.log").read_text()
    assert [line["step"] for line in steps(run)] == list(range(1, 21))
    assert max(line["mismatch_kl/mean"] for line in steps(run)) < 1e-9
    assert Counter((e["task_id"], e["outcome"]) for e in lines(run, "episodes")) == {(n, "ok"): 4 for n in range(40)}
