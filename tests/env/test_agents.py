"""Agents written against the `openai` client are trained on exactly what was sampled for them."""

from pathlib import Path

import pytest

import ramet
from ramet.sample.engine import model_runner
from ramet.sample.engine.core import Engine
from ramet.train.micro_batches import Packer
from tests import tiny
from tests.chat import templates
from tests.runs import lines, rl_config, steps

AGENTS = Path(__file__).with_name("openai_agents.py")
# The spacing of the JSON is not the template's own.
CALL = '<tool_call>\n{"name":"add","arguments":{"a":2,"b":3}}\n</tool_call><|im_end|>'
TRUNCATED_REPLY = "the sum of the two"
THOUGHT = "<think>\nUse the tool.\n</think>\n\n"


def agent_source(function, **args):
    return {"name": function, "env": {"id": f"{AGENTS}:{function}", "args": args}}


@pytest.fixture
def seen(monkeypatch):
    """Return two lists that fill as a run goes on: the engine's jobs, and the samples that the trainer gets."""
    jobs = []
    samples = []
    add = Engine.add
    for_training = Packer.for_training

    def add_and_note(self, request):
        jobs.append(add(self, request))
        return jobs[-1]

    def note_and_pack(self, batch):
        samples.extend(batch)
        return for_training(self, batch)

    monkeypatch.setattr(Engine, "add", add_and_note)
    monkeypatch.setattr(Packer, "for_training", note_and_pack)
    return jobs, samples


def force_replies(monkeypatch, script):
    """Have the model reply with `script(request)`, at the log-probabilities that it really gives those tokens."""

    def sample_tokens(logits, jobs):
        sampled_tokens = []
        for row, job in zip(logits, jobs, strict=True):
            token = script(job.request)[len(job.completion.token_ids)]
            logprob = (row / job.request.temperature).log_softmax(-1)[token].item()
            sampled_tokens.append(model_runner.SampledToken(token, logprob, None))
        return sampled_tokens

    monkeypatch.setattr(model_runner, "sample_tokens", sample_tokens)


def letter_by_letter(tokenizer, text):
    """Return ids that decode to the text, and that the tokenizer would never choose."""
    ids = []
    for token in tokenizer.tokenize(text):
        ids += tokenizer.convert_tokens_to_ids([token] if token in tokenizer.get_added_vocab() else list(token))
    return ids


def sampled(jobs):
    """Return each sampled token as a list of its prefix and itself."""
    return sorted(
        job.request.prompt_ids + job.completion.token_ids[: place + 1]
        for job in jobs
        for place in range(len(job.completion.token_ids))
    )


def trained(samples):
    """Return each trained token as a list of its prefix and itself."""
    return sorted(sample.token_ids[: index + 1].tolist() for sample in samples for index in sample.targets["index"])


def continues(later, earlier):
    """Return whether a job's prompt starts with exactly the prompt and the reply of an earlier job."""
    return later.request.prompt_ids[: len(earlier.tokens)] == earlier.tokens


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("family", ["qwen2_5", "qwen3"])
def test_every_trained_token_has_the_id_and_prefix_that_the_sampler_saw(family, stream, seen, monkeypatch, tmp_path):
    strips_reasoning = family == "qwen3"
    tokenizer = templates.tokenizer_for(templates.source(family), eos="<|im_end|>")
    folder = tiny.save(tmp_path / "model", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(folder)
    opening = THOUGHT if strips_reasoning else "I use the tool.\n"
    first = letter_by_letter(tokenizer, opening + CALL)
    second = letter_by_letter(tokenizer, opening + TRUNCATED_REPLY)
    assert first != tokenizer.encode(tokenizer.decode(first), add_special_tokens=False)

    def turn_of(request):
        return tokenizer.decode(request.prompt_ids).count("<|im_start|>assistant") - 1

    def script(request):
        return [first, second, letter_by_letter(tokenizer, f"is {request.seed % 10}<|im_end|>")][turn_of(request)]

    force_replies(monkeypatch, script)
    train = {"sampling": {"temperature": 0.8}, "source": [agent_source("adding", stream=stream, cap=len(second))]}
    config = rl_config(folder, tmp_path, orchestrator={"batch_size": 4, "train": train}, max_steps=1, seq_len=2048)
    run = ramet.run("rl", config)

    jobs, samples = seen
    assert [episode["outcome"] for episode in lines(run, "episodes")] == ["ok"] * 4
    assert len(jobs) == 12
    assert trained(samples) == sampled(jobs)
    assert {job.request.temperature for job in jobs} == {0.8}
    (metrics,) = steps(run)
    assert metrics["mismatch_kl/mean"] < 1e-9
    assert metrics["optim/grad_norm"] > 0
    longest = max(samples, key=lambda sample: len(sample.token_ids))
    expected = tiny.hf_logprobs(tiny.hf_model(folder), longest.token_ids, 0.8)[longest.targets["index"] - 1]
    assert longest.targets["logprob"].tolist() == pytest.approx(expected.tolist(), abs=2e-4)

    # The siblings differ only in their last reply, so any job of a turn stands for all.
    one, two, three = (next(job for job in jobs if turn_of(job.request) == turn) for turn in range(3))
    assert (one.completion.token_ids, two.completion.token_ids) == (first, second)
    assert continues(two, one)
    assert "<tool_response>\n5\n</tool_response>" in tokenizer.decode(two.request.prompt_ids)
    last_prompt = tokenizer.decode(three.request.prompt_ids)
    assert last_prompt.endswith(
        f"{TRUNCATED_REPLY}<|im_end|>\n<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant\n"
    )
    assert continues(three, two) != strips_reasoning
    assert "<think>" not in last_prompt

    # A sequence's last token predicts nothing, so it is not run.
    prefixes = {tuple(job.tokens[:length]) for job in jobs for length in range(1, len(job.tokens))}
    assert metrics["tokens/computed"] == len(prefixes)
    if not strips_reasoning:
        endings = {tuple(job.tokens) for job in jobs if turn_of(job.request) == 2}
        # The forest holds one episode, and the digit that each sibling has to itself.
        assert len(prefixes) == len(three.tokens) - 2 + len(endings)


def test_an_unscripted_agent_on_the_blocking_client_has_a_gradient(model_folder, seen, tmp_path):
    run = ramet.run("rl", rl_config(model_folder, tmp_path, [agent_source("chatting")], max_steps=2, seq_len=192))
    jobs, samples = seen
    assert [episode["outcome"] for episode in lines(run, "episodes")] == ["ok"] * 16
    assert len(jobs) == 48
    assert trained(samples) == sampled(jobs)
    assert sum(any(continues(job, earlier) for earlier in jobs) for job in jobs) == 32
    assert len(steps(run)) == 2
    for metrics in steps(run):
        assert metrics["optim/grad_norm"] > 0
        assert metrics["mismatch_kl/mean"] < 1e-9
