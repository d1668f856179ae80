"""The optimizer, on this rank's rows of each weight as plain tensors: so it need not know of meshes.

The norm that one process would compute on the whole model and batch, and clipping to it.

There is no flag for the layout: each gradient's own placements say how it counts.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ramet.model import tensor_store
from ramet.model.language_model import LanguageModel
from ramet.model.parallel.mesh import Mesh, to_local
from ramet.train.config import Objective, OptimizerConfig
from ramet.train.optimizers import build_optimizer

OFFLOAD_BATCH = 16
"""Weights whose state is on the device at a time. A count and not a size, as it must be the same on all ranks."""


class Updater:
    def __init__(self, model: LanguageModel, config: OptimizerConfig, objective: Objective, offload: bool) -> None:
        self._model, self._offload = model, offload
        self.parameters = {name: weight for name, weight in model.hf_model.named_parameters() if weight.requires_grad}
        self._rows = {name: to_local(weight).detach() for name, weight in self.parameters.items()}
        self.optimizer = build_optimizer(config, objective, model, self._rows)
        self._host_buffers: dict[tuple[str, str], Tensor] = {}
        self.is_half_done = False
        """Whether an update failed after it had changed something, on this rank or perhaps on another."""

    def gradients(self) -> dict[str, Tensor]:
        """Each as a view of the whole gradient."""
        weights = self.parameters.items()
        return {name: self._model.global_view(name, weight.grad) for name, weight in weights if weight.grad is not None}

    def step(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        names = list(self.parameters)
        size = OFFLOAD_BATCH if self._offload else len(names)
        mesh = self._model.mesh
        is_alone = mesh.dims.ranks == 1
        if not is_alone:
            # No rank may change its weights while another can still fail in the backward pass or in clipping.
            mesh.all_reduce(torch.zeros((), device=mesh.device)).item()
        before = self._versions()
        try:
            for start in range(0, len(names), size):
                self._step(names[start : start + size])
        except BaseException:
            self.is_half_done = not is_alone or self._versions() != before
            for rows in self._rows.values():
                rows.grad = None
            raise

    def clear_gradients(self) -> None:
        for weight in self.parameters.values():
            weight.grad = None

    def state(self) -> dict[str, Tensor]:
        """Under its keys in a checkpoint."""
        return {
            f"optim.{name}.{slot}": self._model.global_view(name, tensor) if tensor.ndim else tensor
            for name, rows in self._rows.items()
            for slot, tensor in self.optimizer.state.get(rows, {}).items()
        }

    def load(self, checkpoint: Path) -> None:
        for key, (shape, dtype) in tensor_store.shapes(checkpoint).items():
            name, _, slot = key.removeprefix("optim.").rpartition(".")
            if key.startswith("optim.") and (rows := self._rows.get(name)) is not None:
                self.optimizer.state[rows][slot] = rows.new_empty(rows.shape if shape else (), dtype=dtype)
        if state := self.state():
            tensor_store.load_into(checkpoint, state)
        for name in self._rows:
            self._stow(name)

    def _versions(self) -> list[tuple[int, int]]:
        """Identify the weights and the state by torch's counts of in-place changes.

        Fused AdamW leaves the counts of the weights alone, but it adds to `step` before it changes any of them.
        """
        state = [tensor for slots in self.optimizer.state.values() for tensor in slots.values()]
        return [(id(tensor), tensor._version) for tensor in (*self._rows.values(), *state)]

    def _step(self, names: list[str]) -> None:
        for name in names:
            weight, rows = self.parameters[name], self._rows[name]
            rows.data = to_local(weight).data  # FSDP may move a shard when it first runs
            rows.grad = None if weight.grad is None else to_local(weight.grad)
            if self._offload:
                state = self.optimizer.state[rows]
                state |= {slot: tensor.to(rows.device, copy=True, non_blocking=True) for slot, tensor in state.items()}
        self.optimizer.step()
        for name in names:
            self._rows[name].grad = None
            self._stow(name)

    def _stow(self, name: str) -> None:
        """Move a weight's state to its host buffers, which are allocated once."""
        state = self.optimizer.state[self._rows[name]] if self._offload else {}
        for slot, tensor in state.items():
            if (name, slot) not in self._host_buffers:
                self._host_buffers[name, slot] = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
            state[slot] = self._host_buffers[name, slot].copy_(tensor)


def clip_gradient(grads: Sequence[Tensor], max_norm: float | None, mesh: Mesh) -> float:
    """Clip to `max_norm`, unless that is None or the norm is not finite. Returns the norm before clipping.

    Every rank must call this, whether it has gradients or not.
    """
    squares = [_squares(to_local(grad)) for grad in grads if _counts_here(grad, mesh)]
    norm = float(mesh.all_reduce(torch.stack([torch.zeros((), device=mesh.device), *squares]).sum()).sqrt())
    if max_norm is not None and max_norm < norm < torch.inf and grads:
        torch._foreach_mul_([to_local(grad) for grad in grads], max_norm / norm)
    return norm


def _counts_here(grad: Tensor, mesh: Mesh) -> bool:
    """A piece that several ranks hold counts on the first of them."""
    if not isinstance(grad, DTensor):
        return mesh.rank == 0
    assert not any(placement.is_partial() for placement in grad.placements), "FSDP has reduced every gradient"
    places = zip(grad.placements, grad.device_mesh.get_coordinate() or (), strict=True)
    return not any(placement.is_replicate() and place for placement, place in places)


def _squares(grad: Tensor) -> Tensor:
    # Row by row: on a CPU, one fp32 sum over millions of squares loses three digits.
    return torch.linalg.vector_norm(grad, dim=-1, dtype=torch.float32).square().sum()
