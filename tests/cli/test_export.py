"""`ramet export`: which checkpoint it takes, what it writes, and which mistakes it refuses."""

import shutil
import subprocess
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from ramet.checkpoint.folder import manifest, write_state
from ramet.cli.export import main
from ramet.errors import UserError
from tests import tiny
from tests.model.lora.adapter_helpers import LORA, adapted, assert_same_logits, for_training, perturb, write_checkpoint


def save_step(run, step, model, origin):
    """Save the model as a checkpoint in the run directory, and return its folder."""
    folder = write_checkpoint(model, origin, run / "checkpoints" / f"step_{step}", frozenset({7}))
    write_state(folder, {"step": step} | manifest(folder, {}))
    return folder


def export(*arguments):
    """Run `ramet export` with these arguments."""
    main([str(argument) for argument in arguments])


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_a_run_exports_its_latest_checkpoint(model_folder, tmp_path, capsys, lora):
    model = for_training(model_folder, lora=lora)
    for step in (9, 10):
        save_step(tmp_path, step, perturb(model), model_folder)
    export(tmp_path)
    output = tmp_path / "exports/step_10"
    assert str(output) in capsys.readouterr().out
    assert_same_logits(tiny.hf_model(output), model)
    assert tiny.hf_model(output).generation_config.eos_token_id == [tiny.END, 7]
    assert AutoTokenizer.from_pretrained(output).chat_template == tiny.TEMPLATE
    assert (output / "adapter").exists() == bool(lora)


def test_an_adapter_is_exported_without_reading_its_base(tmp_path):
    origin = tiny.save(tmp_path / "origin")
    model = adapted(origin)
    checkpoint = save_step(tmp_path, 1, model, origin)
    away = origin.rename(tmp_path / "away")
    export(checkpoint, "--adapter", tmp_path / "adapter")
    away.rename(origin)
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), model)


@pytest.mark.parametrize(("flags", "file"), [([], "model"), (["--adapter"], "adapter_model")])
def test_an_export_fills_an_empty_folder_in_the_chosen_dtype(model_folder, tmp_path, flags, file):
    checkpoint = save_step(tmp_path, 1, adapted(model_folder), model_folder)
    output = tmp_path / "out"
    output.mkdir()
    export(checkpoint, output, "--dtype", "bfloat16", *flags)
    assert {tensor.dtype for tensor in load_file(output / f"{file}.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: SOURCE"),
        ("nowhere", "nowhere does not exist"),
        ("model", "model folder already"),
        ("young", "has no checkpoint"),
        ("damaged", "step_1 is damaged"),
        ("run --dtype int8", "invalid choice: 'int8'"),
        ("run --adapter", "trained without LoRA"),
        ("run model", "not an empty folder"),
        ("run young/run.json", "not an empty folder"),
        ("run young/run.json/out", "run.json is a file"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(model_folder, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_folder, "model")
    save_step(tmp_path / "run", 1, tiny.ramet_model(model_folder), model_folder)
    shutil.copytree("run", "damaged")
    next(tmp_path.glob("damaged/**/*.distcp")).write_bytes(b"cut")
    (tmp_path / "young").mkdir()
    (tmp_path / "young/run.json").write_text("{}")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=message):
        export(*arguments.split())
    assert sorted(tmp_path.rglob("*")) == before


def test_help_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from ramet.cli.export import main; main(['--help'])"
    assert "--adapter" in subprocess.check_output([sys.executable, "-c", code], text=True)
