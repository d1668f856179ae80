"""Mixture-of-experts (MoE) layers: running their experts, and recording or forcing their routers' choices.

In an MoE layer, a *router* picks k experts for each token and gives each a gate weight. A token's *route* is the
experts that it got in every MoE layer.

`MoERouting` finds a model's MoE layers and controls their routers. It serves *router replay*, in which the trainer uses
the experts that the sampler chose. The second half of this module is the experts function that ramet registers with
`transformers`: it runs the experts as grouped matmuls, and adds LoRA and expert parallelism. None of this has code for
any one model.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.overrides import TorchFunctionMode
from transformers.integrations.moe import ExpertsInterface

from ramet.errors import UserError
from ramet.model.config import TrainerModelConfig
from ramet.model.parallel.mesh import all_to_all

IMPLEMENTATION = "ramet"
"""The name under which `transformers` knows ramet's experts function."""
ROUTER_CHOOSES = -1
"""An entry of a forced route that leaves the choice of expert to the router."""
GROUPED_MM_ALIGNMENT = 16
"""PyTorch's grouped matmul needs each dimension of a weight to take a multiple of this many bytes."""


class MoELayer(NamedTuple):
    """The experts of one MoE layer, and the router that chooses among them."""

    name: str
    """The name of the experts' module in the Hugging Face model."""
    experts: Any
    """The module that holds the weights of all the experts, stacked along their first dimension.

    ramet sets three attributes on it: `backend` (the option `experts_backend`), `ep_group` (the process group of
    expert parallelism, or None) and `last_expert_ids` (the router's choices in the latest forward pass).
    """
    router: nn.Module


def moe_layers(hf_model: nn.Module) -> Iterator[MoELayer]:
    """Yield the model's MoE layers. Experts are recognised by the attributes that `transformers` puts on them."""
    for prefix, parent in hf_model.named_modules():
        children = dict(parent.named_children())
        for name, child in children.items():
            if not (hasattr(child, "is_transposed") and hasattr(child, "has_gate")):
                continue
            router = children.get("router", children.get("gate"))
            if router is None or getattr(child, "has_post_expert_norm", False):
                raise UserError(
                    f"ramet cannot train this model yet: its {type(parent).__name__} is a kind of "
                    "mixture-of-experts layer that ramet does not support."
                )
            yield MoELayer(f"{prefix}.{name}", child, router)


