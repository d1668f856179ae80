"""Descriptions of a LoRA adapter: what it holds, and which base model it belongs to.

An adapter can hold three kinds of tensor:

- *Factors* are the low-rank matrices A and B. They add `scale * B @ A` to one frozen weight.
- *Token rows* replace the rows of a few tokens in the embedding or the LM head.
- *Replaced weights* are whole weights of the model, such as those in `modules_to_save`.

`AdapterSpec` lists these, weight by weight. Both the `lora` config table and peft's files are resolved to a spec.
`AdapterRecord` is what a LoRA checkpoint stores in place of the frozen weights. Both are saved as JSON, so their field
names are part of the checkpoint format.
"""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from ramet.errors import UserError
from ramet.model import model_files
from ramet.model.config import LoraConfig

TOKEN_ROWS = "token_rows"
"""The name of the parameter that holds the token rows of an embedding or a head."""
RECORD_FILE = "lora.json"
"""The file in a checkpoint's metadata folder that holds its `AdapterRecord`."""
_FINGERPRINTED_FILES = ("config.json", RECORD_FILE, "*.safetensors", "pytorch_model*.bin", "*.distcp")

LayerKind = Literal["linear", "conv1d", "embedding", "experts"]
"""The kinds of layer that can take factors. `experts` is a 3-D weight that stacks one matrix for each MoE expert."""


class FactorSpec(BaseModel):
    """The settings of the two low-rank matrices that adapt one weight."""

    kind: LayerKind
    rank: int
    alpha: float


class AdapterSpec(BaseModel):
    """A list of every tensor that an adapter holds, without the values."""

    factors: dict[str, FactorSpec] = {}
    """The settings of each pair of factors, by the name of the weight that the pair adapts."""
    use_rslora: bool = False
    """Whether the scale is `alpha / sqrt(rank)`, as in rank-stabilised LoRA, instead of `alpha / rank`."""
    token_rows: dict[str, list[int]] = {}
    """The ids of the tokens whose rows are trained, by layer name. A head that stays tied uses the embedding's rows."""
    modules_to_save: list[str] = []
    """The full names of the modules that are trained whole."""
    bias: str = "none"
    """peft's `bias` setting, which says which biases are among `trained_weights`."""
    trained_weights: list[str] = []
    """The weights of the base model that the adapter replaces and trains."""
    frozen_weights: list[str] = []
    """The weights of the base model that the adapter replaces but does not train, such as a resized embedding."""
    unties_head: bool = False
    """Whether the adapter changes a tied embedding and head in different ways, so that each needs its own weight."""
    vocabulary_size: int | None = None
    """The number of rows in the embedding, if the adapter replaces the embedding or the head."""

    @classmethod
    def from_tensor_names(cls, names: Iterable[str], config: LoraConfig) -> "AdapterSpec":
        """Recover the spec of a format-1 checkpoint, which recorded none, and could hold nothing but factors."""
        factors = {}
        for name in names:
            if name.endswith(".lora_A"):
                weight = name.removesuffix("lora_A") + "weight"
                factors[weight] = FactorSpec(kind="linear", rank=config.rank, alpha=config.alpha)
            elif name.endswith("_lora_A"):
                weight = name.removesuffix("_lora_A")
                factors[weight] = FactorSpec(kind="experts", rank=config.rank, alpha=config.alpha)
        return cls(factors=factors)

    @property
    def replaced_weights(self) -> list[str]:
        """The names of all the base model's weights for which the adapter has its own values."""
        return self.trained_weights + self.frozen_weights

    def holds(self, name: str) -> bool:
        """Return whether the model's tensor of this name is stored with the adapter."""
        return is_adapter_parameter(name) or name in self.replaced_weights

    def changes(self, layer: str) -> bool:
        """Return whether the layer's weight has factors or is trained whole. Token rows do not count."""
        weight = f"{layer}.weight"
        return weight in self.factors or weight in self.trained_weights

    def scale(self, weight: str) -> float:
        """Return the number by which `B @ A` is multiplied before it is added to the named weight."""
        factors = self.factors[weight]
        divisor = factors.rank**0.5 if self.use_rslora else factors.rank
        return factors.alpha / divisor


def factor_names(weight: str) -> tuple[str, str]:
    """Return the parameter names of the factors A and B that adapt the named weight.

    `q_proj.weight` has `q_proj.lora_A`. One module holds several stacks of experts, so `experts.down_proj` has
    `experts.down_proj_lora_A`.
    """
    prefix = weight.removesuffix("weight") if weight.endswith(".weight") else f"{weight}_"
    return f"{prefix}lora_A", f"{prefix}lora_B"


