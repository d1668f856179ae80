"""A `Session` on two ranks, and with an engine in a process of its own. A launch is slow, so each test checks much."""

import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import torch

import ramet
from tests import tiny
from tests.runtime.reference import (
    KEEPS_GRADIENT,
    assert_same_gradient,
    assert_sampled_from,
    coupled_loss,
    gradient_of,
    preference_batch,
    selected_logprobs,
    session_config,
    weighted_loss,
)


def test_two_ranks_and_an_engine_do_what_one_device_does(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    children_before = set(psutil.Process().children())
    batch = preference_batch()
    options = {"optim": KEEPS_GRADIENT, "micro_batch_tokens": 20}
    deployment = {"num_train_devices": 2, "num_infer_devices": 1}
    with ramet.Session(session_config(model_folder, trainer=options, deployment=deployment)) as session:
        session.save(tmp_path / "start")

        reference = tiny.hf_model(model_folder)
        expected = selected_logprobs(reference, batch)
        assert torch.allclose(torch.cat(session.forward(batch)), torch.cat(expected), atol=1e-5)
        coupled_loss(expected).backward()
        session.forward_backward(batch, loss=coupled_loss)
        assert_same_gradient(gradient_of(session, tmp_path / "save"), reference)

        reference.zero_grad()
        weighted_loss(reference, batch).backward()
        for part in (batch[:1], [], batch[1:]):  # The first call leaves one rank with nothing to do.
            session.forward_backward(part)
        assert_same_gradient(gradient_of(session, tmp_path / "save"), reference)

        for number in range(2):  # The first update is sent when a request comes, and the second at once.
            session.forward_backward(batch)
            session.optim_step(1e-2)
            session.export(tmp_path / f"model-{number}")
            assert_sampled_from(session, tiny.hf_model(tmp_path / f"model-{number}"))

        [[reply]] = session.sample([[5, 6]], max_tokens=3, top_k=4)
        with pytest.raises(ramet.UserError, match="return_sampling_masks"):
            reply.as_example()
        with pytest.raises(ramet.UserError, match="not a checkpoint"):
            session.load(tmp_path / "model-0")

        session.forward_backward(batch)
        session.load(tmp_path / "start")
        assert session.optim_step(1.0)["optim/grad_norm"] == 0
        assert_sampled_from(session, reference)

    assert set(psutil.Process().children()) <= children_before
    assert not list(Path(tmp_path).glob("ramet-session-*"))


LEAVES_ITS_SESSION_OPEN = """
import sys, psutil, ramet
config = {"model": {"name": sys.argv[1]}, "seq_len": 96, "deployment": {"num_infer_devices": 1}}
session = ramet.Session(config, work_dir=sys.argv[2])
try:
    ramet.Session(config, work_dir=sys.argv[2])
except ramet.UserError as error:
    print(error)
session.sample([[5]], max_tokens=2)
print(*(child.pid for child in psutil.Process().children(recursive=True)))
"""


@pytest.mark.slow
def test_a_session_keeps_its_work_dir_to_itself_and_is_closed_at_exit(model_folder, tmp_path):
    command = [sys.executable, "-c", LEAVES_ITS_SESSION_OPEN, model_folder, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    refusal, children = result.stdout.splitlines()
    assert "work_dir of its own" in refusal
    assert not any(psutil.pid_exists(int(child)) for child in children.split())
    assert not (tmp_path / "weights").exists()


@pytest.mark.slow
@pytest.mark.ci
def test_ranks_without_an_engine_train_and_refuse_to_sample(model_folder, tmp_path):
    options = {"model": {"lora": {"rank": 4}}}
    with ramet.Session(session_config(model_folder, trainer=options, deployment={"num_train_devices": 2})) as session:
        with pytest.raises(ramet.UserError, match="num_infer_devices"):
            session.sample([[5]])
        session.forward_backward(preference_batch())
        session.optim_step(1e-2)
        session.save(tmp_path / "save")
        expected = torch.cat(session.forward(preference_batch()))
    with ramet.Session(session_config(model_folder, trainer=options)) as session:
        session.load(tmp_path / "save")
        assert torch.allclose(torch.cat(session.forward(preference_batch())), expected, atol=1e-5)
