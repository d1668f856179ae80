"""`ramet sft` on a tiny model: it computes what `transformers` does, it resumes, and it reports what it left out."""

import json

import pytest
import torch
from transformers import AutoTokenizer

import ramet
from tests import tiny
from tests.runs import lines, losses, metric_history, same_weights, source, steps

SYSTEM = {"role": "system", "content": "A system prompt that every row shares."}


def conversation(number):
    answer = {"role": "assistant", "content": "ab" * (1 + number % 4)}
    return [SYSTEM, {"role": "user", "content": f"task {number}"}, answer]


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


@pytest.fixture
def config(model_folder, tmp_path):
    name = write_rows(tmp_path / "train.jsonl", [{"messages": conversation(number)} for number in range(10)])
    return {
        "output_dir": str(tmp_path),
        "run": {"name": "run"},
        "model": {"name": str(model_folder)},
        "optim": {"lr": 1e-2},
        "data": {"name": name, "batch_size": 4, "seq_len": 96, "shuffle": False},
    }


def hf_loss(model, numbers):
    """Return the loss that `transformers` gives a padded batch, whose labels are each reply and its end token."""
    tokenizer = tiny.tokenizer()
    rows = []
    labels = []
    for messages in map(conversation, numbers):
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
        reply = [*tokenizer.encode(messages[-1]["content"]), tiny.END]
        padding = 96 - len(prompt) - len(reply)
        rows.append(prompt + reply + [0] * padding)
        labels.append([-100] * len(prompt) + reply + [-100] * padding)
    return model(torch.tensor(rows), labels=torch.tensor(labels)).loss


def test_the_first_loss_and_norm_are_those_of_the_hf_model(config, model_folder, capsys):
    run = ramet.run("sft", config)
    reference = tiny.hf_model(model_folder)
    loss = hf_loss(reference, range(4))
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in reference.parameters()])
    first = steps(run)[0]
    assert (first["loss/mean"], first["optim/grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert first["tokens/computed"] < 0.6 * first["tokens/flat"], "the system prompt is computed once"
    assert [metrics["data/read"] for metrics in steps(run)] == [4, 4, 2]
    assert "assistant\n⟦ab<|end|>⟧" in capsys.readouterr().out


def test_validation_and_evaluation_measure_the_current_weights_and_change_nothing(config, tmp_path):
    config |= {"epochs": 3, "data": config["data"] | {"shuffle": True}}
    plain = ramet.run("sft", config)
    val = {"interval": 4, "data": {"name": write_rows(tmp_path / "val.jsonl", [{"messages": conversation(11)}] * 5)}}
    held_out = {"interval": 5, "sampling": {"max_completion_tokens": 4}, "source": [source("letters", count=3)]}
    run = ramet.run("sft", config | {"run": {"name": "measured"}, "val": val, "eval": held_out})
    assert same_weights(plain, run)
    val_losses = dict(metric_history(run, "val/loss"))
    trained = tiny.hf_model(run / "model")
    assert list(val_losses) == [0, 4, 8]
    assert val_losses[8] == pytest.approx(hf_loss(trained, [11]).item(), rel=1e-5)
    episode = lines(run, "episodes", step=8)[0]
    prompt = tiny.tokenizer().apply_chat_template(episode["messages"][:1], add_generation_prompt=True)["input_ids"]
    expected = tiny.hf_logprobs(trained, prompt + episode["turns"][0]["token_ids"])[len(prompt) - 1 :]
    assert episode["turns"][0]["logprobs"] == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize(
    "variant",
    [{}, {"optim": {"type": "muon", "lr": 1e-2}, "scheduler": {"type": "cosine", "warmup_steps": 2}}, "lora"],
)
def test_resumed_equals_uninterrupted(config, variant):
    if variant == "lora":
        config["model"]["lora"] = {"rank": 2}
    else:
        config |= variant
    config |= {"epochs": 2, "ckpt": {"interval": 2}, "data": config["data"] | {"shuffle": True}}
    uninterrupted = ramet.run("sft", config)
    config["run"] = {"name": "resumed"}
    resumed = ramet.run("sft", config)
    for step in (4, 5):
        (resumed / f"checkpoints/step_{step}").rename(resumed / f"lost_{step}")
    ramet.run("sft", config, resume=True)
    assert same_weights(uninterrupted, resumed)
    assert losses(uninterrupted) == losses(resumed)


def test_cut_and_dropped_rows_are_counted(config, tmp_path, capsys):
    rows = [
        {"prompt": "short", "completion": "fine"},
        {"prompt": "short", "completion": "long " * 50},
        {"prompt": "long " * 50, "completion": "lost"},
    ]
    config["data"]["name"] = write_rows(tmp_path / "rows.jsonl", rows)
    (first,) = steps(ramet.run("sft", config))
    assert (first["data/read"], first["data/cut"], first["data/dropped"]) == (3, 1, 1)
    assert "Of 3 rows, seq_len cut 1, and 1 had nothing to train" in capsys.readouterr().out
    config["data"]["seq_len"] = 8
    with pytest.raises(ramet.UserError, match=r"data\.seq_len \(8\)"):
        ramet.run("sft", config, clean=True)


def test_the_loss_mask_goes_by_role(config):
    config["data"]["loss_mask"] = {"assistant": False, "system": True}
    body = len(tiny.tokenizer().encode(SYSTEM["content"]))
    assert steps(ramet.run("sft", config))[0]["tokens/trained"] == 4 * body


def test_a_base_model_is_given_a_template_and_its_export_stops_at_the_end_of_turn(config, tmp_path):
    base = tiny.save(tmp_path / "base", eos_token_id=0)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None
    tokenizer.eos_token = "<|start|>"
    (base / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(base)
    config |= {"model": {"name": str(base)}, "max_steps": 40}
    with pytest.raises(ramet.UserError, match=r"renderer\.chat_template"):
        ramet.run("sft", config)
    (tmp_path / "chat.jinja").write_text(tiny.TEMPLATE)
    run = ramet.run("sft", config | {"renderer": {"chat_template": str(tmp_path / "chat.jinja")}})
    exported = AutoTokenizer.from_pretrained(run / "model")
    prompt = exported.apply_chat_template(conversation(1)[:-1], add_generation_prompt=True, return_tensors="pt")
    reply = tiny.hf_model(run / "model").generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
    assert reply[-1] == tiny.END
    assert len(reply) < 10


def test_fake_data_needs_no_file(config):
    run = ramet.run("sft", config | {"max_steps": 2, "data": {"type": "fake", "batch_size": 2, "seq_len": 32}})
    assert [metrics["tokens/flat"] for metrics in steps(run)] == [64, 64]


def test_a_resume_notices_edited_data(config, tmp_path):
    ramet.run("sft", config | {"max_steps": 1})
    write_rows(tmp_path / "train.jsonl", [{"messages": conversation(number)} for number in range(1, 11)])
    with pytest.raises(ramet.UserError, match="has changed since the checkpoint"):
        ramet.run("sft", config, resume=True)
