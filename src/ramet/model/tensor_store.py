"""Saving and loading the tensors of a checkpoint, in PyTorch's distributed checkpoint format (DCP).

The trainer saves its weights and its optimizer state here, and the model loaders read the weights back. Each rank
writes only its own shards, and a checkpoint can be loaded on any number of ranks. If any tensor is sharded, all ranks
must call `save` and `load_into` together.
"""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.tensor import DTensor

from ramet.errors import UserError
from ramet.model.model_files import TENSORS_FOLDER

_ALLOWED_IN_METADATA = {
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float32", "float64", "bfloat16", "float16", "int64", "int32", "uint8", "bool"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}
"""The globals that DCP's pickled metadata refers to, by module. No others are unpickled."""


def save(checkpoint: Path, tensors: dict[str, Tensor], group: ProcessGroup | None = None) -> None:
    """Write the tensors into the checkpoint, or raise an `OSError`. The caller must sync the files to disk."""
    with _unwrapping_dcp_errors():
        # Copying ahead would open a CUDA context on the first GPU, from a thread that has not selected a GPU.
        writer = dcp.FileSystemWriter(checkpoint / TENSORS_FOLDER, sync_files=False, per_thread_copy_ahead=0)
        dcp.save(tensors, storage_writer=writer, process_group=group, no_dist=not _any_sharded(tensors))


def host_copy(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a copy of the tensors in CPU memory, which can be saved while training continues."""
    return BlockingAsyncStager().stage(tensors)


def rank_files(checkpoint: Path, rank: int) -> list[Path]:
    """Return the files that `save` wrote on the given rank."""
    return list((checkpoint / TENSORS_FOLDER).glob(f"__{rank}_*"))


def load_into(checkpoint: Path, tensors: dict[str, Tensor]) -> None:
    """Overwrite each tensor, in place, with the value that the checkpoint stores under its key."""
    with _reporting_read_errors(checkpoint):
        reader = _RestrictedReader(checkpoint / TENSORS_FOLDER)
        dcp.load(tensors, storage_reader=reader, no_dist=not _any_sharded(tensors))


def shapes(checkpoint: Path) -> dict[str, tuple[torch.Size, torch.dtype]]:
    """Return the shape and the dtype of each stored tensor, without reading any values."""
    with _reporting_read_errors(checkpoint):
        metadata = _RestrictedReader(checkpoint / TENSORS_FOLDER).read_metadata()
    return {
        key: (entry.size, entry.properties.dtype)
        for key, entry in metadata.state_dict_metadata.items()
        if isinstance(entry, TensorStorageMetadata)
    }


def _any_sharded(tensors: dict[str, Tensor]) -> bool:
    return any(isinstance(tensor, DTensor) for tensor in tensors.values())


class _RestrictedReader(dcp.FileSystemReader):
    """A DCP reader whose metadata cannot run code.

    DCP's own reader unpickles the metadata freely, which would run whatever code a stranger's checkpoint holds.
    """

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with open(Path(self.path) / ".metadata", "rb") as file:
            return _RestrictedUnpickler(file).load()


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that refuses every global outside `_ALLOWED_IN_METADATA`."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED_IN_METADATA.get(module, ()):
            raise pickle.UnpicklingError(f"its metadata asks for {module}.{name}, which no real checkpoint needs")
        return super().find_class(module, name)


@contextmanager
def _unwrapping_dcp_errors() -> Iterator[None]:
    """Turn DCP's report of every rank's failure into an `OSError` that names the first cause."""
    # DCP warns whenever it runs in a single process. The filter stays, because `catch_warnings` is not thread-safe.
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        # torch.save hides a full disk behind an error about its archive.
        root_cause = cause.__context__ if isinstance(cause.__context__, OSError) else cause
        raise OSError(str(root_cause)) from cause


@contextmanager
def _reporting_read_errors(checkpoint: Path) -> Iterator[None]:
    """Turn a failure to read the checkpoint into a `UserError`."""
    try:
        with _unwrapping_dcp_errors():
            yield
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"The checkpoint {checkpoint} cannot be read: {error}") from None
