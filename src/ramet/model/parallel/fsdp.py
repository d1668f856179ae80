"""Sharding a model over the mesh, with FSDP2. Under expert parallelism a rank keeps only its own experts first."""

import torch
from torch import nn
from torch.distributed import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from ramet.model.blocks import decoder_blocks
from ramet.model.language_model import LanguageModel
from ramet.model.parallel.mesh import Mesh, Shard


def shard_model(model: LanguageModel, mesh: Mesh) -> None:
    """For a model on the meta device."""
    model.mesh = mesh
    model.shards = {name: Shard(weight.shape, mesh.dense) for name, weight in model.hf_model.named_parameters()}
    if mesh.ep_group:
        for layer in model.routing.layers:
            for name, weight in list(layer.experts.named_parameters()):
                model.shards[f"{layer.name}.{name}"] = Shard(weight.shape, mesh.experts)
                own = weight.new_empty(len(weight) // mesh.dims.ep, *weight.shape[1:])
                layer.experts.register_parameter(name, nn.Parameter(own, weight.requires_grad))
            layer.experts.ep_group = mesh.ep_group
            _shard(layer.experts, mesh.experts["replicate", "shard"], model.compute_dtype)
    if model.routing.fp32 and model.compute_dtype != torch.float32:
        for layer in model.routing.layers:
            _shard(layer.router, mesh.dense, torch.float32)
    # The embedding and the head stay with the root, and so stay one weight where they are tied.
    for module in (*decoder_blocks(model.hf_model).values(), model):
        _shard(module, mesh.dense, model.compute_dtype)


def _shard(module: nn.Module, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    # Gathered in the compute dtype: a copy that autocast made would be kept for the backward pass, on every rank.
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    sharded = fully_shard(module, mesh=mesh if mesh.size(0) > 1 else mesh["shard"], mp_policy=precision)
    # The loss is already over the whole step's count of tokens, so gradients are summed and never averaged. That also
    # leaves no divisor that could differ between experts and the rest.
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)
