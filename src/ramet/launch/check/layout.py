"""The configured layout against one rank: real ranks load the model as a run would, and take the same gradient."""

import math
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ramet.errors import RunError
from ramet.launch.check.forest import Backward
from ramet.launch.check.nudge import nudge
from ramet.launch.check.report import Finding, judged, skipped
from ramet.launch.check.tolerances import TOLERANCES, norm, worst, worst_gradient
from ramet.launch.cluster.rank import Rank
from ramet.launch.cluster.ranks import Ranks
from ramet.launch.config import TrainingConfig
from ramet.launch.sharded_model import sharded_trainer
from ramet.model import files
from ramet.model.layout import plan_layout
from ramet.model.shard import gathered
from ramet.records import Sample
from ramet.train.grad_norm import clip_gradient

NAME = "layout against one rank"


def check_layout(config: TrainingConfig, alone: Backward, dtype: torch.dtype, scratch: Path, log_stem: Path) -> Finding:
    """`alone` is from the nudged model. The ranks nudge theirs alike."""
    count = config.deployment.ranks
    if count == 1:
        return skipped(NAME, "deployment.num_train_devices is 1")
    if config.deployment.num_train_nodes > 1:
        return skipped(NAME, f"it takes {config.deployment.num_train_nodes} nodes, and a check runs on this one")
    if 0 < torch.cuda.device_count() < count:
        return skipped(NAME, f"it takes {count} devices, and this machine has {torch.cuda.device_count()}")
    origin, reference = files.fetch(config.model.name), scratch / "gradients.safetensors"
    save_file({name: gradient.contiguous() for name, gradient in alone.gradients.items()}, reference)
    norms = {name: norm(gradient) for name, gradient in alone.gradients.items()}
    alone.gradients.clear()  # the ranks may need the memory
    ranks = Ranks.here(count, log_stem)
    try:
        answers = ranks.call(_compare, config, origin, alone.samples, reference)
    except RunError as failure:
        return Finding(NAME, "fail", str(failure))
    finally:
        ranks.close()

    error, name = max(worst_gradient(gaps, norms) for gaps, _ in answers)
    expected = math.hypot(*norms.values())
    norm_error, tolerances = worst(abs(found - expected) / expected for _, found in answers), TOLERANCES[dtype]
    layout = plan_layout(count, config.training_model, files.read_config(origin))
    detail = (
        f"gradient off by {error:.1e} (at most {tolerances.gradient:.0e}), "
        f"its norm by {norm_error:.1e} (at most {tolerances.norm:.0e})\n"
        f"{count} ranks, dp_replicate {layout.dp_replicate}, cp {layout.cp}, ep {layout.ep}. "
        f"The worst parameter is {name}."
    )
    advice = "This layout changes the gradient. Try ep = 1 or cp = 1, and please report this."
    return judged(NAME, error <= tolerances.gradient and norm_error <= tolerances.norm, detail, advice)


def _compare(
    rank: Rank, config: TrainingConfig, origin: Path, samples: list[Sample], reference: Path
) -> tuple[dict[str, float], float]:
    """The norm of each parameter's error, and the gradient's norm as a run would log it."""
    trainer = sharded_trainer(rank.device, config, origin)
    nudge(trainer.model)
    trainer.backward(samples)
    gradients, gaps = trainer.updater.gradients(), {}
    with safe_open(reference, "pt") as file:
        for name in trainer.parameters:
            expected = file.get_tensor(name)
            gaps[name] = norm(expected - gathered(gradients[name]).cpu() if name in gradients else expected)
    return gaps, clip_gradient(list(gradients.values()), None, trainer.model.mesh)
