"""An export has its source model's own files, with what training changed patched in wherever a reader looks."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import ramet
from ramet.chat.config import RendererConfig
from ramet.cli import export as command
from ramet.model.hf import export
from ramet.runtime.tokenizer import load_renderer
from ramet.train.trainer import ForestTrainer
from tests import tiny
from tests.model.hf.source_models import edit_json, published, read_json
from tests.model.lora.adapter_helpers import adapted, assert_same_logits, for_training, save_peft

TOKENIZER_FILES = {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"}
TOKENIZER_FILES |= {"tokenizer.model", "vocab.json", "merges.txt"}
FORMAT_1 = Path(__file__).parents[2] / "fixtures/format-1"
OTHER_TEMPLATE = tiny.TEMPLATE.replace("\n", ": ")


@pytest.fixture
def origin(tmp_path):
    return published(tmp_path / "origin")


def exported(origin, **renderer):
    """Export the model with an adapter under these `renderer` settings, and return the folder."""
    built = load_renderer(str(origin), origin, RendererConfig(**renderer), 64)
    folder = origin.with_name("export")
    export.export(adapted(origin), built.tokenizer, origin, folder, stop_ids=built.stop_ids)
    return folder


def write(file, text):
    file.parent.mkdir(exist_ok=True)
    file.write_text(text)
    return str(file)


def assert_same_files(folder, origin, names):
    assert {name: (folder / name).read_bytes() for name in names} == {
        name: (origin / name).read_bytes() for name in names
    }


def test_what_training_did_not_change_is_kept_as_it_is_spelled(origin):
    folder = exported(origin)
    assert_same_files(folder, origin, TOKENIZER_FILES | {"generation_config.json"})
    assert_same_files(folder / "adapter", origin, TOKENIZER_FILES | {"generation_config.json"})
    assert read_json(folder / "config.json") == read_json(origin / "config.json") | {"torch_dtype": "float32"}
    assert not (folder / "adapter/config.json").exists()


def test_what_belongs_to_the_sources_weights_and_code_stays_behind(origin):
    code = {"AutoTokenizer": ["custom.Tokenizer", None]}
    edit_json(origin / "tokenizer_config.json", auto_map=code)
    edit_json(origin / "config.json", auto_map={"AutoModel": "custom.Model"}, quantization_config=None)
    for name in ("model.safetensors.index.json", "pytorch_model.bin", "custom.py", "README.md", "training_args.bin"):
        write(origin / name, "stale")
    folder = exported(origin)
    expected = TOKENIZER_FILES | {"config.json", "generation_config.json", "model.safetensors", "adapter"}
    assert {file.name for file in folder.iterdir()} == expected
    keys = read_json(folder / "config.json").keys() | read_json(folder / "tokenizer_config.json").keys()
    assert not keys & {"auto_map", "quantization_config"}


def test_a_new_template_leaves_no_copy_of_the_old(origin, tmp_path):
    write(origin / "chat_template.jinja", tiny.TEMPLATE)
    write(origin / "additional_chat_templates/tool_use.jinja", tiny.TEMPLATE)
    write(origin / "chat_template.json", json.dumps({"chat_template": tiny.TEMPLATE}))
    model = exported(origin, chat_template=write(tmp_path / "new.jinja", OTHER_TEMPLATE))
    for folder in (model, model / "adapter"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == OTHER_TEMPLATE
        for name in ("tokenizer_config.json", "chat_template.json"):
            assert read_json(folder / name)["chat_template"] == OTHER_TEMPLATE


@pytest.mark.parametrize("arguments", [{}, {"mood": "calm"}])
def test_named_templates_are_kept_with_the_arguments_of_training(origin, arguments):
    named = {"default": "{{ mood }}" + tiny.TEMPLATE, "tool_use": "{{ mood }}" + OTHER_TEMPLATE}
    edit_json(origin / "tokenizer_config.json", chat_template=[{"name": n, "template": t} for n, t in named.items()])
    folder = exported(origin, args=arguments)
    before = AutoTokenizer.from_pretrained(origin)
    after = AutoTokenizer.from_pretrained(folder)
    listed = read_json(folder / "tokenizer_config.json")["chat_template"]
    assert {entry["name"]: entry["template"] for entry in listed} == after.chat_template
    for name in named:
        options = {"conversation": [{"role": "user", "content": "hi"}], "chat_template": name, "tokenize": False}
        assert after.apply_chat_template(**options) == before.apply_chat_template(**options, **arguments)


def test_a_new_eos_is_named_wherever_readers_look(origin):
    folder = exported(origin, eos_token="user", tool_parser="hermes")
    token_id = tiny.VOCABULARY - 1
    settings = read_json(folder / "tokenizer_config.json")
    assert settings["eos_token"] == read_json(folder / "special_tokens_map.json")["eos_token"] == "user"
    assert settings["added_tokens_decoder"][str(token_id)]["content"] == "user" and settings["tool_parser"] == "hermes"
    assert {"id": token_id, "special": True}.items() <= read_json(folder / "tokenizer.json")["added_tokens"][-1].items()
    assert read_json(folder / "config.json")["eos_token_id"] == token_id
    assert read_json(folder / "generation_config.json")["eos_token_id"] == [tiny.END, token_id]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert (tokenizer.eos_token_id, len(tokenizer)) == (token_id, tiny.VOCABULARY)


def test_the_end_of_turn_of_a_new_template_becomes_the_eos(origin, tmp_path):
    template = tiny.TEMPLATE.replace("<|start|>", "").replace("<|end|>", "<|start|>")
    folder = exported(origin, chat_template=write(tmp_path / "new.jinja", template))
    assert AutoTokenizer.from_pretrained(folder).eos_token == "<|start|>"
    assert read_json(folder / "config.json")["eos_token_id"] == 0
    for each in (folder, folder / "adapter"):
        assert read_json(each / "generation_config.json")["eos_token_id"] == [tiny.END, 0]


def test_a_run_and_its_checkpoint_export_the_same_files_after_the_source_is_gone(origin, tmp_path, monkeypatch):
    kept = shutil.copytree(origin, tmp_path / "kept")
    step = ForestTrainer.optim_step
    monkeypatch.setattr(ForestTrainer, "optim_step", lambda *arguments: (shutil.rmtree(origin), step(*arguments))[1])
    config = {
        "output_dir": str(tmp_path),
        "max_steps": 1,
        "ckpt": {"interval": 1},
        "model": {"name": str(origin)},
        "renderer": {"chat_template": write(tmp_path / "new.jinja", "{{ mood }}" + tiny.TEMPLATE), "mood": "calm"},
        "data": {"name": write(tmp_path / "rows.jsonl", '{"prompt": "a", "completion": "b"}\n'), "batch_size": 1},
    }
    run = ramet.run("sft", config)
    command.main([str(run), str(tmp_path / "export")])
    assert_same_files(tmp_path / "export", run / "model", [file.name for file in (run / "model").iterdir()])
    assert_same_files(tmp_path / "export", kept, ["tokenizer.model"])
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False).startswith("calm")


def test_an_adapter_with_more_tokens_gets_its_bases_files_with_those_added(origin, tmp_path):
    adapter = tmp_path / "adapter"
    tokenizer = AutoTokenizer.from_pretrained(origin)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    trained = save_peft(origin, adapter, vocabulary=len(tokenizer), modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained(adapter)
    folder = tmp_path / "export"
    export.export(for_training(adapter), tokenizer, adapter, folder)
    assert_same_logits(tiny.hf_model(folder), trained)
    assert_same_files(folder, origin, ["tokenizer.model"])
    assert "extra_special_tokens" not in read_json(folder / "tokenizer_config.json")
    for each in (folder, folder / "adapter"):
        loaded = AutoTokenizer.from_pretrained(each)
        assert loaded.get_vocab() == tokenizer.get_vocab() and loaded.pad_token_id == tiny.VOCABULARY


def test_an_adapter_with_another_tokenizer_keeps_it(origin, tmp_path):
    adapter = tmp_path / "adapter"
    save_peft(origin, adapter)
    tokenizer = AutoTokenizer.from_pretrained(origin, bos_token="<|start|>", add_bos_token=True)
    tokenizer.save_pretrained(adapter)
    export.export(for_training(adapter), tokenizer, adapter, tmp_path / "export")
    assert AutoTokenizer.from_pretrained(tmp_path / "export").encode("a")[0] == 0


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """Return a stored checkpoint of format 1, in a working directory from which its run finds its source model."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    return Path("runs/sft/checkpoints/step_2")


