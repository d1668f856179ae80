"""The optimizers and the learning-rate schedules agree with their formulas and with other implementations."""

import pytest
import torch
from transformers import get_cosine_schedule_with_warmup

from ramet.errors import UserError
from ramet.model import tensor_store
from ramet.train.config import MuonConfig, TrainerConfig, TrainingOptions
from ramet.train.optimizers import Muon, hidden_matrices, orthogonalise
from ramet.train.schedule import Schedule
from ramet.train.trainer import ForestTrainer
from tests import tiny
from tests.model.parallel.cases import Case
from tests.samples import random_samples
from tests.training import StepTrainer


def trainer_for(folder, **options):
    return StepTrainer(tiny.ramet_model(folder), TrainerConfig(**options))


def rates(scheduler, total_steps, peak=1.0):
    config = TrainingOptions(scheduler=scheduler).scheduler
    return [Schedule(config, peak, total_steps)(step) for step in range(1, total_steps + 1)]


@pytest.mark.parametrize("shape", [(12, 20), (20, 12), (1, 9), (3, 20, 12), (2, 3, 8, 8)])
def test_orthogonalisation_is_its_polynomial_on_the_singular_values_of_each_matrix(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values /= values.norm(dim=-1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    assert tiny.relative_error(orthogonalise(matrices), left * values[..., None, :] @ right) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (3, 48, 16)])
def test_muon_equals_torch_muon_on_each_matrix_and_adamw_on_the_rest(shape, dtype):
    torch.manual_seed(0)
    start = torch.randn(shape)
    vector = torch.randn(7)
    weight = start.clone()
    other = vector.clone()
    reference_other = vector.clone()
    references = [matrix.clone() for matrix in start.view(-1, *shape[-2:])]
    optimizers = [
        Muon({weight: None}, [other], MuonConfig(), 0.1, 0.1, dtype),
        torch.optim.Muon(references, lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([reference_other], lr=0.1, betas=(0.9, 0.95), weight_decay=0.1),
    ]
    for _ in range(4):
        weight.grad = torch.randn(shape)
        other.grad = torch.randn(7)
        if len(shape) == 3:
            weight.grad[0] = 0  # This expert got no tokens.
            weight.grad[1] *= 100  # This one got many.
        for reference, grad in zip(references, weight.grad.view(-1, *shape[-2:]), strict=True):
            reference.grad = grad.clone()
        reference_other.grad = other.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    # torch's iteration runs in bf16, which sets the tolerance.
    assert tiny.relative_error(weight - start, torch.stack(references).view(shape) - start) < 0.02
    assert tiny.relative_error(other - vector, reference_other - vector) < 1e-5


def test_muon_takes_matrices_and_experts_but_no_embedding_head_or_bias(tiny_folder):
    hf_model = tiny.hf_model(tiny_folder("gpt_oss"))
    hidden = hidden_matrices(hf_model)
    assert {name.split(".", 3)[-1] for name, weight in hf_model.named_parameters() if weight in hidden} == {
        *(f"self_attn.{letter}_proj.weight" for letter in "qkvo"),
        "mlp.router.weight",
        "mlp.experts.gate_up_proj",
        "mlp.experts.down_proj",
    }


def test_sign_sgd_equals_its_formula(model_folder):
    trainer = trainer_for(model_folder, optim={"type": "sign_sgd", "lr": 0.01, "weight_decay": 0.5})
    trainer.backward(random_samples(0))
    expected = {name: w.detach() * (1 - 0.01 * 0.5) - 0.01 * w.grad.sign() for name, w in trainer.parameters.items()}
    trainer.updater.step(0.01)
    assert all(weight.allclose(expected[name], atol=1e-7) for name, weight in trainer.parameters.items())


@pytest.mark.parametrize("kind", ["adamw", "muon", "sign_sgd"])
def test_resumed_equals_uninterrupted_and_frozen_weights_stay(tiny_folder, tmp_path, kind):
    def build():
        model = tiny.ramet_model(tiny_folder("gpt_oss"))
        model.hf_model.model.layers[0].self_attn.requires_grad_(False)
        config = TrainerConfig(optim={"type": kind, "lr": 1e-3}, scheduler={"type": "cosine", "warmup_steps": 1})
        trainer = StepTrainer(model, config)
        trainer.total_steps = 4
        return trainer

    uninterrupted = build()
    resumed = build()
    for step in (1, 2):
        uninterrupted.step(step, random_samples(step))
    tensor_store.save(tmp_path, uninterrupted.tensors())
    resumed.load(tmp_path)
    for step in (3, 4):
        assert resumed.step(step, random_samples(step)) == uninterrupted.step(step, random_samples(step))
    untrained = dict(build().model.named_parameters())
    after_resume = dict(resumed.model.named_parameters())
    for name, weight in uninterrupted.model.named_parameters():
        assert weight.equal(after_resume[name])
        has_changed = not weight.equal(untrained[name])
        assert has_changed == weight.requires_grad


@pytest.mark.parametrize(("recipe", "lr", "weight_decay"), [("rl", 1e-6, 0), ("sft", 2e-5, 0.01)])
def test_auto_follows_the_recipe(model_folder, recipe, lr, weight_decay):
    config = Case(model_folder, recipe, optim={"lr": "auto"}).config(ranks=1)
    trainer = ForestTrainer(tiny.ramet_model(model_folder), config.session_config().trainer.optim)
    (group,) = trainer.updater.optimizer.param_groups
    assert (group["lr"], group["weight_decay"]) == (lr, weight_decay)


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        ({"type": "constant"}, [1, 1, 1]),
        ({"type": "constant", "warmup_steps": 4, "min_lr": 0.2}, [0.4, 0.6, 0.8, 1, 1]),
        ({"type": "linear", "warmup_steps": 2, "decay_steps": 4}, [0.5, 1, 1, 1, 0.75, 0.5, 0.25]),
        ({"type": "linear", "warmup_steps": 0, "decay_steps": 2, "min_lr": 0.5}, [1, 1, 0.75]),
        ({"type": "linear"}, [0.1, 0.2, 0.2, 0.1]),
        ({"type": "cosine", "warmup_steps": 2, "min_lr": 0.2}, [0.6, 1, 1, 0.8, 0.4]),
        ({"type": "cosine"}, [0.1, 0.2]),
    ],
)
def test_schedules(scheduler, expected):
    assert rates(scheduler, len(expected)) == pytest.approx(expected)


