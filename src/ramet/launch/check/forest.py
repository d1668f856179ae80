"""Forest against one sequence at a time, on the attention and the head that transformers has for the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ramet.errors import UserError
from ramet.launch.check.report import Finding, judged
from ramet.launch.check.tolerances import TOLERANCES, norm, worst_gradient
from ramet.launch.config import TrainingConfig
from ramet.model.language_model import LanguageModel
from ramet.records import Ints, Sample, targets_at
from ramet.train.forward import score_samples
from ramet.train.trainer import ForestTrainer

NAME = "forest against sequences"
SEQUENCE_TOKENS = 256
TARGETS = 32


@dataclass(frozen=True)
class Backward:
    """Samples, and the trainer's gradient for them on one rank."""

    samples: list[Sample]
    gradients: dict[str, Tensor]


def check_forest(model: LanguageModel, config: TrainingConfig, sequences: Sequence[Ints]) -> tuple[Finding, Backward]:
    trainer = ForestTrainer(model, config.training, config.objective)
    samples, expected = _one_at_a_time(model, [_probe(tokens) for tokens in sequences])
    reference = _take_gradients(trainer)
    try:
        logprobs = score_samples(model, samples, trainer.budget)
    except UserError:  # a router that cannot be steered
        samples = [replace(sample, routes=None) for sample in samples]
        logprobs = score_samples(model, samples, trainer.budget)
    metrics = trainer.backward(samples)
    norms = {name: norm(gradient) for name, gradient in reference.items()}
    gradients = _take_gradients(trainer)
    error, name = worst_gradient({name: norm(reference[name].sub_(own)) for name, own in gradients.items()}, norms)

    gap, tolerances = float(np.abs(np.concatenate(logprobs) - expected).mean()), TOLERANCES[model.compute_dtype]
    detail = (
        f"log-probabilities off by {gap:.1e} (at most {tolerances.logprob:.0e}), "
        f"gradient by {error:.1e} (at most {tolerances.gradient:.0e})\n"
        f"{len(samples)} sequences of {metrics['tokens/flat']} tokens in all. The worst parameter is {name}."
    )
    advice = "The trainer does not compute this model as transformers does. Do not train it, and please report this."
    passed = gap <= tolerances.logprob and error <= tolerances.gradient
    return judged(NAME, passed, detail, advice), Backward(samples, gradients)


def _probe(tokens: Ints) -> Sample:
    """Under cross-entropy, which gives a gradient whatever the rewards were, and has no trust region to cross."""
    tokens = tokens[:SEQUENCE_TOKENS]
    indices = np.arange(1, len(tokens))[-TARGETS:]
    return Sample(tokens, targets_at(indices, temperature=1, ce_weight=1))


def _one_at_a_time(model: LanguageModel, samples: list[Sample]) -> tuple[list[Sample], NDArray[np.float32]]:
    """Leaves the gradient on the parameters. The samples come back with their routes, so that no tie can tip later."""
    count, routed, found = sum(len(sample.targets) for sample in samples), [], []
    model.routing.forced = None
    implementation = model.decoder.config._attn_implementation
    model.decoder.set_attn_implementation("eager")
    try:
        for sample in samples:
            tokens, at = (
                torch.tensor(ids, device=model.device) for ids in (sample.token_ids, sample.targets["index"].copy())
            )
            with torch.autocast(model.device.type, model.compute_dtype, enabled=model.compute_dtype != torch.float32):
                logits = model.stock(input_ids=tokens[None], use_cache=False).logits[0, at - 1]
            logprobs = logits.float().log_softmax(-1).gather(1, tokens[at, None])[:, 0]
            routes = model.routing.recording() if model.routing.layers else None
            (-logprobs.sum() / count).backward()
            routed.append(replace(sample, routes=routes))
            found.append(logprobs.detach().cpu().numpy())
    finally:
        model.decoder.set_attn_implementation(implementation)
    return routed, np.concatenate(found)


def _take_gradients(trainer: ForestTrainer) -> dict[str, Tensor]:
    """Into the host's memory."""
    gradients = {
        name: torch.zeros(weight.shape) if weight.grad is None else weight.grad.cpu()
        for name, weight in trainer.parameters.items()
    }
    trainer.updater.clear_gradients()
    return gradients