class MoERouting:
    """Controls the routers of a model's MoE layers. For a dense model it has no layers, and does nothing.

    Routes have the shape [tokens, MoE layers, k], and hold the ids of experts.
    """

    def __init__(self, hf_model: Any) -> None:
        self.layers = list(moe_layers(hf_model))
        self.fp32 = True
        """Whether the routers compute in fp32, even under autocast."""
        self.force_balanced = False
        """Whether tokens go to the experts in turn, whatever the routers say."""
        self.records_routes = False
        """Whether the sampler records its routes, for the trainer to replay."""
        self.forced_routes: Tensor | None = None
        """The routes that the next forward pass must take, or None to let the routers choose.

        They are not cleared afterwards, so a checkpointed block takes the same routes when it runs again.
        """
        for index, layer in enumerate(self.layers):
            layer.experts.config._experts_implementation = IMPLEMENTATION
            layer.experts.ep_group = None
            layer.experts.backend = "auto"
            layer.router.forward = partial(self._router_forward, index, layer.router.forward)

    def configure(self, options: TrainerModelConfig) -> None:
        """Apply the trainer's options for routers."""
        self.fp32 = options.moe_router_dtype in ("auto", "float32")
        self.force_balanced = options.force_balanced_routing
        self.records_routes = options.router_replay and bool(self.layers)

    @property
    def block_indices(self) -> list[int]:
        """The index of the decoder block that holds each MoE layer."""
        return [int(re.findall(r"\.(\d+)\.", layer.name)[0]) for layer in self.layers]

    @property
    def num_experts(self) -> int:
        """The number of experts in one layer, over all ranks."""
        return self.layers[0].experts.num_experts

    def last_routes(self) -> Tensor:
        """Return the routes that the latest forward pass took."""
        return torch.stack([layer.experts.last_expert_ids for layer in self.layers], dim=1)

    def last_routes_for_replay(self) -> NDArray[np.int16]:
        """Return the latest routes as a sample stores them. The experts are sorted, so equal routes compare equal."""
        return self.last_routes().sort().values.short().cpu().numpy()

    @torch.compiler.disable
    def _router_forward(
        self, layer_index: int, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a router's own `forward` in the configured dtype, and override its choices if they are forced."""
        device_type = hidden.device.type
        with torch.autocast(device_type, enabled=torch.is_autocast_enabled(device_type) and not self.fp32):
            if self.fp32:
                hidden = hidden.float()
            if self.forced_routes is None and not self.force_balanced:
                return forward(hidden, *args, **kwargs)
            forced_ids = None if self.forced_routes is None else self.forced_routes[:, layer_index]
            with _TopKOverride(self.num_experts, forced_ids) as override:
                output = forward(hidden, *args, **kwargs)
        router = self.layers[layer_index].router
        # A hash router looks its experts up by token id, so the sampler and the trainer agree without an override.
        is_hash_router = hasattr(router, "tid2eid")
        if override.calls != 1 and not is_hash_router:
            raise UserError(
                f"The experts of this model cannot be forced, because {type(router).__name__} does not choose them "
                "with one call of top-k. Turn off router_replay and force_balanced_routing."
            )
        return output


class _TopKOverride(TorchFunctionMode):
    """Makes `topk` over the experts return given ids. The router's own code then computes their gate weights."""

    def __init__(self, num_experts: int, forced_ids: Tensor | None) -> None:
        """Take the ids to return, as [tokens, k]. Without them, tokens go to the experts in turn."""
        super().__init__()
        self._num_experts = num_experts
        self._forced_ids = forced_ids
        self.calls = 0
        """How many calls of `topk` have been overridden."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self._num_experts,):
            return result
        self.calls += 1
        scores = args[0]
        if self._forced_ids is None:
            turns = torch.arange(result.indices.numel(), device=scores.device).view_as(result.indices)
            expert_ids = turns % self._num_experts
        else:
            expert_ids = self._forced_ids.where(self._forced_ids != ROUTER_CHOOSES, result.indices)
        return torch.return_types.topk((scores.gather(1, expert_ids), expert_ids))


@torch.compiler.disable
def _experts_forward(experts: Any, hidden: Tensor, expert_ids: Tensor, gates: Tensor) -> Tensor:
    """Return the gate-weighted sum of each token's experts [N, D], for hidden [N, D], expert_ids and gates [N, k]."""
    experts.last_expert_ids = expert_ids
    if experts.backend != "auto" and not experts.ep_group:
        return _run_transformers_backend(experts, hidden, expert_ids, gates).to(hidden.dtype)

    # Each pair of a token and one of its experts becomes a row, and the rows are sorted by expert.
    sorted_ids, order = expert_ids.flatten().sort(stable=True)
    rows = hidden[order // expert_ids.shape[1]]
    if torch.is_autocast_enabled(rows.device.type):
        rows = rows.to(torch.get_autocast_dtype(rows.device.type))
    rows_per_expert = torch.bincount(sorted_ids, minlength=experts.num_experts)

    if experts.ep_group:
        out = _run_expert_parallel(experts, rows, rows_per_expert, experts.ep_group)
    else:
        out = _run_local_experts(experts, rows, rows_per_expert)
    out = out[order.argsort()].unflatten(0, expert_ids.shape)
    return (out * gates[..., None]).sum(1).to(hidden.dtype)


def _run_expert_parallel(experts: Any, rows: Tensor, rows_per_expert: Tensor, group: ProcessGroup) -> Tensor:
    """Send each row to the rank that holds its expert, run the experts there, and bring the results back."""
    send_counts = rows_per_expert.view(group.size(), -1)  # The shape is [ranks, experts of one rank].
    receive_counts = all_to_all(send_counts, group)
    send_sizes = send_counts.sum(1).tolist()
    receive_sizes = receive_counts.sum(1).tolist()
    received = all_to_all(rows, group, send_sizes, receive_sizes)

    # The rows arrive sorted by rank and then by expert, and must be sorted by expert alone.
    local_ids = torch.arange(send_counts.shape[1], device=rows.device).repeat(group.size())
    order = local_ids.repeat_interleave(receive_counts.flatten()).argsort(stable=True)
    out = _run_local_experts(experts, received[order], receive_counts.sum(0))
    return all_to_all(out[order.argsort()], group, receive_sizes, send_sizes)


def _run_local_experts(experts: Any, rows: Tensor, rows_per_expert: Tensor) -> Tensor:
    """Run this rank's experts on rows that are sorted by expert.

    Every weight gets a gradient even if there are no rows, since all ranks must reduce the same gradients.
    """
    if experts.backend != "auto" and len(rows):
        local_ids = torch.arange(len(rows_per_expert), device=rows.device)
        expert_ids = local_ids.repeat_interleave(rows_per_expert, output_size=len(rows))
        return _run_transformers_backend(experts, rows, expert_ids[:, None], rows.new_ones(len(rows), 1))
    if experts.has_gate:
        activations = experts._apply_gate(_project(experts, "gate_up_proj", rows, rows_per_expert))
    else:
        activations = experts.act_fn(_project(experts, "up_proj", rows, rows_per_expert))
    return _project(experts, "down_proj", activations, rows_per_expert)


def _run_transformers_backend(experts: Any, hidden: Tensor, expert_ids: Tensor, gates: Tensor) -> Tensor:
    """Run the experts on one of the backends of `transformers`.

    Those know nothing of autocast or of ranks. So they get a shallow copy of the module, whose weights are in the
    compute dtype and whose number of experts is this rank's.
    """
    device_type = hidden.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else hidden.dtype
    weights = {name: weight.to(dtype) for name, weight in experts._parameters.items()}
    local_experts = object.__new__(type(experts))
    vars(local_experts).update(vars(experts), _parameters=weights, num_experts=len(experts.down_proj))
    return ExpertsInterface()[experts.backend](local_experts, hidden.to(dtype), expert_ids, gates)


def _project(experts: Any, name: str, rows: Tensor, rows_per_expert: Tensor) -> Tensor:
    """Apply each expert's linear layer `name` to that expert's rows, with its LoRA adapter and its bias."""
    weight = getattr(experts, name)
    out = _grouped_matmul(rows, weight if experts.is_transposed else weight.mT, rows_per_expert)
    lora_a = getattr(experts, f"{name}_lora_A", None)
    if lora_a is not None:
        lora_b = getattr(experts, f"{name}_lora_B")
        low_rank = _grouped_matmul(rows, lora_a.mT, rows_per_expert)
        lora_out = _grouped_matmul(low_rank, lora_b.mT, rows_per_expert)
        out = out.add(lora_out, alpha=getattr(experts, f"{name}_lora_scale"))
    if experts.has_bias:
        bias = getattr(experts, f"{name}_bias")
        out = out + bias.repeat_interleave(rows_per_expert, dim=0).to(out.dtype)
    return out


def _grouped_matmul(rows: Tensor, weights: Tensor, rows_per_expert: Tensor) -> Tensor:
    """Multiply each expert's run of `rows` [R, in] by its matrix in `weights` [experts, in, out]."""
    weights = weights.to(rows.dtype)
    is_aligned = all(size * rows.element_size() % GROUPED_MM_ALIGNMENT == 0 for size in weights.shape[1:])
    if is_aligned and len(rows) and rows.device.type in ("cpu", "cuda"):
        offsets = rows_per_expert.cumsum(0, dtype=torch.int32)
        return nn.functional.grouped_mm(rows.contiguous(), weights, offs=offsets)
    groups = rows.split(rows_per_expert.tolist())
    return torch.cat([group @ weight for group, weight in zip(groups, weights, strict=True)])


ExpertsInterface.register(IMPLEMENTATION, _experts_forward)
