"""Forest against one sequence at a time, on the attention and the head that transformers has for the model.

The configured layout against one rank: real ranks load the model as a run would, and take the same gradient.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ramet.check.numerics import TOLERANCES, norm, perturb_weights, worst, worst_gradient
from ramet.check.report import Finding, judged, skipped
from ramet.cluster.rank import Rank
from ramet.cluster.ranks import Ranks
from ramet.config.schemas import TrainingConfig
from ramet.errors import RunError, UserError
from ramet.model import model_files
from ramet.model.language_model import LanguageModel
from ramet.model.parallel.dims import plan_parallelism
from ramet.model.parallel.mesh import gather_full
from ramet.records import Ints, Metrics, Sample, targets_at
from ramet.runtime.tokenizer import load_renderer
from ramet.runtime.worker import WorkerSpec, load_language_model
from ramet.train.forward import score_samples
from ramet.train.loss_parts import LossSpec, count_members
from ramet.train.micro_batches import Packer, TokenBudget
from ramet.train.trainer import ForestTrainer
from ramet.train.updater import clip_gradient

FOREST_CHECK = "forest against sequences"
SEQUENCE_TOKENS = 256
TARGETS = 32


@dataclass(frozen=True)
class Backward:
    """Samples, and the trainer's gradient for them on one rank."""

    samples: list[Sample]
    gradients: dict[str, Tensor]


def check_forest(trainer: ForestTrainer, config: TrainingConfig, sequences: Sequence[Ints]) -> tuple[Finding, Backward]:
    model = trainer.model
    budget = config.training.micro_batch_tokens
    samples, expected = _one_at_a_time(model, [_probe(tokens) for tokens in sequences])
    reference = _take_gradients(trainer)
    try:
        logprobs = score_samples(model, samples, budget)
    except UserError:  # a router that cannot be steered
        samples = [replace(sample, routes=None) for sample in samples]
        logprobs = score_samples(model, samples, budget)
    metrics = _backward(trainer, samples, budget)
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
    return judged(FOREST_CHECK, passed, detail, advice), Backward(samples, gradients)


def _backward(trainer: ForestTrainer, samples: list[Sample], budget: TokenBudget) -> Metrics:
    """Take the gradient of the samples' mean loss, as a training step does. All ranks must call this together."""
    batches = Packer.for_model(trainer.model, budget).for_training(samples)
    return trainer.forward_backward(batches[trainer.model.mesh.rank], LossSpec(divisors=count_members(samples)))


def _probe(tokens: Ints) -> Sample:
    """Under cross-entropy, which gives a gradient whatever the rewards were, and has no trust region to cross."""
    tokens = tokens[:SEQUENCE_TOKENS]
    indices = np.arange(1, len(tokens))[-TARGETS:]
    return Sample(tokens, targets_at(indices, temperature=1, ce_weight=1))


def _one_at_a_time(model: LanguageModel, samples: list[Sample]) -> tuple[list[Sample], NDArray[np.float32]]:
    """Leaves the gradient on the parameters. The samples come back with their routes, so that no tie can tip later."""
    count, routed, found = sum(len(sample.targets) for sample in samples), [], []
    model.routing.forced_routes = None
    implementation = model.decoder.config._attn_implementation
    model.decoder.set_attn_implementation("eager")
    try:
        for sample in samples:
            tokens, at = (
                torch.tensor(ids, device=model.device) for ids in (sample.token_ids, sample.targets["index"].copy())
            )
            with torch.autocast(model.device.type, model.compute_dtype, enabled=model.compute_dtype != torch.float32):
                logits = model.hf_model(input_ids=tokens[None], use_cache=False).logits[0, at - 1]
            logprobs = logits.float().log_softmax(-1).gather(1, tokens[at, None])[:, 0]
            routes = model.routing.last_routes_for_replay() if model.routing.layers else None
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
        for name, weight in trainer.updater.parameters.items()
    }
    trainer.zero_grad()
    return gradients


LAYOUT_CHECK = "layout against one rank"


def check_layout(config: TrainingConfig, alone: Backward, dtype: torch.dtype, scratch: Path, log_stem: Path) -> Finding:
    """`alone` is from the nudged model. The ranks nudge theirs alike."""
    count = config.deployment.ranks
    if count == 1:
        return skipped(LAYOUT_CHECK, "deployment.num_train_devices is 1")
    if config.deployment.num_train_nodes > 1:
        return skipped(
            LAYOUT_CHECK, f"it takes {config.deployment.num_train_nodes} nodes, and a check runs on this one"
        )
    if 0 < torch.cuda.device_count() < count:
        return skipped(LAYOUT_CHECK, f"it takes {count} devices, and this machine has {torch.cuda.device_count()}")
    origin, reference = model_files.fetch(config.model.name), scratch / "gradients.safetensors"
    save_file({name: gradient.contiguous() for name, gradient in alone.gradients.items()}, reference)
    norms = {name: norm(gradient) for name, gradient in alone.gradients.items()}
    alone.gradients.clear()  # the ranks may need the memory
    ranks = Ranks.on_this_node(count, log_stem)
    try:
        answers = ranks.call(_compare, config, origin, alone.samples, reference)
    except RunError as failure:
        return Finding(LAYOUT_CHECK, "fail", str(failure))
    finally:
        ranks.close()

    error, name = max(worst_gradient(gaps, norms) for gaps, _ in answers)
    expected = math.hypot(*norms.values())
    norm_error, tolerances = worst(abs(found - expected) / expected for _, found in answers), TOLERANCES[dtype]
    layout = plan_parallelism(count, config.training_model, model_files.read_config(origin))
    detail = (
        f"gradient off by {error:.1e} (at most {tolerances.gradient:.0e}), "
        f"its norm by {norm_error:.1e} (at most {tolerances.norm:.0e})\n"
        f"{count} ranks, dp_replicate {layout.dp_replicate}, cp {layout.cp}, ep {layout.ep}. "
        f"The worst parameter is {name}."
    )
    advice = "This layout changes the gradient. Try ep = 1 or cp = 1, and please report this."
    return judged(LAYOUT_CHECK, error <= tolerances.gradient and norm_error <= tolerances.norm, detail, advice)


def _compare(
    rank: Rank, config: TrainingConfig, origin: Path, samples: list[Sample], reference: Path
) -> tuple[dict[str, float], float]:
    """The norm of each parameter's error, and the gradient's norm as a run would log it."""
    session_config = config.session_config()
    spec = WorkerSpec.for_training(session_config, origin, load_renderer(config.model.name, origin, config.renderer))
    trainer = ForestTrainer(load_language_model(rank.device, spec), session_config.trainer.optim)
    perturb_weights(trainer.model)
    _backward(trainer, samples, config.training.micro_batch_tokens)
    gradients, gaps = trainer.updater.gradients(), {}
    with safe_open(reference, "pt") as file:
        for name in trainer.updater.parameters:
            expected = file.get_tensor(name)
            gaps[name] = norm(expected - gather_full(gradients[name]).cpu() if name in gradients else expected)
    return gaps, clip_gradient(list(gradients.values()), None, trainer.model.mesh)
