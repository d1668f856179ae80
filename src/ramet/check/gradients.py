"""The checks of `ramet check` that concern the trainer's gradient.

- `check_forest` compares the trainer with plain transformers. The trainer packs its sequences into a *forest*, in which
  a shared prefix is computed once, and uses its own attention and LM head. transformers runs one sequence at a time.
- `check_layout` compares the config's parallel layout, on real ranks, with the trainer on one device.
- `check_custom_loss` calls the user's own loss function once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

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
from ramet.train.config import CustomLossConfig
from ramet.train.forward import score_samples
from ramet.train.loss_parts import LossSpec, count_members
from ramet.train.losses import build_rl_loss
from ramet.train.micro_batches import Packer, TokenBudget
from ramet.train.trainer import ForestTrainer
from ramet.train.updater import clip_gradient

FOREST_CHECK = "forest against sequences"
LAYOUT_CHECK = "layout against one rank"
CUSTOM_LOSS_CHECK = "custom loss"

SEQUENCE_TOKENS = 256
"""Each sequence is cut to this many tokens."""
TARGET_TOKENS = 32
"""The loss covers this many tokens at the end of each sequence."""


@dataclass(frozen=True)
class ReferenceGradient:
    """The trainer's gradient on one device, with the samples that it was taken on."""

    samples: list[Sample]
    gradients: dict[str, Tensor]
    """The gradient of each trained parameter, by name, in the host's memory."""


def check_forest(
    trainer: ForestTrainer, config: TrainingConfig, sequences: Sequence[Ints]
) -> tuple[Finding, ReferenceGradient]:
    """Compare the trainer's log-probabilities and gradient with those of plain transformers.

    The trainer's gradient is returned too, for `check_layout`.
    """
    model = trainer.model
    budget = config.training.micro_batch_tokens
    samples = [_cross_entropy_sample(tokens) for tokens in sequences]
    samples, expected_logprobs = _backward_in_transformers(model, samples)
    expected_gradients = _take_gradients(trainer)

    try:
        logprobs = score_samples(model, samples, budget)
    except UserError:
        # This model's router cannot replay routes, so it is left to choose its experts again.
        samples = [replace(sample, routes=None) for sample in samples]
        logprobs = score_samples(model, samples, budget)
    metrics = _backward_in_trainer(trainer, samples, budget)
    gradients = _take_gradients(trainer)

    logprob_error = float(np.abs(np.concatenate(logprobs) - expected_logprobs).mean())
    expected_norms = {name: norm(gradient) for name, gradient in expected_gradients.items()}
    # The subtraction is in place, so that no third gradient has to fit in memory.
    error_norms = {name: norm(expected_gradients[name].sub_(gradient)) for name, gradient in gradients.items()}
    gradient_error, worst_parameter = worst_gradient(error_norms, expected_norms)

    tolerances = TOLERANCES[model.compute_dtype]
    passed = logprob_error <= tolerances.logprob and gradient_error <= tolerances.gradient
    detail = (
        f"log-probabilities off by {logprob_error:.1e} (at most {tolerances.logprob:.0e}), "
        f"gradient by {gradient_error:.1e} (at most {tolerances.gradient:.0e})\n"
        f"{len(samples)} sequences of {metrics['tokens/flat']} tokens in all. The worst parameter is {worst_parameter}."
    )
    advice = "The trainer does not compute this model as transformers does. Do not train it, and please report this."
    return judged(FOREST_CHECK, passed, detail, advice), ReferenceGradient(samples, gradients)


def _cross_entropy_sample(tokens: Ints) -> Sample:
    """Return a sample that trains the end of the sequence with cross-entropy.

    Unlike an RL loss, cross-entropy gives a gradient whatever the rewards were, and never clips a token.
    """
    tokens = tokens[:SEQUENCE_TOKENS]
    indices = np.arange(1, len(tokens))[-TARGET_TOKENS:]
    return Sample(tokens, targets_at(indices, temperature=1, ce_weight=1))


