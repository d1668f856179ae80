import re
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from ramet.options import Location, Marker, Options


class ModelConfig(Options):
    name: Annotated[Location, Marker.FIXED] = Field(min_length=1)
    """A hub id or a folder, of a model or of a peft adapter, or one of our checkpoints."""


class LoraConfig(Options):
    rank: int = Field(16, ge=1)
    """The inner size of the adapter's two matrices."""
    alpha: float = Field(32.0, gt=0)
    """The adapter's product is scaled by alpha / rank."""
    target_modules: list[Annotated[str, Field(min_length=1)]] | None = Field(None, min_length=1)
    """Parts of layer names, such as `q_proj`, or regular expressions. None: the blocks' linear layers and experts."""
    modules_to_save: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Modules that are trained whole and saved with the adapter, such as `lm_head` or `norm`."""
    trainable_token_indices: list[NonNegativeInt] | Literal["auto"] = "auto"
    """Tokens whose rows in the embedding and the head are trained. `auto`: the chat template's untrained tokens."""
    dropout: float = 0.0
    """Only 0 is accepted."""

    @field_validator("target_modules", "modules_to_save")
    @classmethod
    def _are_patterns(cls, targets: list[str] | None) -> list[str] | None:
        for target in targets or ():
            try:
                target_pattern(target)
            except re.error as error:
                raise ValueError(f"{target!r} is neither a name nor a regular expression: {error.msg}") from None
        return targets

    @field_validator("dropout")
    @classmethod
    def _no_dropout(cls, dropout: float) -> float:
        if dropout:
            raise ValueError("must be 0, since the trainer has to give the same probabilities as the sampler")
        return dropout


def target_pattern(target: str) -> re.Pattern[str]:
    """Matches whole parts of a dotted name, so `up_proj` is not found in `gate_up_proj`."""
    return re.compile(rf"(?:^|\.)(?:{target})(?:\.|$)")


class ActivationCheckpointConfig(Options):
    freq: int = Field(1, ge=1)
    """One block in every `freq` is computed again in the backward pass, and keeps only its input."""
    offload: bool = False
    """That input waits in the host's memory."""


class TrainerModelConfig(Options):
    lora: Annotated[LoraConfig | None, Marker.FIXED] = None
    """Freeze the model and train a low-rank adapter."""
    ac: ActivationCheckpointConfig | None = None
    """Activation checkpointing: less memory for more compute, and the same gradient."""
    dp_replicate: PositiveInt = 1
    """How many copies of the model the devices hold. Each copy is sharded over its share of them."""
    cp: PositiveInt = 1
    """Context parallelism: how many devices share one forest."""
    ep: PositiveInt | Literal["auto"] = "auto"
    """Expert parallelism. `auto` is the largest degree up to 8 that divides the shard group and the experts."""
    optim_cpu_offload: bool = False
    """Keep the optimizer's state in the host's memory."""
    freeze_moe_router: bool | Literal["auto"] = "auto"
    """`auto`: frozen for RL, and trained for SFT."""
    moe_router_dtype: Literal["auto", "float32", "compute"] = "auto"
    """`auto`: fp32 for RL, and the compute dtype for SFT."""
    router_replay: bool = False
    """In RL, the trainer uses the experts that the sampler chose, with its own gate weights."""
    force_balanced_routing: bool = False
    """The experts take turns, whatever the router says. For benchmarks only: it is not the model."""
    experts_backend: Literal["auto", "grouped_mm", "batched_mm", "sonicmoe"] = "auto"
    """`auto` is ramet's grouped products. The others are transformers' own, and take no LoRA."""
    freeze_vision_tower: bool = True
    """With what joins it to the decoder. LoRA always freezes it."""
    attn: Literal["auto", "portable"] = "auto"
    """`auto` is FlexAttention on a GPU. `portable` is what a CPU uses."""
    compile: bool = False
    """`torch.compile` each block of the trainer."""
    fp8: bool = False
    """The linear layers of the trainer's blocks multiply in FP8, by torchao."""
    fp32_lm_head: bool = False
    """Logits are computed in fp32, whatever the compute dtype."""

    def with_trained_router(self) -> Self:
        """Return these options with supervised learning's defaults for a mixture of experts.

        Left as it is, `auto` freezes the router and runs it in fp32, wherever the model's experts allow that.
        """
        changes: dict[str, object] = {"router_replay": False}  # No sampler has chosen any experts to replay.
        if self.freeze_moe_router == "auto":
            changes["freeze_moe_router"] = False
        if self.moe_router_dtype == "auto":
            changes["moe_router_dtype"] = "compute"
        return self.model_copy(update=changes)

    @model_validator(mode="after")
    def _lora_has_its_own_layers(self) -> Self:
        if self.lora and (self.fp8 or self.experts_backend != "auto"):
            raise ValueError(f"lora cannot go with {'fp8' if self.fp8 else 'experts_backend'}.")
        return self


class ExportConfig(Options):
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """Of the exported weights. Small updates can vanish in the rounding to 16 bits."""