def is_adapter_parameter(name: str) -> bool:
    """Return whether the name is that of a factor or of token rows, which the base model does not have."""
    return name.endswith(("lora_A", "lora_B", TOKEN_ROWS))


def layer_of(weight: str) -> str:
    """Return the name of the module that holds the named weight."""
    return weight.rpartition(".")[0]


class AdapterRecord(BaseModel):
    """An adapter's settings, and the identity of the exact base model that it was trained on.

    A base model on the hub is identified by its revision, and one in a folder by a hash of its files.
    """

    lora: LoraConfig
    """The `lora` table of the run. For an adapter that came from peft, it has only the rank and alpha."""
    base: str
    """The hub id or the absolute path of the base model."""
    revision: str | None = None
    """The commit of a base model on the hub."""
    fingerprint: str | None = None
    """The SHA-256 of the config and the weights of a base model in a folder."""
    relative_base: str | None = None
    """The path from the checkpoint to the base model's folder, which finds it after the two have moved together."""
    spec: AdapterSpec | None = None
    """What the adapter holds. Checkpoints of format 1 do not record this."""
    continued: bool = False
    """Whether the run began from an adapter folder. If so, the run's tokenizer comes from that folder."""

    @classmethod
    def for_base(
        cls, name: str, folder: Path, lora: LoraConfig, spec: AdapterSpec | None, continued: bool
    ) -> "AdapterRecord":
        """Return the record of an adapter on the base model `name`, whose files are in `folder`."""
        # The hub's cache keeps each revision of a model in `snapshots/<commit>`.
        is_from_hub = not Path(name).exists() and folder.parent.name == "snapshots"
        if is_from_hub:
            return cls(lora=lora, spec=spec, continued=continued, base=name, revision=folder.name)
        path = str(folder.resolve())
        return cls(lora=lora, spec=spec, continued=continued, base=path, fingerprint=_fingerprint(folder))

    @classmethod
    def read(cls, checkpoint: Path) -> "AdapterRecord | None":
        """Return the record of a LoRA checkpoint, or None for any other folder."""
        file = checkpoint / model_files.METADATA_FOLDER / RECORD_FILE
        try:
            return cls.model_validate_json(file.read_bytes()) if file.exists() else None
        except (OSError, ValueError):
            raise UserError(f"The checkpoint {checkpoint} is damaged: {file} cannot be read.") from None

    def write(self, metadata_folder: Path) -> None:
        """Write the record into the metadata folder of a checkpoint."""
        checkpoint = metadata_folder.resolve().parent
        relative_base = None if self.revision else os.path.relpath(self.base, checkpoint)
        text = self.model_copy(update={"relative_base": relative_base}).model_dump_json(indent=2)
        (metadata_folder / RECORD_FILE).write_text(text + "\n", encoding="utf-8")

    def spec_for(self, tensor_names: Iterable[str]) -> AdapterSpec:
        """Return the recorded spec, or else the one that the names of the adapter's tensors imply."""
        return self.spec or AdapterSpec.from_tensor_names(tensor_names, self.lora)

    def find_base(self, checkpoint: Path) -> Path:
        """Return the folder of the base model, or raise a `UserError` if that model is missing or has changed."""
        problem = f"The checkpoint {checkpoint} holds a LoRA adapter for the model {self.base}"
        if self.revision:
            try:
                return model_files.download(self.base, self.revision)
            except UserError as error:
                raise UserError(f"{problem} at revision {self.revision}. {error}") from None

        original_place = Path(self.base)
        relative_place = (checkpoint / (self.relative_base or self.base)).resolve()
        folders = [place for place in dict.fromkeys([original_place, relative_place]) if place.is_dir()]
        if not folders:
            raise UserError(f"{problem}, which is missing. Put that model back, or a link to it.")
        for folder in folders:
            if _fingerprint(folder) == self.fingerprint:
                return folder
        raise UserError(f"{problem}, whose weights or config have changed since. Put the original back.")


def _fingerprint(folder: Path) -> str:
    """Return a hash of the config and the weights in a model folder or a checkpoint."""
    subfolders = [folder]
    if model_files.is_checkpoint(folder):
        subfolders = [folder / model_files.METADATA_FOLDER, folder / model_files.TENSORS_FOLDER]
    files: list[Path] = []
    for subfolder in subfolders:
        for pattern in _FINGERPRINTED_FILES:
            files += subfolder.glob(pattern)
    digest = hashlib.sha256()
    for file in sorted(files):
        with open(file, "rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()
