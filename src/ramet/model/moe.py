"""The one experts function that transformers calls: grouped products, with LoRA and expert parallelism.

A model's mixture-of-experts layers: finding them, and reading or forcing the experts that their routers choose.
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


@torch.compiler.disable
def _experts(experts: Any, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
    """hidden [N, D], chosen and gates [N, k] -> [N, D]"""
    experts.chosen = chosen
    if experts.backend != "auto" and not experts.ep_group:
        return _by_transformers(experts, hidden, chosen, gates).to(hidden.dtype)
    ids, order = chosen.flatten().sort(stable=True)
    rows = hidden[order // chosen.shape[1]]
    if torch.is_autocast_enabled(rows.device.type):
        rows = rows.to(torch.get_autocast_dtype(rows.device.type))
    counts = torch.bincount(ids, minlength=experts.num_experts)
    if experts.ep_group:
        out = _through_their_ranks(experts, rows, counts, experts.ep_group)
    else:
        out = _through_own_experts(experts, rows, counts)
    return (out[order.argsort()].unflatten(0, chosen.shape) * gates[..., None]).sum(1).to(hidden.dtype)


def _through_their_ranks(experts: Any, rows: Tensor, counts: Tensor, group: ProcessGroup) -> Tensor:
    sent = counts.view(group.size(), -1)  # [ranks, a rank's experts]
    received = all_to_all(sent, group)
    sizes = sent.sum(1).tolist(), received.sum(1).tolist()
    arrived = all_to_all(rows, group, *sizes)
    # They arrive by rank and then by expert.
    own_ids = torch.arange(sent.shape[1], device=rows.device).repeat(group.size())
    order = own_ids.repeat_interleave(received.flatten()).argsort(stable=True)
    out = _through_own_experts(experts, arrived[order], received.sum(0))
    return all_to_all(out[order.argsort()], group, *sizes[::-1])


def _through_own_experts(experts: Any, rows: Tensor, counts: Tensor) -> Tensor:
    """`rows` are sorted by expert. Even with none, every weight gets a gradient, so all ranks reduce the same ones."""
    if experts.backend != "auto" and len(rows):
        ids = torch.arange(len(counts), device=rows.device).repeat_interleave(counts, output_size=len(rows))
        return _by_transformers(experts, rows, ids[:, None], rows.new_ones(len(rows), 1))
    if experts.has_gate:
        inner = experts._apply_gate(_project(experts, "gate_up_proj", rows, counts))
    else:
        inner = experts.act_fn(_project(experts, "up_proj", rows, counts))
    return _project(experts, "down_proj", inner, counts)


def _by_transformers(experts: Any, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
    """Its kernels know neither autocast nor ranks, so they are shown this rank's experts in the compute dtype."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    weights = {name: weight.to(dtype) for name, weight in experts._parameters.items()}
    own = object.__new__(type(experts))
    vars(own).update(vars(experts), _parameters=weights, num_experts=len(experts.down_proj))
    return ExpertsInterface()[experts.backend](own, hidden.to(dtype), chosen, gates)


def _project(experts: Any, name: str, rows: Tensor, counts: Tensor) -> Tensor:
    weight = getattr(experts, name)
    out = _grouped_product(rows, weight if experts.is_transposed else weight.mT, counts)
    if (factor := getattr(experts, f"{name}_lora_A", None)) is not None:
        low_rank = _grouped_product(rows, factor.mT, counts)
        change = _grouped_product(low_rank, getattr(experts, f"{name}_lora_B").mT, counts)
        out = out.add(change, alpha=getattr(experts, f"{name}_lora_scale"))
    if experts.has_bias:
        out = out + getattr(experts, f"{name}_bias").repeat_interleave(counts, dim=0).to(out.dtype)
    return out


