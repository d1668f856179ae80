"""The first step of each kind of distillation has the loss and gradient of its formula on Hugging Face's models."""

import pytest
import torch

import ramet
from tests import tiny
from tests.runs import lines, rl_config, source, steps

DEMONSTRATION = {"role": "system", "content": "Like this: abba"}


@pytest.fixture(scope="module")
def teacher_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("teacher"), seed=1, num_hidden_layers=1)


def run_with(model_folder, tmp_path, algo, **top):
    settings = {"algo": algo, "group_size": 1, "batch_size": 6}
    return ramet.run("rl", rl_config(model_folder, tmp_path, [source("demonstrated")], orchestrator=settings, **top))


def reply_logprobs(model, run, before=(), step=1):
    """Return a model's log-probabilities of a step's replies, with the messages in `before` put before each prompt."""
    found = []
    for episode in lines(run, "episodes", step=step):
        messages = [*before, episode["messages"][0]]
        prompt = tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        found.append(tiny.hf_logprobs(model, prompt + episode["turns"][0]["token_ids"])[len(prompt) - 1 :])
    return torch.cat(found)


def assert_first_step(run, student, loss):
    loss.backward()
    assert steps(run)[0]["loss/mean"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in student.parameters()])
    assert steps(run)[0]["optim/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.parametrize("kind", ["opd", "opsd"])
def test_on_policy_distillation(model_folder, teacher_folder, tmp_path, kind):
    algo = {"teacher": {"name": str(teacher_folder)}} if kind == "opd" else {"template": "Like this: {demonstration}"}
    run = run_with(model_folder, tmp_path, {"type": kind} | algo)
    student = tiny.hf_model(model_folder)
    logprobs = reply_logprobs(student, run)
    if kind == "opd":
        teacher_logprobs = reply_logprobs(tiny.hf_model(teacher_folder), run)
    else:
        teacher_logprobs = reply_logprobs(student, run, [DEMONSTRATION])
    advantages = (teacher_logprobs - logprobs).detach()
    ratios = (logprobs - logprobs.detach()).exp()
    assert_first_step(run, student, (-advantages * ratios).mean())


def test_sft_distillation_trains_on_the_teachers_tokens(model_folder, teacher_folder, tmp_path):
    run = run_with(model_folder, tmp_path, {"type": "sft", "teacher": {"name": str(teacher_folder)}})
    student = tiny.hf_model(model_folder)
    assert_first_step(run, student, -reply_logprobs(student, run).mean())
    last = lines(run, "episodes", step=3)
    recorded = [logprob for episode in last for logprob in episode["turns"][0]["logprobs"]]
    assert recorded == pytest.approx(reply_logprobs(tiny.hf_model(teacher_folder), run, step=3).tolist(), abs=2e-4)
    assert all(episode["versions"] == [] for episode in last), "no version of the policy sampled them"


def test_a_teacher_with_another_vocabulary_is_refused(model_folder, tmp_path):
    other = tiny.tokenizer()
    other.add_tokens(["<extra>"])
    teacher = tiny.save(tmp_path / "teacher")
    other.save_pretrained(teacher)
    with pytest.raises(ramet.UserError, match="another vocabulary"):
        run_with(model_folder, tmp_path, {"type": "opd", "teacher": {"name": str(teacher)}})


def test_a_missing_demonstration_is_named(model_folder, tmp_path):
    with pytest.raises(ramet.UserError, match="no text under 'solution'"):
        run_with(model_folder, tmp_path, {"type": "opsd", "demo_key": "solution"})
