"""The tensors of a checkpoint, in PyTorch's distributed checkpoint format (DCP)."""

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

_METADATA_CLASSES = {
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


def save(checkpoint: Path, tensors: dict[str, Tensor], group: ProcessGroup | None = None) -> None:
    with _plain_errors():
        dcp.save(
            tensors,
            # Copying ahead would open a CUDA context on the first GPU, from a thread that has chosen none.
            storage_writer=dcp.FileSystemWriter(checkpoint / TENSORS_FOLDER, sync_files=False, per_thread_copy_ahead=0),
            process_group=group,
            no_dist=_unsharded(tensors),
        )


def host_copy(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return BlockingAsyncStager().stage(tensors)


def rank_files(checkpoint: Path, rank: int) -> list[Path]:
    """Those that `save` wrote on that rank."""
    return list((checkpoint / TENSORS_FOLDER).glob(f"__{rank}_*"))


def load_into(checkpoint: Path, tensors: dict[str, Tensor]) -> None:
    with _reading(checkpoint):
        dcp.load(tensors, storage_reader=_Reader(checkpoint / TENSORS_FOLDER), no_dist=_unsharded(tensors))


def shapes(checkpoint: Path) -> dict[str, tuple[torch.Size, torch.dtype]]:
    with _reading(checkpoint):
        entries = _Reader(checkpoint / TENSORS_FOLDER).read_metadata().state_dict_metadata
    return {
        name: (entry.size, entry.properties.dtype)
        for name, entry in entries.items()
        if isinstance(entry, TensorStorageMetadata)
    }


def _unsharded(tensors: dict[str, Tensor]) -> bool:
    return not any(isinstance(tensor, DTensor) for tensor in tensors.values())


class _Reader(dcp.FileSystemReader):
    """DCP unpickles its metadata, which would run whatever code a checkpoint from elsewhere holds."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with open(Path(self.path) / ".metadata", "rb") as file:
            return _Unpickler(file).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"its metadata asks for {module}.{name}, which a checkpoint has no use for")
        return super().find_class(module, name)


@contextmanager
def _plain_errors() -> Iterator[None]:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")  # `catch_warnings` is not safe with threads
    try:
        yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        # torch.save hides a full disk behind an error about its archive.
        raise OSError(str(cause.__context__ if isinstance(cause.__context__, OSError) else cause)) from cause


@contextmanager
def _reading(checkpoint: Path) -> Iterator[None]:
    try:
        with _plain_errors():
            yield
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"The checkpoint {checkpoint} cannot be read: {error}") from None