def _backward_in_transformers(model: LanguageModel, samples: list[Sample]) -> tuple[list[Sample], NDArray[np.float32]]:
    """Take the gradient of the mean cross-entropy one sequence at a time, with transformers' own attention and head.

    The gradient is left on the parameters. Return the samples and the log-probabilities of their targets. For an MoE,
    the samples gain the experts that were chosen, so that rounding cannot make a later pass choose others.
    """
    target_count = sum(len(sample.targets) for sample in samples)
    samples_with_routes = []
    all_logprobs = []
    model.routing.forced_routes = None
    ramet_attention = model.decoder.config._attn_implementation
    model.decoder.set_attn_implementation("eager")
    try:
        for sample in samples:
            tokens = torch.tensor(sample.token_ids, device=model.device)
            target_indices = torch.tensor(sample.targets["index"].copy(), device=model.device)
            with torch.autocast(model.device.type, model.compute_dtype, enabled=model.compute_dtype != torch.float32):
                logits = model.hf_model(input_ids=tokens[None], use_cache=False).logits[0, target_indices - 1]
            logprobs = logits.float().log_softmax(-1).gather(1, tokens[target_indices, None])[:, 0]
            routes = model.routing.last_routes_for_replay() if model.routing.layers else None
            (-logprobs.sum() / target_count).backward()
            samples_with_routes.append(replace(sample, routes=routes))
            all_logprobs.append(logprobs.detach().cpu().numpy())
    finally:
        model.decoder.set_attn_implementation(ramet_attention)
    return samples_with_routes, np.concatenate(all_logprobs)


def _backward_in_trainer(trainer: ForestTrainer, samples: list[Sample], budget: TokenBudget) -> Metrics:
    """Take the gradient of the samples' mean loss, as a training step does. All ranks must call this together."""
    batches = Packer.for_model(trainer.model, budget).for_training(samples)
    return trainer.forward_backward(batches[trainer.model.mesh.rank], LossSpec(divisors=count_members(samples)))


def _take_gradients(trainer: ForestTrainer) -> dict[str, Tensor]:
    """Move the gradients from the trained parameters to the host's memory, and return them by name."""
    gradients = {
        name: torch.zeros(weight.shape) if weight.grad is None else weight.grad.cpu()
        for name, weight in trainer.updater.parameters.items()
    }
    trainer.zero_grad()
    return gradients


class _RankComparison(NamedTuple):
    """What one rank reports of its gradient."""

    error_norms: dict[str, float]
    """The norm of the difference from the reference gradient, by parameter name."""
    grad_norm: float
    """The norm of the whole gradient, as a run would log it."""