def test_cosine_decay_equals_that_of_transformers():
    reference = get_cosine_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)]), 5, 40).lr_lambdas[0]
    assert rates({"type": "cosine", "warmup_steps": 5}, 40)[5:] == pytest.approx([reference(n) for n in range(5, 40)])


def test_the_scheduled_rate_is_the_one_applied(model_folder):
    trainer = trainer_for(model_folder, optim={"type": "sign_sgd", "lr": 0.1}, scheduler={"type": "linear"})
    with pytest.raises(UserError, match="max_steps"):
        trainer.step(1, random_samples(0))
    trainer.total_steps = 100
    weight = trainer.parameters["model.norm.weight"]
    assert trainer.step(3, random_samples(0)).metrics["optim/lr"] == pytest.approx(0.03)
    assert (weight - 1).abs().tolist() == pytest.approx([0.03] * len(weight), rel=1e-4)


def test_a_floor_above_the_peak_is_refused(model_folder):
    scheduler = {"type": "constant", "min_lr": 1e-3}
    with pytest.raises(ValueError, match="min_lr"):
        TrainingOptions(optim={"type": "adamw", "lr": 1e-4}, scheduler=scheduler)
    with pytest.raises(UserError, match="min_lr"):
        trainer_for(model_folder, scheduler=scheduler).step(1, random_samples(0))
