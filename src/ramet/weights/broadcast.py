"""A broadcast from the trainer's first rank to some engines, in a process group apart from the trainer's own."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from ramet.web.addresses import listen, local_address_toward

TIMEOUT = timedelta(minutes=2)
"""Of one collective. Where a member has died without closing its sockets, the others wait this long."""


@dataclass(frozen=True)
class Rendezvous:
    """Where the members of a group find each other."""

    host: str
    port: int
    number: int
    """A new one for every new group."""
    size: int

    def as_strings(self) -> dict[str, str]:
        return {key: str(value) for key, value in asdict(self).items()}


def open_store(engine_host: str) -> dist.TCPStore:
    """It listens only on the interface that leads to the engines."""
    listener = listen(local_address_toward(engine_host))
    host, port, *_ = listener.getsockname()
    return dist.TCPStore(
        host, port, is_master=True, timeout=TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class BroadcastGroup:
    """Member 0 sends. All members must build it together. A failure raises `RuntimeError`, and spoils the link."""

    def __init__(self, rendezvous: Rendezvous, member: int, device: torch.device) -> None:
        self.rendezvous, self._device = rendezvous, device
        store = dist.PrefixStore(
            str(rendezvous.number), dist.TCPStore(rendezvous.host, rendezvous.port, timeout=TIMEOUT)
        )
        self._group: Any
        if device.type == "cuda":
            nccl = dist.ProcessGroupNCCL.Options()
            nccl._timeout = TIMEOUT
            with patch.dict(os.environ, TORCH_NCCL_BLOCKING_WAIT="1"):  # or a lost member would abort our process
                self._group = dist.ProcessGroupNCCL(store, member, rendezvous.size, nccl)
        else:
            gloo: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            gloo._timeout = TIMEOUT
            gloo._devices = [dist.ProcessGroupGloo.create_device(hostname=local_address_toward(rendezvous.host))]
            self._group = dist.ProcessGroupGloo(store, member, rendezvous.size, gloo)

    def send_value(self, value: Any) -> None:
        encoded = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        self._broadcast(torch.tensor([len(encoded)], device=self._device))
        self._broadcast(encoded.to(self._device))

    def receive_value(self) -> Any:
        length = self._broadcast(torch.zeros(1, dtype=torch.int64, device=self._device))
        encoded = self._broadcast(torch.empty(int(length), dtype=torch.uint8, device=self._device))
        return json.loads(encoded.cpu().numpy().tobytes())

    def send_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """No tensors end a transfer."""
        self.send_value([(name, t.shape, str(t.dtype).removeprefix("torch.")) for name, t in tensors.items()])
        for tensor in tensors.values():
            self._broadcast(tensor.to(self._device).contiguous())

    def receive_tensors(self) -> Iterator[dict[str, Tensor]]:
        while listed := self.receive_value():
            yield {
                name: self._broadcast(torch.empty(shape, dtype=getattr(torch, dtype), device=self._device))
                for name, shape, dtype in listed
            }

    def _broadcast(self, tensor: Tensor) -> Tensor:
        self._group.broadcast(tensor, 0).wait()
        return tensor
