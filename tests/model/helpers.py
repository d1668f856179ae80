"""Helpers that load a tiny model for training, sample from it, and compare its results."""

import numpy as np

from ramet.model.config import TrainerModelConfig
from ramet.model.hf import load
from ramet.records import TARGET, Request, Sample
from ramet.sample.config import EngineConfig
from ramet.sample.engine.core import Engine
from ramet.train.forward import score_samples
from tests import tiny, vision_models
from tests.vision_models import picture, user_message

IMAGE_CONVERSATIONS = [
    [user_message("see ", picture(0), " this")],
    [user_message("see ", picture(1), " this")],  # This has the same tokens as the first, but another image.
    [user_message("see ", picture(0), " and ", picture(2, 16, 8))],
    [user_message("see nothing")],
]


def for_training(folder, recipe="rl", **options):
    """Load a model on the CPU as the recipe would, with these options of `TrainerModelConfig`."""
    config = load.load_config(str(folder), folder, 64)
    training = TrainerModelConfig(**options)
    if recipe == "sft":
        training = training.with_trained_router()
    return load.load_model(str(folder), folder, config, tiny.CPU, training)


def make_sample(prompt, reply, images=(), routes=None, **target_fields):
    """Return a sample whose targets are the reply's tokens, at temperature 1 and with the given fields."""
    targets = np.zeros(len(reply), TARGET)
    targets["index"] = len(prompt) + np.arange(len(reply))
    targets["temperature"] = 1
    for name, value in target_fields.items():
        targets[name] = value
    return Sample(np.array([*prompt, *reply]), targets, routes=routes, images=images)


def sample_from(model):
    """Sample six replies of 10 tokens to prompts of 11, with a cache so small that requests are preempted."""
    engine = Engine(model, EngineConfig(kv_cache_tokens=40), 40, str)
    engine.publish(0)
    jobs = [engine.add(Request([*range(10, 20), 30 + seed % 2], 10, seed=seed)) for seed in range(6)]
    while engine.busy:
        engine.step()
    return [
        make_sample(
            job.request.prompt_ids,
            job.completion.token_ids,
            routes=job.completion.routes,
            logprob=job.completion.logprobs,
        )
        for job in jobs
    ]


def image_samples(folder):
    """Return two SFT samples for each of `IMAGE_CONVERSATIONS`, with replies of three tokens."""
    renderer = vision_models.renderer(folder)
    samples = []
    for messages in IMAGE_CONVERSATIONS:
        prompt, images = renderer.prompt(messages, None, 256)
        samples += [make_sample(prompt, [50, middle, 70], images, ce_weight=1) for middle in (60, 61)]
    return samples


def logprob_gap(model, samples):
    """Return the largest difference between the trainer's log-probabilities and those recorded in the samples."""
    scores = score_samples(model, samples, 50)
    return max(np.abs(score - sample.targets["logprob"]).max() for score, sample in zip(scores, samples, strict=True))


def gradients(model):
    """Return the gradient of each parameter that has one, by name."""
    return {name: weight.grad.numpy() for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_gradients(actual, expected):
    """Compare gradients to 1e-5. One that is small by cancellation may have the rounding error of a typical one."""
    assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
    typical = np.median([np.linalg.norm(gradient) for gradient in expected.values()])
    for name, gradient in expected.items():
        assert np.linalg.norm(actual[name] - gradient) <= 1e-5 * max(np.linalg.norm(gradient), typical), name
