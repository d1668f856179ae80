"""A trainer's part of a checkpoint, written from a copy while it trains on. On several ranks, all call it together."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from ramet.errors import is_out_of_memory
from ramet.files.durable import checksum, fsync_path
from ramet.model import model_files, tensor_store
from ramet.model.parallel.mesh import to_local
from ramet.system.host_memory import free_host_memory
from ramet.train.trainer import ForestTrainer

Written = dict[str, int] | OSError
"""The checksums of this rank's files, or why there are none. A failure is not raised, so the ranks stay in step."""


def checksums_of(ranks: list[Written]) -> dict[str, int]:
    """Raises the first failure."""
    checksums = {}
    for written in ranks:
        if isinstance(written, Exception):
            raise written
        checksums.update(written)
    return checksums


class CheckpointWriter:
    def __init__(self, trainer: ForestTrainer, describe: Callable[[Path], None], ranks_here: int = 1) -> None:
        """`describe` writes the model's config and tokenizer. `ranks_here` share this machine's memory."""
        self._trainer, self._describe, self._ranks_here = trainer, describe, ranks_here
        self._rank, sharded = trainer.model.mesh.rank, trainer.model.mesh.dims.ranks > 1
        self._group = dist.new_group(backend="gloo") if sharded else None  # training's own would interleave with it
        self.written: Future[Written] = Future()

    def begin(self, folder: Path, in_background: bool, describing_rank: int = 0) -> None:
        """Returns once the weights may change. Without the memory for a copy, that is when they are written."""
        tensors = self._trainer.tensors()
        failure = self._description(folder) if self._rank == describing_rank else None
        copy = self._copy_if_it_fits(tensors) if in_background else None
        if copy is not None:
            thread = ThreadPoolExecutor(1, "checkpoint")
            self.written = thread.submit(self._write, folder, copy, failure)
            thread.shutdown(wait=False)
        else:
            self.written = Future()
            self.written.set_result(self._write(folder, tensors, failure))

    def _copy_if_it_fits(self, tensors: dict[str, Tensor]) -> dict[str, Tensor] | None:
        size = sum(to_local(tensor).nbytes for tensor in tensors.values())
        if 2 * size * self._ranks_here >= free_host_memory():
            return None
        try:
            return tensor_store.host_copy(tensors)
        except Exception as error:  # A limit on the address space does not show in the free memory.
            if not is_out_of_memory(error):
                raise
            return None

    def _description(self, folder: Path) -> OSError | None:
        try:
            self._describe(folder / model_files.METADATA_FOLDER)
        except Exception as error:  # tokenizers and safetensors have their own kinds for a full disk
            return OSError(str(error))
        return None

    def _write(self, folder: Path, tensors: dict[str, Tensor], failure: OSError | None) -> Written:
        try:
            tensor_store.save(folder, tensors, self._group)
            own = tensor_store.rank_files(folder, self._rank)
            for file in own:  # here, as the launcher cannot flush another machine's cache
                fsync_path(file)
            return failure or {str(file.relative_to(folder)): checksum(file) for file in own}
        except OSError as error:
            return OSError(str(error))
