"""A model's mixture-of-experts layers: finding them, and reading or forcing the experts that their routers choose."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ramet.errors import UserError
from ramet.model.config import Objective, TrainerModelConfig
from ramet.model.experts import IMPLEMENTATION

FREE = -1
"""In a forced route: the router chooses."""


class MoELayer(NamedTuple):
    name: str
    """Of the experts."""
    experts: Any
    router: nn.Module


def moe_layers(stock: nn.Module) -> Iterator[MoELayer]:
    """Wherever they are in the model. Experts are known by what transformers' experts interface puts on them."""
    for prefix, block in stock.named_modules():
        children = dict(block.named_children())
        for name, child in children.items():
            if hasattr(child, "is_transposed") and hasattr(child, "has_gate"):
                router = children.get("router", children.get("gate"))
                if router is None or getattr(child, "has_post_expert_norm", False):
                    raise UserError(f"ramet cannot train this model yet: its {type(block).__name__} is of a new kind.")
                yield MoELayer(f"{prefix}.{name}", child, router)


class Routing:
    """Routes are [N, layers, k]: the experts of each token."""

    def __init__(self, stock: Any) -> None:
        self.layers = list(moe_layers(stock))
        self.fp32 = True
        self.balanced = False
        self.recorded = False
        """Whether the sampler records its routes, for the trainer to replay."""
        self.forced: Tensor | None = None
        """It holds until the next forward pass, so a block that is computed again takes the same route."""
        for number, layer in enumerate(self.layers):
            layer.experts.config._experts_implementation, layer.experts.ep_group = IMPLEMENTATION, None
            layer.experts.backend = "auto"
            layer.router.forward = partial(self._route, number, layer.router.forward)

    def configure(self, options: TrainerModelConfig, objective: Objective) -> None:
        self.fp32 = objective == "rl" if options.moe_router_dtype == "auto" else options.moe_router_dtype == "float32"
        self.balanced = options.force_balanced_routing
        self.recorded = options.router_replay and objective == "rl" and bool(self.layers)

    @property
    def block_numbers(self) -> list[int]:
        """Of the blocks that have experts."""
        return [int(re.findall(r"\.(\d+)\.", layer.name)[0]) for layer in self.layers]

    @property
    def experts(self) -> int:
        return self.layers[0].experts.num_experts

    def taken(self) -> Tensor:
        """The routes of the latest forward pass."""
        return torch.stack([layer.experts.chosen for layer in self.layers], dim=1)

    def recording(self) -> NDArray[np.int16]:
        """Those routes as a sample holds them: sorted, so that equal ones compare equal."""
        return self.taken().sort().values.short().cpu().numpy()

    @torch.compiler.disable
    def _route(self, layer: int, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        device = hidden.device.type
        with torch.autocast(device, enabled=torch.is_autocast_enabled(device) and not self.fp32):
            hidden = hidden.float() if self.fp32 else hidden
            if self.forced is None and not self.balanced:
                return forward(hidden, *args, **kwargs)
            with _Steering(self.experts, None if self.forced is None else self.forced[:, layer]) as steering:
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
            chosen = self._route.where(self._route != FREE, result.indices)
        return torch.return_types.topk((args[0].gather(1, chosen), chosen))
