"""Exactly what an adapter holds, weight by weight. A `lora` table and peft's files both resolve to this.

What a LoRA checkpoint records in place of the frozen weights: the settings, and exactly which model they adapt.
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
"""The parameter of an embedding or a head that stands in for some of its rows."""

LayerKind = Literal["linear", "conv1d", "embedding", "experts"]


class Factors(BaseModel):
    """The two low-rank matrices beside one weight."""

    kind: LayerKind
    rank: int
    alpha: float


class AdapterSpec(BaseModel):
    factors: dict[str, Factors] = {}
    """By the name of the weight that they adapt."""
    use_rslora: bool = False
    token_rows: dict[str, list[int]] = {}
    """The tokens whose rows are trained, by layer. A head that stays tied shares the embedding's."""
    modules_to_save: list[str] = []
    bias: str = "none"
    """Which biases are among the trained weights, in peft's words."""
    trained_weights: list[str] = []
    """The model's own weights that are trained whole."""
    frozen_weights: list[str] = []
    """The model's own weights that the adapter replaces and does not train, such as a resized embedding."""
    unties_head: bool = False
    """Whether the adapter changes a tied embedding and head in different ways."""
    vocabulary_size: int | None = None
    """The rows of the embedding, if the adapter brings its own."""

    @classmethod
    def of_plain_factors(cls, names: Iterable[str], config: LoraConfig) -> "AdapterSpec":
        """Recover the spec of a format-1 checkpoint from the names of its tensors."""
        factors = {}
        for name in names:
            if name.endswith(".lora_A"):
                weight = name.removesuffix("lora_A") + "weight"
                factors[weight] = Factors(kind="linear", rank=config.rank, alpha=config.alpha)
            elif name.endswith("_lora_A"):
                factors[name.removesuffix("_lora_A")] = Factors(kind="experts", rank=config.rank, alpha=config.alpha)
        return cls(factors=factors)

    @property
    def replaced_weights(self) -> list[str]:
        return self.trained_weights + self.frozen_weights

    def holds(self, name: str) -> bool:
        """Whether the model's tensor of this name is stored with the adapter."""
        return is_adapter_parameter(name) or name in self.replaced_weights

    def changes(self, layer: str) -> bool:
        """Whether the layer's weight has factors or is trained whole."""
        return f"{layer}.weight" in self.factors or f"{layer}.weight" in self.trained_weights

    def scale(self, weight: str) -> float:
        factors = self.factors[weight]
        return factors.alpha / (factors.rank**0.5 if self.use_rslora else factors.rank)


def factor_names(weight: str) -> tuple[str, str]:
    stem = weight.removesuffix("weight") if weight.endswith(".weight") else f"{weight}_"
    return f"{stem}lora_A", f"{stem}lora_B"


def is_adapter_parameter(name: str) -> bool:
    """Whether an adapter added this parameter, so that the base model has none of its name."""
    return name.endswith(("lora_A", "lora_B", TOKEN_ROWS))


def layer_of(weight: str) -> str:
    return weight.rpartition(".")[0]


RECORD = "lora.json"
_DEFINING_FILES = ("config.json", RECORD, "*.safetensors", "pytorch_model*.bin", "*.distcp")


class AdapterRecord(BaseModel):
    lora: LoraConfig
    base: str
    """A hub id, or an absolute path."""
    revision: str | None = None
    """Of a base on the hub."""
    fingerprint: str | None = None
    """Of a base in a folder."""
    relative_base: str | None = None
    """That folder as seen from the checkpoint, for when the two have moved together."""
    spec: AdapterSpec | None = None
    """A format-1 checkpoint has none."""
    continued: bool = False
    """Whether the run began from an adapter folder, which then has the run's tokenizer."""

    @classmethod
    def on(
        cls, name: str, folder: Path, lora: LoraConfig, spec: AdapterSpec | None, continued: bool
    ) -> "AdapterRecord":
        """Describe an adapter on the model of this name, whose files are in this folder."""
        if not Path(name).exists() and folder.parent.name == "snapshots":
            return cls(lora=lora, spec=spec, continued=continued, base=name, revision=folder.name)
        base = str(folder.resolve())
        return cls(lora=lora, spec=spec, continued=continued, base=base, fingerprint=_fingerprint(folder))

    @classmethod
    def read(cls, checkpoint: Path) -> "AdapterRecord | None":
        """None for a folder that is not a LoRA checkpoint."""
        file = checkpoint / model_files.METADATA_FOLDER / RECORD
        try:
            return cls.model_validate_json(file.read_bytes()) if file.exists() else None
        except (OSError, ValueError):
            raise UserError(f"The checkpoint {checkpoint} is damaged: {file} cannot be read.") from None

    def spec_for(self, tensor_names: Iterable[str]) -> AdapterSpec:
        """The recorded spec, or else the one that the names of the adapter's tensors imply."""
        return self.spec or AdapterSpec.of_plain_factors(tensor_names, self.lora)

    def write(self, description: Path) -> None:
        relative = None if self.revision else os.path.relpath(self.base, description.resolve().parent)
        text = self.model_copy(update={"relative_base": relative}).model_dump_json(indent=2)
        (description / RECORD).write_text(text + "\n", encoding="utf-8")

    def find_base(self, checkpoint: Path) -> Path:
        """The folder of the very model that the checkpoint's adapter was trained on."""
        needs = f"The checkpoint {checkpoint} holds a LoRA adapter for the model {self.base}"
        if self.revision:
            try:
                return model_files.download(self.base, self.revision)
            except UserError as error:
                raise UserError(f"{needs} at revision {self.revision}. {error}") from None
        places = dict.fromkeys([Path(self.base), (checkpoint / (self.relative_base or self.base)).resolve()])
        if not (folders := [place for place in places if place.is_dir()]):
            raise UserError(f"{needs}, which is missing. Put that model back, or a link to it.")
        for folder in folders:
            if _fingerprint(folder) == self.fingerprint:
                return folder
        raise UserError(f"{needs}, whose weights or config have changed since. Put the original back.")


def base_folder(checkpoint: Path) -> Path | None:
    """Where the frozen weights of a LoRA checkpoint are, checked to be unchanged. None for any other folder."""
    adapter = AdapterRecord.read(checkpoint)
    return adapter.find_base(checkpoint) if adapter else None


def _fingerprint(folder: Path) -> str:
    parts = (
        [folder / model_files.METADATA_FOLDER, folder / model_files.TENSORS_FOLDER]
        if model_files.is_checkpoint(folder)
        else [folder]
    )
    total = hashlib.sha256()
    for file in sorted(file for part in parts for pattern in _DEFINING_FILES for file in part.glob(pattern)):
        with open(file, "rb") as stream:
            total.update(hashlib.file_digest(stream, "sha256").digest())
    return total.hexdigest()
