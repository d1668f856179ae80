"""The config tables that say which model to load, how to train it, and how to export it."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from ramet.options import Location, Marker, Options


class ModelConfig(Options):
    """The model to load."""

    name: Annotated[Location, Marker.FIXED] = Field(min_length=1)
    """The Hugging Face hub id or the folder of a model or a peft adapter, or the folder of a ramet checkpoint."""


class LoraConfig(Options):
    """A low-rank adapter (LoRA), which is trained while the model's own weights stay frozen."""

    rank: int = Field(16, ge=1)
    """The inner size of the adapter's two matrices."""
    alpha: float = Field(32.0, gt=0)
    """The adapter's output is scaled by alpha / rank."""
    target_modules: list[Annotated[str, Field(min_length=1)]] | None = Field(None, min_length=1)
    """The layers to adapt, as parts of their names (such as `q_proj`) or regular expressions. By default, these are
    the linear layers and experts of the decoder blocks."""
    modules_to_save: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Modules that are trained in full and saved with the adapter, such as `lm_head` or `norm`."""
    trainable_token_indices: list[NonNegativeInt] | Literal["auto"] = "auto"
    """The ids of tokens whose rows in the embedding and the output head are trained. `auto` picks the tokens of the
    chat template that the model has never been trained on."""
    dropout: float = 0.0
    """Only 0 is accepted, because the trainer must compute the same probabilities as the sampler."""

    @field_validator("target_modules", "modules_to_save")
    @classmethod
    def _check_patterns(cls, targets: list[str] | None) -> list[str] | None:
        for target in targets or ():
            try:
                target_pattern(target)
            except re.error as error:
                raise ValueError(f"{target!r} is neither a name nor a regular expression: {error.msg}") from None
        return targets

    @field_validator("dropout")
    @classmethod
    def _refuse_dropout(cls, dropout: float) -> float:
        if dropout:
            raise ValueError("must be 0, since the trainer has to give the same probabilities as the sampler")
        return dropout


def target_pattern(target: str) -> re.Pattern[str]:
    """Compile a LoRA target so that it matches only whole parts of a dotted name: `up_proj` is not `gate_up_proj`."""
    return re.compile(rf"(?:^|\.)(?:{target})(?:\.|$)")


class ActivationCheckpointConfig(Options):
    """Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

    freq: int = Field(1, ge=1)
    """Checkpoint one decoder block in every `freq`. It keeps only its input, and runs again in the backward pass."""
    offload: bool = False
    """Keep the input of each checkpointed block in host memory until the backward pass."""


class TrainerModelConfig(Options):
    """How the trainer holds and runs the model: adapters, sharding, memory and kernels."""

    lora: Annotated[LoraConfig | None, Marker.FIXED] = None
    """Freeze the model and train a low-rank adapter."""
    ac: ActivationCheckpointConfig | None = None
    """Turn on activation checkpointing, which gives the same gradient with less memory and more compute."""
    dp_replicate: PositiveInt = 1
    """How many copies of the model the trainer's devices hold. Each copy is sharded over its share of the devices."""
    cp: PositiveInt = 1
    """The degree of context parallelism: how many devices split the tokens of one micro-batch between them."""
    ep: PositiveInt | Literal["auto"] = "auto"
    """The degree of expert parallelism: how many devices split the experts between them. `auto` is the largest degree
    up to 8 that divides both the number of experts and the devices of one copy of the model."""
    optim_cpu_offload: bool = False
    """Keep the optimizer's state in host memory."""
    freeze_moe_router: bool | Literal["auto"] = "auto"
    """Whether to freeze the routers of a mixture of experts. `auto` freezes them for RL, and trains them for SFT."""
    moe_router_dtype: Literal["auto", "float32", "compute"] = "auto"
    """The dtype in which the routers compute. `auto` is fp32 for RL, and the model's compute dtype for SFT."""
    router_replay: bool = False
    """In RL, make the trainer use the experts that the sampler chose. It still computes its own gate weights."""
    force_balanced_routing: bool = False
    """Send tokens to the experts in turn, whatever the router says. This changes the model, so it is for benchmarks."""
    experts_backend: Literal["auto", "grouped_mm", "batched_mm", "sonicmoe"] = "auto"
    """The kernels that run the experts. `auto` is ramet's grouped matmul. The others come from transformers, and
    cannot be used with LoRA."""
    freeze_vision_tower: bool = True
    """Freeze the vision tower and the projector that joins it to the decoder. LoRA always freezes them."""
    attn: Literal["auto", "portable"] = "auto"
    """The trainer's attention kernel. `auto` uses FlexAttention on a GPU. `portable` uses the CPU's method anywhere."""
    compile: bool = False
    """Apply `torch.compile` to each of the trainer's decoder blocks."""
    fp8: bool = False
    """Multiply in FP8 in the linear layers of the trainer's decoder blocks. This needs torchao."""
    fp32_lm_head: bool = False
    """Compute the logits in fp32, whatever the compute dtype is."""

    def with_trained_router(self) -> Self:
        """Return these options with SFT's meaning of `auto`: the routers are trained, in the compute dtype.

        The code that sets a model up gives `auto` RL's meaning, which freezes the routers and runs them in fp32.
        """
        changes: dict[str, object] = {"router_replay": False}  # No sampler has chosen any experts to replay.
        if self.freeze_moe_router == "auto":
            changes["freeze_moe_router"] = False
        if self.moe_router_dtype == "auto":
            changes["moe_router_dtype"] = "compute"
        return self.model_copy(update=changes)

    @model_validator(mode="after")
    def _check_lora_is_compatible(self) -> Self:
        """Refuse LoRA together with an option that replaces the layers which LoRA adapts."""
        if self.lora and (self.fp8 or self.experts_backend != "auto"):
            other_key = "fp8" if self.fp8 else "experts_backend"
            raise ValueError(f"lora cannot be combined with {other_key}. Leave out one of them.")
        return self


class ExportConfig(Options):
    """How the trained model is written in the Hugging Face format."""

    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The dtype of the exported weights. Small updates can vanish when they are rounded to 16 bits."""