def check_layout(
    config: TrainingConfig, reference: ReferenceGradient, dtype: torch.dtype, scratch: Path, log_stem: Path
) -> Finding:
    """Start the config's ranks, and compare their gradient with the reference from one device.

    The reference must have been taken after one `perturb_weights`, because the ranks perturb their weights too.
    Its gradients are moved to a file in `scratch`.
    """
    rank_count = config.deployment.ranks
    node_count = config.deployment.num_train_nodes
    if rank_count == 1:
        return skipped(LAYOUT_CHECK, "deployment.num_train_devices is 1")
    if node_count > 1:
        return skipped(LAYOUT_CHECK, f"it needs {node_count} nodes, but a check runs only on this one")
    if 0 < torch.cuda.device_count() < rank_count:
        return skipped(LAYOUT_CHECK, f"it needs {rank_count} devices, but this machine has {torch.cuda.device_count()}")

    model_folder = model_files.fetch(config.model.name)
    reference_file = scratch / "gradients.safetensors"
    save_file({name: gradient.contiguous() for name, gradient in reference.gradients.items()}, reference_file)
    expected_norms = {name: norm(gradient) for name, gradient in reference.gradients.items()}
    reference.gradients.clear()  # The ranks may need this memory.
    ranks = Ranks.on_this_node(rank_count, log_stem)
    try:
        results = ranks.call(_compare_on_rank, config, model_folder, reference.samples, reference_file)
    except RunError as failure:
        return Finding(LAYOUT_CHECK, "fail", str(failure))
    finally:
        ranks.close()

    gradient_error, worst_parameter = max(worst_gradient(result.error_norms, expected_norms) for result in results)
    expected_grad_norm = math.hypot(*expected_norms.values())
    norm_error = worst(abs(result.grad_norm - expected_grad_norm) / expected_grad_norm for result in results)

    tolerances = TOLERANCES[dtype]
    passed = gradient_error <= tolerances.gradient and norm_error <= tolerances.norm
    dims = plan_parallelism(rank_count, config.training_model, model_files.read_config(model_folder))
    detail = (
        f"gradient off by {gradient_error:.1e} (at most {tolerances.gradient:.0e}), "
        f"its norm by {norm_error:.1e} (at most {tolerances.norm:.0e})\n"
        f"{rank_count} ranks, dp_replicate {dims.dp_replicate}, cp {dims.cp}, ep {dims.ep}. "
        f"The worst parameter is {worst_parameter}."
    )
    advice = "This layout changes the gradient. Try ep = 1 or cp = 1, and please report this."
    return judged(LAYOUT_CHECK, passed, detail, advice)


def _compare_on_rank(
    rank: Rank, config: TrainingConfig, model_folder: Path, samples: list[Sample], reference_file: Path
) -> _RankComparison:
    """Load the model as a run would, take its gradient, and compare that with the file. This runs on every rank."""
    session_config = config.session_config()
    renderer = load_renderer(config.model.name, model_folder, config.renderer)
    spec = WorkerSpec.for_training(session_config, model_folder, renderer)
    trainer = ForestTrainer(load_language_model(rank.device, spec), session_config.trainer.optim)
    perturb_weights(trainer.model)
    _backward_in_trainer(trainer, samples, config.training.micro_batch_tokens)

    gradients = trainer.updater.gradients()
    error_norms = {}
    with safe_open(reference_file, "pt") as reference:
        for name in trainer.updater.parameters:
            difference = reference.get_tensor(name)
            if name in gradients:  # A parameter that no token reached has no gradient, which counts as zero.
                difference = difference - gather_full(gradients[name]).cpu()
            error_norms[name] = norm(difference)
    grad_norm = clip_gradient(list(gradients.values()), None, trainer.model.mesh)
    return _RankComparison(error_norms, grad_norm)


def check_custom_loss(config: CustomLossConfig, device: torch.device) -> Finding:
    """Call the user's loss on a few made-up tokens, and check that it gives a finite value and gradient for each."""
    logprobs = torch.linspace(-4.0, -0.2, 8, device=device)
    # The tokens cover ratios of exactly 1, below 1 and above 1, each with both signs of advantage.
    sampler_logprobs = logprobs + torch.tensor([0.0, 0.0, 0.1, 0.1, -0.1, -0.1, 0.0, 0.0], device=device)
    advantages = torch.tensor([1.0, -1.0] * 4, device=device)
    logprobs.requires_grad_()
    try:
        losses = build_rl_loss(config)(logprobs, sampler_logprobs, advantages).losses
    except UserError as error:
        return Finding(CUSTOM_LOSS_CHECK, "fail", str(error))
    (gradient,) = torch.autograd.grad(losses.sum(), logprobs)
    finite_count = int((losses.isfinite() & gradient.isfinite()).sum())
    detail = f"its value and gradient are finite on {finite_count} of {len(losses)} made-up tokens"
    advice = f"A step whose gradient is not finite is skipped. Fix {config.import_path}."
    return judged(CUSTOM_LOSS_CHECK, finite_count == len(losses), detail, advice)