def _grouped_product(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """rows [R, I], weights [E, I, O], counts [E] -> [R, O]"""
    weights = weights.to(rows.dtype)
    aligned = all(size * rows.element_size() % 16 == 0 for size in weights.shape[1:])  # the kernel's condition
    if aligned and len(rows) and rows.device.type in ("cpu", "cuda"):
        return nn.functional.grouped_mm(rows.contiguous(), weights, offs=counts.cumsum(0, dtype=torch.int32))
    return torch.cat([part @ weight for part, weight in zip(rows.split(counts.tolist()), weights, strict=True)])


ExpertsInterface.register(IMPLEMENTATION, _experts)


ROUTER_CHOOSES = -1
"""In a forced route: the router chooses."""


class MoELayer(NamedTuple):
    name: str
    """Of the experts."""
    experts: Any
    router: nn.Module


def moe_layers(hf_model: nn.Module) -> Iterator[MoELayer]:
    """Wherever they are in the model. Experts are known by what transformers' experts interface puts on them."""
    for prefix, block in hf_model.named_modules():
        children = dict(block.named_children())
        for name, child in children.items():
            if hasattr(child, "is_transposed") and hasattr(child, "has_gate"):
                router = children.get("router", children.get("gate"))
                if router is None or getattr(child, "has_post_expert_norm", False):
                    raise UserError(f"ramet cannot train this model yet: its {type(block).__name__} is of a new kind.")
                yield MoELayer(f"{prefix}.{name}", child, router)


class MoERouting:
    """Routes are [N, layers, k]: the experts of each token."""

    def __init__(self, hf_model: Any) -> None:
        self.layers = list(moe_layers(hf_model))
        self.fp32 = True
        self.force_balanced = False
        self.records_routes = False
        """Whether the sampler records its routes, for the trainer to replay."""
        self.forced_routes: Tensor | None = None
        """It holds until the next forward pass, so a block that is computed again takes the same route."""
        for number, layer in enumerate(self.layers):
            layer.experts.config._experts_implementation, layer.experts.ep_group = IMPLEMENTATION, None
            layer.experts.backend = "auto"
            layer.router.forward = partial(self._route, number, layer.router.forward)

    def configure(self, options: TrainerModelConfig) -> None:
        self.fp32 = options.moe_router_dtype in ("auto", "float32")
        self.force_balanced = options.force_balanced_routing
        self.records_routes = options.router_replay and bool(self.layers)

    @property
    def block_indices(self) -> list[int]:
        """Of the blocks that have experts."""
        return [int(re.findall(r"\.(\d+)\.", layer.name)[0]) for layer in self.layers]

    @property
    def num_experts(self) -> int:
        return self.layers[0].experts.num_experts

    def last_routes(self) -> Tensor:
        """The routes of the latest forward pass."""
        return torch.stack([layer.experts.chosen for layer in self.layers], dim=1)

    def last_routes_for_replay(self) -> NDArray[np.int16]:
        """Those routes as a sample holds them: sorted, so that equal ones compare equal."""
        return self.last_routes().sort().values.short().cpu().numpy()

    @torch.compiler.disable
    def _route(self, layer: int, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        device = hidden.device.type
        with torch.autocast(device, enabled=torch.is_autocast_enabled(device) and not self.fp32):
            hidden = hidden.float() if self.fp32 else hidden
            if self.forced_routes is None and not self.force_balanced:
                return forward(hidden, *args, **kwargs)
            with _Steering(
                self.num_experts, None if self.forced_routes is None else self.forced_routes[:, layer]
            ) as steering:
                output = forward(hidden, *args, **kwargs)
        by_token_id = hasattr(self.layers[layer].router, "tid2eid")  # a table, on which all agree without steering
        if steering.choices != 1 and not by_token_id:
            kind = type(self.layers[layer].router).__name__
            raise UserError(f"The routes of this model cannot be forced: {kind} does not choose by one top-k.")
        return output


class _Steering(TorchFunctionMode):
    """Answers the router's top-k with given experts, so its own code, whatever that is, gives their gate weights."""

    def __init__(self, experts: int, route: Tensor | None) -> None:
        """Without a route, the experts take turns."""
        super().__init__()
        self._experts, self._route, self.choices = experts, route, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self._experts,):
            return result
        self.choices += 1
        if self._route is None:
            chosen = torch.arange(result.indices.numel(), device=args[0].device).view_as(result.indices) % self._experts
        else:
            chosen = self._route.where(self._route != ROUTER_CHOOSES, result.indices)
        return torch.return_types.topk((args[0].gather(1, chosen), chosen))
