"""Broadcasting weights from the trainer's first rank to the engines, with gloo on a CPU and NCCL on GPUs.

The sender and the engines form a process group of their own, apart from the trainer's. So an engine that fails does not
break the trainer, and a new group can be formed when engines come or go. The members find each other through a TCP
store that the sender hosts.
"""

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
"""The limit on one collective. If a member dies without closing its sockets, the others wait this long."""
SENDER_RANK = 0
"""The trainer's rank in a broadcast group. The engines have the ranks from 1 on."""


@dataclass(frozen=True)
class Rendezvous:
    """Where the members of one broadcast group find each other: the sender's TCP store."""

    host: str
    port: int
    number: int
    """Each new group has a new number, so that it does not read an old group's keys in the store."""
    size: int
    """The number of members, including the sender."""

    def as_strings(self) -> dict[str, str]:
        """Return the fields as an engine's `/collective_rpc` route takes them."""
        return {key: str(value) for key, value in asdict(self).items()}


def open_store(engine_host: str) -> dist.TCPStore:
    """Start the sender's TCP store on a free port. It listens only on the interface that leads to the engines."""
    listener = listen(local_address_toward(engine_host))
    host, port, *_ = listener.getsockname()
    return dist.TCPStore(
        host, port, is_master=True, timeout=TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class BroadcastGroup:
    """One member's end of a broadcast group. All the members must build theirs at the same time.

    The sender calls the `send` methods, and every engine calls the matching `receive` methods. A failure raises
    `RuntimeError`, after which the group cannot be used again.
    """

    def __init__(self, rendezvous: Rendezvous, rank: int, device: torch.device) -> None:
        self.rendezvous = rendezvous
        self._device = device
        tcp_store = dist.TCPStore(rendezvous.host, rendezvous.port, timeout=TIMEOUT)
        store = dist.PrefixStore(str(rendezvous.number), tcp_store)
        self._group: Any
        if device.type == "cuda":
            nccl_options = dist.ProcessGroupNCCL.Options()
            nccl_options._timeout = TIMEOUT
            # Without blocking waits, NCCL would abort this whole process when another member is lost.
            with patch.dict(os.environ, TORCH_NCCL_BLOCKING_WAIT="1"):
                self._group = dist.ProcessGroupNCCL(store, rank, rendezvous.size, nccl_options)
        else:
            gloo_options: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            gloo_options._timeout = TIMEOUT
            address = local_address_toward(rendezvous.host)
            gloo_options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
            self._group = dist.ProcessGroupGloo(store, rank, rendezvous.size, gloo_options)

    def send_json(self, value: Any) -> None:
        """Send a value that JSON can encode."""
        encoded = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        self._broadcast(torch.tensor([len(encoded)], device=self._device))
        self._broadcast(encoded.to(self._device))

    def receive_json(self) -> Any:
        """Return the value that the sender passed to `send_json`."""
        length = self._broadcast(torch.zeros(1, dtype=torch.int64, device=self._device))
        encoded = self._broadcast(torch.empty(int(length), dtype=torch.uint8, device=self._device))
        return json.loads(encoded.cpu().numpy().tobytes())

    def send_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Send one batch of named tensors. An empty batch marks the end of the transfer."""
        header = [(name, tensor.shape, str(tensor.dtype).removeprefix("torch.")) for name, tensor in tensors.items()]
        self.send_json(header)
        for tensor in tensors.values():
            self._broadcast(tensor.to(self._device).contiguous())

    def receive_tensors(self) -> Iterator[dict[str, Tensor]]:
        """Yield each batch that the sender passes to `send_tensors`, up to the end of the transfer."""
        while header := self.receive_json():
            yield {
                name: self._broadcast(torch.empty(shape, dtype=getattr(torch, dtype), device=self._device))
                for name, shape, dtype in header
            }

    def _broadcast(self, tensor: Tensor) -> Tensor:
        """Send the tensor if this is the sender, and otherwise fill it with what the sender sends."""
        self._group.broadcast(tensor, SENDER_RANK).wait()
        return tensor