def test_a_format_1_checkpoint_takes_the_files_of_its_source(format_1):
    write(Path("tiny/tokenizer.model"), "pieces")
    command.main([str(format_1), "export"])
    assert_same_files(Path("export"), Path("tiny"), ["tokenizer.model", "tokenizer_config.json"])


def test_a_format_1_checkpoint_whose_source_has_changed_is_respelled_and_gains_its_arguments(format_1):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    edit_json(format_1 / "base/config.json", rope_parameters=rope)
    edit_json(format_1 / "base/tokenizer_config.json", extra_special_tokens=["<|start|>"])
    write(format_1 / "base/chat_template.jinja", "{{ mood }}")
    config = {"model": {"name": "tiny"}, "renderer": {"args": {"mood": "calm"}}}
    folder = Path("export")
    export.export_checkpoint(format_1, folder, "float32", config)
    assert {"rope_theta": 500.0, "rope_scaling": rope}.items() <= read_json(folder / "config.json").items()
    assert read_json(folder / "tokenizer_config.json")["additional_special_tokens"] == ["<|start|>"]
    assert AutoTokenizer.from_pretrained(folder).apply_chat_template([{"role": "user"}], tokenize=False) == "calm"
    assert_same_logits(tiny.hf_model(folder), tiny.ramet_model(format_1))
