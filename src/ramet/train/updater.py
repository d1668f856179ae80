"""Applies a gradient to the weights: it computes the global norm, clips to it, and steps the optimizer.

Every weight is sharded along its first dimension, so a rank's part of it is a range of rows.
The optimizer works on those rows as plain tensors, and so needs to know nothing about sharding.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ramet.model import tensor_store
from ramet.model.language_model import LanguageModel
from ramet.model.parallel.mesh import Mesh, to_local
from ramet.train.config import OptimizerConfig
from ramet.train.optimizers import build_optimizer

STATE_PREFIX = "optim."
"""In a checkpoint, the optimizer's state has keys of the form `optim.<weight>.<slot>`."""
OFFLOAD_BATCH = 16
"""With offloading, this many weights have their state on the device at a time.

It is a count and not a size, because all ranks must step the same weights together.
"""


class Updater:
    """Owns the optimizer of one rank, and moves its state to and from checkpoints and the host's memory."""

    def __init__(self, model: LanguageModel, config: OptimizerConfig, offload: bool) -> None:
        self._model = model
        self._offload = offload
        self.parameters = {name: weight for name, weight in model.hf_model.named_parameters() if weight.requires_grad}
        self._local_rows = {name: to_local(weight).detach() for name, weight in self.parameters.items()}
        self.optimizer = build_optimizer(config, model, self._local_rows)
        self._host_buffers: dict[tuple[str, str], Tensor] = {}
        self.is_half_done = False
        """Whether an update failed after it may have changed something. Such weights must never be saved."""

    def gradients(self) -> dict[str, Tensor]:
        """Return the gradients that exist, by name. A sharded one is a `DTensor` that stands for the whole."""
        return {
            name: self._model.global_view(name, weight.grad)
            for name, weight in self.parameters.items()
            if weight.grad is not None
        }

    def clear_gradients(self) -> None:
        for weight in self.parameters.values():
            weight.grad = None

    def step(self, lr: float) -> None:
        """Update the weights from their gradients. All ranks must call this together."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        mesh = self._model.mesh
        is_sharded = mesh.dims.ranks > 1
        if is_sharded:
            # This is a barrier. No rank may change its weights while another can still fail in an earlier stage.
            mesh.all_reduce(torch.zeros((), device=mesh.device)).item()

        names = list(self.parameters)
        batch_size = OFFLOAD_BATCH if self._offload else len(names)
        versions_before = self._tensor_versions()
        try:
            for start in range(0, len(names), batch_size):
                self._step(names[start : start + batch_size])
        except BaseException:
            self.is_half_done |= is_sharded or self._tensor_versions() != versions_before
            for rows in self._local_rows.values():
                rows.grad = None
            raise

    def state(self) -> dict[str, Tensor]:
        """Return the optimizer's state under its keys in a checkpoint."""
        state = {}
        for name, rows in self._local_rows.items():
            for slot, tensor in self.optimizer.state.get(rows, {}).items():
                state[f"{STATE_PREFIX}{name}.{slot}"] = self._model.global_view(name, tensor) if tensor.ndim else tensor
        return state

    def load(self, checkpoint: Path) -> None:
        """Replace the optimizer's state by a checkpoint's. One that was saved before the first step has none."""
        self.optimizer.state.clear()
        for key, (shape, dtype) in tensor_store.shapes(checkpoint).items():
            name, _, slot = key.removeprefix(STATE_PREFIX).rpartition(".")
            if key.startswith(STATE_PREFIX) and name in self._local_rows:
                rows = self._local_rows[name]
                self.optimizer.state[rows][slot] = rows.new_empty(rows.shape if shape else (), dtype=dtype)
        state = self.state()
        if state:
            tensor_store.load_into(checkpoint, state)
        if self._offload:
            for name in self._local_rows:
                self._move_state_to_host(name)

    def _step(self, names: list[str]) -> None:
        """Step these weights only. The optimizer skips the others, which have no gradient attached."""
        for name in names:
            weight = self.parameters[name]
            rows = self._local_rows[name]
            rows.data = to_local(weight).data  # FSDP may move a shard the first time that it runs.
            rows.grad = None if weight.grad is None else to_local(weight.grad)
            if self._offload:
                self._move_state_to_device(name)
        self.optimizer.step()
        for name in names:
            self._local_rows[name].grad = None
            if self._offload:
                self._move_state_to_host(name)

    def _move_state_to_device(self, name: str) -> None:
        rows = self._local_rows[name]
        state = self.optimizer.state[rows]
        for slot, tensor in state.items():
            state[slot] = tensor.to(rows.device, copy=True, non_blocking=True)

    def _move_state_to_host(self, name: str) -> None:
        state = self.optimizer.state[self._local_rows[name]]
        for slot, tensor in state.items():
            if (name, slot) not in self._host_buffers:  # Pinned memory is slow to allocate, so it is reused.
                self._host_buffers[name, slot] = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
            state[slot] = self._host_buffers[name, slot].copy_(tensor)

    def _tensor_versions(self) -> list[tuple[int, int]]:
        """Return torch's counts of in-place changes to the weights and the state, to tell whether any has changed.

        Fused AdamW leaves the counts of the weights alone, but it adds to its `step` tensors before it changes any.
        """
        state = [tensor for slots in self.optimizer.state.values() for tensor in slots.values()]
        return [(id(tensor), tensor._version) for tensor in (*self._local_rows.values(), *state)]


def clip_gradient(grads: Sequence[Tensor], max_norm: float | None, mesh: Mesh) -> float:
    """Clip the gradient to `max_norm` in place, and return its norm before clipping.

    The norm is the one that a single process would compute, however the model is sharded.
    Nothing is clipped if `max_norm` is None or the norm is not finite.
    Every rank must call this, whether it has gradients or not.
    """
    squares = [_sum_of_squares(to_local(grad)) for grad in grads if _counts_on_this_rank(grad, mesh)]
    local_total = torch.stack([torch.zeros((), device=mesh.device), *squares]).sum()
    norm = float(mesh.all_reduce(local_total).sqrt())
    if max_norm is not None and max_norm < norm < torch.inf and grads:
        torch._foreach_mul_([to_local(grad) for grad in grads], max_norm / norm)
    return norm


def _counts_on_this_rank(grad: Tensor, mesh: Mesh) -> bool:
    """Tell whether this rank adds its piece to the norm. A piece that several ranks hold counts on the first."""
    if not isinstance(grad, DTensor):
        return mesh.rank == 0
    assert not any(placement.is_partial() for placement in grad.placements), "FSDP has reduced every gradient"
    coordinates = grad.device_mesh.get_coordinate() or ()
    for placement, coordinate in zip(grad.placements, coordinates, strict=True):
        if placement.is_replicate() and coordinate > 0:
            return False
    return True


def _sum_of_squares(grad: Tensor) -> Tensor:
    # This goes row by row, because on a CPU one fp32 sum over millions of squares loses three digits.
    return torch.linalg.vector_norm(grad, dim=-1, dtype=torch.float32).square().sum()
