"""`ramet check` on tiny models: a healthy config passes, and a planted fault fails the check that is meant for it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from ramet.check import command, gradients
from ramet.check.memory import ModelFootprint
from ramet.cluster.ranks import Ranks
from ramet.errors import RunError, UserError
from ramet.model import language_model, packed_weights
from ramet.model.attention import forest_attention
from ramet.model.config import TrainerModelConfig
from ramet.model.hf import load
from ramet.model.lora.layers import LoraLinear
from ramet.model.parallel.dims import ParallelDims
from ramet.records import TARGET, Request, Sample
from ramet.sample.config import EngineConfig
from ramet.sample.engine.core import Engine
from ramet.sample.engine.prefix_cache import PrefixCache
from ramet.train import forward
from ramet.train.config import TrainerConfig
from ramet.train.trainer import ForestTrainer
from tests import tiny
from tests.chat import templates
from tests.env.test_agents import force_replies
from tests.runs import rl_config, source
from tests.training import StepTrainer

SAMPLER = "sampler against trainer"
FOREST = "forest against sequences"
LAYOUT = "layout against one rank"
FAILED = "episodes failed (mine)"
REWARDS = "rewards vary (mine)"
CUT_OFF = "replies cut off (mine)"
LORA = "--trainer.model.lora.rank", "4"
ENVIRONMENT = """
import string

from ramet import Environment


def env(stops=True, constant=False, failing=()):
    async def rollout(task, policy):
        if policy.episode_id[-1] in failing:
            raise KeyError("planted")
        reply = await policy.chat([{"role": "user", "content": task["text"]}], stop=list(string.ascii_letters) * stops)
        return 1.0 if constant else sum(reply.token_ids) / 1000

    return Environment([{"text": f"task {number}"} for number in range(20)], rollout)
