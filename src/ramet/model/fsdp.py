"""Sharding a model's weights over the trainer's ranks, with PyTorch's FSDP2.

Each rank holds a range of rows of every weight. FSDP all-gathers the weights of one decoder block at a time to compute
with them, and reduce-scatters their gradients. Under expert parallelism, the experts are first split over the `ep`
ranks, and FSDP shards only each rank's own experts further.
"""

import torch
from torch import nn
from torch.distributed import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from ramet.model.blocks import decoder_blocks
from ramet.model.language_model import LanguageModel
from ramet.model.moe import MoELayer
from ramet.model.parallel.mesh import Mesh, Shard


def shard_model(model: LanguageModel, mesh: Mesh) -> None:
    """Shard a model that is still on the meta device. The caller then allocates and fills each rank's rows."""
    model.mesh = mesh
    model.shards = {name: Shard(weight.shape, mesh.dense) for name, weight in model.hf_model.named_parameters()}
    if mesh.ep_group:
        for layer in model.routing.layers:
            _shard_experts(model, layer, mesh)
    if model.routing.fp32 and model.compute_dtype != torch.float32:
        # An FSDP unit is gathered in one dtype, so an fp32 router must be a unit of its own.
        for layer in model.routing.layers:
            _fully_shard(layer.router, mesh.dense, torch.float32)
    for block in decoder_blocks(model.hf_model).values():
        _fully_shard(block, mesh.dense, model.compute_dtype)
    # The embedding and the head both belong to the root's unit, so they stay one weight if they are tied.
    _fully_shard(model, mesh.dense, model.compute_dtype)


def _shard_experts(model: LanguageModel, layer: MoELayer, mesh: Mesh) -> None:
    """Cut a layer's experts down to this rank's, and shard those over the ranks that hold the same ones."""
    for name, weight in list(layer.experts.named_parameters()):
        model.shards[f"{layer.name}.{name}"] = Shard(weight.shape, mesh.experts)
        local_experts = weight.new_empty(len(weight) // mesh.dims.ep, *weight.shape[1:])
        layer.experts.register_parameter(name, nn.Parameter(local_experts, weight.requires_grad))
    layer.experts.ep_group = mesh.ep_group
    _fully_shard(layer.experts, mesh.experts["replicate", "shard"], model.compute_dtype)


def _fully_shard(module: nn.Module, device_mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """Make a module one FSDP unit, on a mesh with the dimensions "replicate" and "shard"."""
    if device_mesh.size(0) == 1:
        device_mesh = device_mesh["shard"]
    # Weights are gathered in the compute dtype. If autocast had to cast them, every rank would keep that whole copy
    # for the backward pass.
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    sharded = fully_shard(module, mesh=device_mesh, mp_policy=precision)
    # The loss is normalised over the whole step, so the ranks' gradients are summed and not averaged. That also leaves
    # no divisor that could differ between the experts and the other weights.
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)
