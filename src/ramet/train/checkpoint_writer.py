"""Writes one rank's part of a checkpoint: its shards of the weights and of the optimizer's state.

Where the host has the memory, the tensors are copied first and written by a thread, so that training goes on meanwhile.
`checkpoint/` adds the checksums and gives the finished folder its name.
"""

from collections.abc import Callable, Iterable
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

WriteResult = dict[str, int] | OSError
"""The checksums of a rank's files, or the reason why they could not be written.

The failure is returned and not raised, so that the ranks stay in step and can try another save.
"""


class CheckpointWriter:
    """Saves a trainer's tensors. On several ranks, all must create it and call it together."""

    def __init__(self, trainer: ForestTrainer, write_metadata: Callable[[Path], None], ranks_on_node: int = 1) -> None:
        """`write_metadata` writes the model's config and tokenizer. `ranks_on_node` share this machine's memory."""
        self._trainer = trainer
        self._write_metadata = write_metadata
        self._ranks_on_node = ranks_on_node
        self._rank = trainer.model.mesh.rank
        # The writing thread needs a process group of its own, or its collectives would interleave with training's.
        self._group = dist.new_group(backend="gloo") if trainer.model.mesh.dims.ranks > 1 else None

    def begin(self, folder: Path, in_background: bool, metadata_rank: int = 0) -> Future[WriteResult]:
        """Start a save, and return as soon as the weights may change again. The future ends with the writing."""
        tensors = self._trainer.tensors()
        failure = self._try_to_write_metadata(folder) if self._rank == metadata_rank else None
        copy = self._copy_if_it_fits(tensors) if in_background else None
        if copy is None:
            written: Future[WriteResult] = Future()
            written.set_result(self._write(folder, tensors, failure))
            return written
        thread = ThreadPoolExecutor(1, "checkpoint")
        written = thread.submit(self._write, folder, copy, failure)
        thread.shutdown(wait=False)
        return written

    def _try_to_write_metadata(self, folder: Path) -> OSError | None:
        try:
            self._write_metadata(folder / model_files.METADATA_FOLDER)
        except Exception as error:  # tokenizers and safetensors raise their own types of error for a full disk.
            return OSError(str(error))
        return None

    def _copy_if_it_fits(self, tensors: dict[str, Tensor]) -> dict[str, Tensor] | None:
        size = sum(to_local(tensor).nbytes for tensor in tensors.values())
        if 2 * size * self._ranks_on_node >= free_host_memory():
            return None
        try:
            return tensor_store.host_copy(tensors)
        except Exception as error:  # A limit on the address space does not show in the free memory.
            if not is_out_of_memory(error):
                raise
            return None

    def _write(self, folder: Path, tensors: dict[str, Tensor], earlier_failure: OSError | None) -> WriteResult:
        try:
            tensor_store.save(folder, tensors, self._group)
            files = tensor_store.rank_files(folder, self._rank)
            for file in files:
                fsync_path(file)  # Each rank does this itself, since no process can flush another machine's cache.
            return earlier_failure or {str(file.relative_to(folder)): checksum(file) for file in files}
        except OSError as error:
            return OSError(str(error))


def merge_checksums(results: Iterable[WriteResult]) -> dict[str, int]:
    """Return the checksums of all ranks' files, or raise the first rank's failure."""
    checksums = {}
    for result in results:
        if isinstance(result, Exception):
            raise result
        checksums.update(result)
    return checksums