"""


@pytest.fixture
def rl(tiny_folder, tmp_path):
    """Return a function that builds an RL config on `ENVIRONMENT`, which gets the keywords as its arguments."""

    def config(family="llama", **args):
        file = tmp_path / "mine.py"
        file.write_text(ENVIRONMENT)
        mine = {"name": "mine", "env": {"id": f"{file}:env", "args": args, "workers": 0}}
        train = {"sampling": {"max_completion_tokens": 20, "temperature": 0.8, "top_k": 200}, "source": [mine]}
        return rl_config(tiny_folder(family), tmp_path / "outputs", orchestrator={"batch_size": 16, "train": train})

    return config


@pytest.fixture
def sft(tiny_folder, tmp_path):
    """Return a function that builds an SFT config on eight good rows, and on two copies of `odd_row` if it is given."""

    def config(family="llama", odd_row=None):
        rows = [{"prompt": f"task {number}", "completion": "ab" * (1 + number)} for number in range(8)]
        rows += [odd_row] * 2 if odd_row else []
        file = tmp_path / "rows.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        data = {"name": str(file), "batch_size": 4, "seq_len": 64, "shuffle": False}
        return {"output_dir": str(tmp_path / "outputs"), "model": {"name": str(tiny_folder(family))}, "data": data}

    return config


class Outcome:
    """The printed report, and the names of the checks by their verdict."""

    def __init__(self, text):
        self.text = text
        found = re.findall(r"^(pass|fail|skipped) +(.+?): ", text, re.MULTILINE)
        self.passed, self.failed, self.skipped = (
            {name for verdict, name in found if verdict == wanted} for wanted in ("pass", "fail", "skipped")
        )


@pytest.fixture
def run(tmp_path, capsys):
    """Return a function that runs `ramet check` on a config, and asserts that it fails exactly when a check does."""

    def run_check(config, *flags):
        file = tmp_path / "config.json"
        file.write_text(json.dumps(config))
        refused = None
        try:
            command.main(["@", str(file), *flags])
        except RunError as error:
            refused = set(str(error).split("; "))
        outcome = Outcome(capsys.readouterr().out)
        print(outcome.text)
        assert refused == (outcome.failed or None)
        assert not (tmp_path / "outputs").exists()
        return outcome

    return run_check


@pytest.mark.parametrize(("family", "flags"), [("llama", ()), ("mistral", (*LORA, "--trainer.model.ac"))])
def test_a_healthy_rl_config_passes(run, rl, family, flags):
    outcome = run(rl(family), *flags)
    assert outcome.passed == {"memory", FAILED, REWARDS, CUT_OFF, SAMPLER, FOREST}
    assert outcome.skipped == {LAYOUT}


def test_a_tool_that_always_raises_fails_with_its_traceback(run, monkeypatch, tmp_path):
    tokenizer = templates.tokenizer_for(templates.source("qwen2_5"), eos="<|im_end|>")
    folder = tiny.save(tmp_path / "model", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(folder)
    call = '<tool_call>\n{"name": "lookup", "arguments": {"city": "Rome"}}\n</tool_call>'

    def script(request):
        text = "Sorry." if "NameError" in tokenizer.decode(request.prompt_ids) else call
        return tokenizer.encode(f"{text}<|im_end|>", add_special_tokens=False)

    force_replies(monkeypatch, script)
    file = Path(__file__).parents[1] / "env" / "buggy_environment.py"
    mine = {"name": "mine", "env": {"id": f"{file}:env", "args": {"prompts": ["a", "b"]}}}
    train = {"sampling": {"max_completion_tokens": 90}, "source": [mine]}
    outcome = run(rl_config(folder, tmp_path / "outputs", orchestrator={"train": train}, seq_len=1024))
    assert outcome.failed == {"tool lookup (mine)"}
    assert FAILED in outcome.passed
    assert "8 of 8 calls failed" in outcome.text
    assert "return populations[city]" in outcome.text


def test_a_healthy_sft_config_passes_and_shows_its_rows(run, sft):
    outcome = run(sft())
    assert outcome.passed == {"memory", "rows cut", "rows dropped", FOREST}
    assert outcome.skipped == {SAMPLER, LAYOUT}
    assert "<|start|>user\ntask 1<|end|>\n<|start|>assistant\n⟦abab<|end|>⟧" in outcome.text


def test_sft_with_an_eval_has_its_sampler_checked(run, sft):
    assert SAMPLER in run(sft() | {"eval": {"source": [source("letters", workers=0)]}}).passed


def keep_packed_copies(monkeypatch):
    monkeypatch.setattr(packed_weights, "drop_trained", lambda model: None)


def keep_the_cache(monkeypatch):
    monkeypatch.setattr(PrefixCache, "start_version", lambda cache: None)


def sample_without_the_adapter(monkeypatch):
    adapted = LoraLinear.forward

    def forward(layer, input):
        return (packed_weights.PackedLinear.forward if torch.is_inference_mode_enabled() else adapted)(layer, input)

    monkeypatch.setattr(LoraLinear, "forward", forward)


def leak_between_branches(monkeypatch):
    def leaking(ends, positions, device):
        return forest_attention.ForestLayout(np.full_like(ends, len(ends)), positions, device)

    monkeypatch.setattr(forward, "ForestLayout", leaking)


def halve_the_gradient_of_keys(monkeypatch):
    whole = forest_attention._ForestAttention.backward

    def backward(ctx, grad):
        query, key, *rest = whole(ctx, grad)
        return query, key / 2, *rest

    monkeypatch.setattr(forest_attention._ForestAttention, "backward", staticmethod(backward))


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def each_dtype(request, monkeypatch):
    """Run the test in fp32 and again in bf16, where the tolerances are wider."""
    monkeypatch.setattr(language_model, "compute_dtype", lambda device: request.param)


def test_a_leaking_mask_fails_the_forest(run, rl, monkeypatch, each_dtype):
    leak_between_branches(monkeypatch)
    assert run(rl()).failed - {SAMPLER} == {FOREST}  # the sampler does not leak, so it may notice too


@pytest.mark.parametrize(
    ("plant", "flags", "failed"),
    [
        (None, LORA, set()),
        (keep_packed_copies, (), {SAMPLER}),
        (keep_the_cache, (), {SAMPLER}),
        (sample_without_the_adapter, LORA, {SAMPLER}),
        (halve_the_gradient_of_keys, (), {FOREST}),
    ],
)
def test_a_fault_in_the_model_fails_its_check(run, rl, monkeypatch, plant, flags, failed, each_dtype):
    if plant:
        plant(monkeypatch)
    assert run(rl(), *flags).failed == failed


@pytest.mark.parametrize(
    ("args", "failed", "words"),
    [
        ({"constant": True}, REWARDS, "within 0 of 4 groups"),
        ({"stops": False}, CUT_OFF, "Raise sampling.max_completion_tokens"),
        ({"failing": "0"}, FAILED, "4 of 16, 25% (at most 10%), 4 by KeyError"),
        ({"failing": "0123"}, FAILED, "KeyError: 'planted'"),
    ],
)
def test_a_fault_in_the_environment_fails_its_check(run, rl, args, failed, words):
    outcome = run(rl(**args))
    assert outcome.failed == {failed}
    assert words in outcome.text
    assert {SAMPLER, FOREST} <= outcome.passed


@pytest.mark.parametrize(
    ("expression", "failed", "words"),
    [
        ("-advantages * logprobs", set(), "finite on 8 of 8"),
        ("(-advantages * logprobs).mean()", {"custom loss"}, "must return one loss per token"),
        ("(logprobs - sampler_logprobs).abs().sqrt()", {"custom loss"}, "finite on 4 of 8"),
    ],
)
def test_a_custom_loss_is_called_once(run, rl, tmp_path, expression, failed, words):
    file = tmp_path / "my_loss.py"
    file.write_text(f"def loss(logprobs, sampler_logprobs, advantages):\n    return {expression}\n")
    outcome = run(rl(), "--trainer.loss.type", "custom", "--trainer.loss.import_path", f"{file}:loss")
    assert outcome.failed == failed
    assert words in outcome.text


def test_distillation_needs_no_rewards(run, rl, model_folder):
    config = rl(constant=True)
    config["orchestrator"]["algo"] = {"type": "sft", "teacher": {"name": str(model_folder)}}
    outcome = run(config)
    assert REWARDS in outcome.skipped
    assert not outcome.failed


@pytest.mark.parametrize(("fate", "long_part"), [("cut", "completion"), ("dropped", "prompt")])
def test_rows_that_are_too_long_fail(run, sft, fate, long_part):
    outcome = run(sft(odd_row={"prompt": "a", "completion": "b", long_part: "x" * 100}))
    assert outcome.failed == {f"rows {fate}"}
    assert re.search(rf"rows {fate}: 2 of 10, 20% .* first .*rows.jsonl\D+9", outcome.text)


def test_a_model_that_is_too_large_fails_without_being_loaded_and_a_shrunken_copy_is_checked(run, rl, tmp_path):
    folder = tiny.save(tmp_path / "huge")
    (folder / "model.safetensors").unlink()
    description = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(description | {"intermediate_size": 2**36}))
    outcome = run(rl(), "--model.name", str(folder))
    assert outcome.failed == {"memory"}
    assert outcome.passed == {SAMPLER, FOREST}
    assert outcome.skipped == {"episodes failed", "rewards vary", "replies cut off", LAYOUT}
    assert "shrunken" in outcome.text


def test_a_micro_batch_that_is_too_large_fails(run, sft):
    outcome = run(sft(), "--micro_batch_tokens", str(10**10), "--data.batch_size", str(2**20))
    assert outcome.failed == {"memory"}
    assert "lower micro_batch_tokens" in outcome.text
    assert "shrunken" not in outcome.text


@pytest.mark.parametrize(
    ("family", "options", "optimizer"),
    [("llama", {}, "adamw"), ("qwen3", {"ac": {"freq": 2}}, "muon"), ("gpt_oss", {"lora": {"rank": 2}}, "sign_sgd")],
)
def test_the_footprint_is_what_a_step_holds(tiny_folder, family, options, optimizer):
    folder = tiny_folder(family)
    options = TrainerModelConfig(**options)
    config = TrainerConfig(optim={"type": optimizer})
    estimate = ModelFootprint(load.load_config("tiny", folder, 64), tiny.CPU, options)
    model = load.load_model(str(folder), folder, load.load_config("tiny", folder, 64), tiny.CPU, options)
    trainer = StepTrainer(model, config)
    targets = np.zeros(1, TARGET)
    targets["index"] = 200
    targets["temperature"] = 1
    targets["ce_weight"] = 1
    saved = {}
    weights = {weight.data_ptr() for weight in model.parameters()}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.backward([Sample(np.arange(201), targets)])
    assert estimate.weights == sum(weight.nbytes for weight in model.parameters())
    assert estimate.gradients == sum(gradient.nbytes for gradient in trainer.updater.gradients().values())
    trainer.updater.step(lr=0.0)
    state = sum(tensor.nbytes for tensor in trainer.updater.state().values() if tensor.ndim)
    assert estimate.optimizer_state(config.optim) == state
    if not options.ac:  # a recomputed block saves its tensors out of the hook's sight
        kept = sum(size for pointer, size in saved.items() if pointer not in weights)
        logits = 2 * 4 * 200 * tiny.VOCABULARY
        assert estimate.activations(200, ParallelDims()) - logits == pytest.approx(kept, rel=0.3)
    engine = Engine(model, EngineConfig(kv_cache_tokens=64), 64, str)
    engine.add(Request([1], 1))
    engine.step()
    assert estimate.cache_per_token == engine._runner.kv_cache.bytes_per_slot


def test_a_healthy_layout_passes(run, rl):
    flags = "--deployment.num_train_devices", "2", "--trainer.model.cp", "2", "--trainer.model.router_replay"
    outcome = run(rl("gpt_oss"), *LORA, *flags, "--deployment.num_infer_devices", "1")
    assert {SAMPLER, FOREST, LAYOUT} <= outcome.passed
    assert not outcome.failed
    assert "2 ranks, dp_replicate 1, cp 2, ep 2" in outcome.text


def double_the_gradient_of_experts(rank):
    sound = ForestTrainer.forward_backward

    def backward(trainer, *arguments):
        metrics = sound(trainer, *arguments)
        for name, weight in trainer.updater.parameters.items():
            if ".experts." in name:
                weight.grad.mul_(2)
        return metrics

    ForestTrainer.forward_backward = backward


class FaultyRanks(Ranks):
    """Ranks whose trainers double the gradient of every expert."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.call(double_the_gradient_of_experts)


def test_a_doubled_expert_gradient_fails_the_layout(run, sft, monkeypatch):
    monkeypatch.setattr(gradients, "Ranks", FaultyRanks)
    outcome = run(sft("gpt_oss"), "--deployment.num_train_devices", "2")
    assert outcome.failed == {LAYOUT}
    assert re.search(r"gradient off by 1.0e\+00 .*\n.*The worst parameter is \S+\.experts\.", outcome.text)


def test_mistakes_are_refused_before_any_check(run, rl, model_folder):
    with pytest.raises(UserError, match=r"RL config, which has \[orchestrator\], or an SFT config"):
        run({"model": {"name": str(model_folder)}})
    with pytest.raises(UserError, match=r"cp \(2\) must divide the shard group \(3\)"):
        run(rl(), "--deployment.num_train_devices", "3", "--trainer.model.cp", "2")
