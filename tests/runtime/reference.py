"""What the session's tests compare with: plain autograd on the Hugging Face model, one sequence at a time."""

import numpy as np
import torch

import ramet
from ramet.model import tensor_store
from tests import tiny


def session_config(folder, **more):
    return {"model": {"name": str(folder)}, "seq_len": 96} | more


def preference_batch(seed=0):
    """Return four pairs of replies to prompts of 10 tokens. Each sequence has 21 tokens, and so needs 20 nodes."""
    rng = np.random.default_rng(seed)
    batch = []
    for pair in range(4):
        prompt = [10 + pair, *rng.integers(tiny.VOCABULARY, size=9).tolist()]
        for first_token in (20, 21):
            reply = [first_token, *rng.integers(tiny.VOCABULARY, size=10).tolist()]
            weights = [0.0] * 10 + rng.normal(size=11).tolist()
            weights[13] = 0.0
            batch.append(ramet.Example(prompt + reply, weights, temperature=0.8 if pair % 2 else 1.0))
    return batch


def coupled_loss(logprobs):
    """Return a loss that no sum over tokens can express: DPO's on each pair, and a softmax over the whole batch."""
    totals = torch.stack([values.sum() for values in logprobs])
    pairs = -torch.nn.functional.logsigmoid(0.3 * (totals[0::2] - totals[1::2])).mean()
    return pairs + torch.stack([values.mean() for values in logprobs]).logsumexp(0) ** 2


def selected_logprobs(model, batch):
    return [
        tiny.hf_logprobs(model, example.token_ids, example.temperature)[torch.tensor(example.weights[1:]) != 0]
        for example in batch
    ]


def weighted_loss(model, batch):
    return sum(
        -(tiny.hf_logprobs(model, example.token_ids, example.temperature) * torch.tensor(example.weights[1:])).sum()
        for example in batch
    )


def gradient_of(session, folder):
    """Take a step at a rate of 0, and return the gradient that it was given, wherever the model is.

    With `betas1 = 0`, AdamW's first moment is the latest gradient, and a save holds it.
    """
    session.optim_step(lr=0)
    session.save(folder)
    shapes = tensor_store.shapes(folder)
    moments = {key: torch.empty(shape) for key, (shape, _) in shapes.items() if key.endswith(".exp_avg")}
    tensor_store.load_into(folder, moments)
    return {key.removeprefix("optim.").removesuffix(".exp_avg"): value for key, value in moments.items()}


KEEPS_GRADIENT = {"betas1": 0.0, "max_norm": None}
"""The optimizer's settings that `gradient_of` needs."""


def assert_same_gradient(gradient, model):
    assert gradient.keys() == dict(model.named_parameters()).keys()
    for name, parameter in model.named_parameters():
        assert tiny.relative_error(gradient[name], parameter.grad) < 1e-5, name


def assert_sampled_from(session, hf_model, **sampling):
    """Check that the session's replies have the log-probabilities that this model gives them."""
    prompt = session.render([{"role": "user", "content": "hi"}])
    [replies] = session.sample([prompt], n=3, max_tokens=6, **sampling)
    for reply in replies:
        expected = tiny.hf_logprobs(hf_model, prompt + reply.token_ids)[len(prompt) - 1 :]
        assert np.allclose(reply.logprobs, expected.detach(), atol=1e-4)
