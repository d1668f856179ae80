"""Loading a model and its tokenizer, from a model folder or one of our checkpoints."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from ramet.errors import UserError
from ramet.model import lora, support, tensor_store
from ramet.model.adapter import Adapter
from ramet.model.blocks import checkpoint_activations, compile_blocks
from ramet.model.config import Objective, TrainerModelConfig
from ramet.model.files import description_folder, is_checkpoint
from ramet.model.kinds import stock_class
from ramet.model.language_model import LanguageModel
from ramet.model.layout import count_experts
from ramet.model.original_names import match_names, original_names
from ramet.model.packed import swap_linears

logger = logging.getLogger(__name__)
transformers.logging.disable_progress_bar()


def load_config(name: str, folder: Path, seq_len: int) -> Any:
    with naming(name):
        config = AutoConfig.from_pretrained(description_folder(folder), trust_remote_code=False)
    support.check_config(name, config, seq_len)
    return config


def load_tokenizer(name: str, folder: Path) -> Any:
    with naming(name):
        tokenizer = AutoTokenizer.from_pretrained(description_folder(folder), trust_remote_code=False)
        if (file := description_folder(folder) / "chat_template.json").is_file():  # a processor's, which knows images
            tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
    return tokenizer


def load_stop_ids(folder: Path, config: Any) -> frozenset[int]:
    """Every id that the model's files name as an end of text. The rest of a generation config is never used."""
    sources = [config.get_text_config(), load_generation_config(folder)]
    named = [getattr(source, "eos_token_id", None) for source in sources]
    return frozenset(token for ids in named if ids is not None for token in (ids if isinstance(ids, list) else [ids]))


def load_model(
    name: str,
    folder: Path,
    config: Any,
    device: torch.device,
    training: TrainerModelConfig | None = None,
    seed: int = 0,
    objective: Objective = "rl",
) -> LanguageModel:
    """With fp32 weights, whatever the files hold: small steps must add up. A LoRA checkpoint comes merged."""
    with naming(name):
        stock = _merged_stock(name, folder, config)
    model = support.adopt(name, stock.to(device))
    if training:
        prepare_for_training(model, name, folder, training, objective, seed)
    return model


def prepare_for_training(
    model: LanguageModel, name: str, folder: Path, options: TrainerModelConfig, objective: Objective, seed: int
) -> None:
    routing = model.routing
    if not routing.layers and count_experts(model.stock.config.to_dict()):
        logger.warning("The experts of %s are of a kind that ramet does not see, so no MoE option acts on them.", name)
    routing.configure(options, objective)
    if objective == "rl" if options.freeze_moe_router == "auto" else options.freeze_moe_router:
        for layer in routing.layers:
            layer.router.requires_grad_(False)
    if options.lora:
        lora.attach(model.stock, options.lora, seed)
        model.adapter = Adapter.on(name, folder, options.lora)
    if model.vision and (options.freeze_vision_tower or options.lora):
        model.vision.freeze()
    _speed_up(model, options)
    if options.ac:
        checkpoint_activations(model.stock, options.ac)


def _speed_up(model: LanguageModel, options: TrainerModelConfig) -> None:
    model.head.fp32 = options.fp32_lm_head
    model.flex_attention = options.attn == "auto"
    for layer in model.routing.layers:
        layer.experts.backend = options.experts_backend
    if options.fp8:
        try:
            from ramet.model.fp8 import use_fp8
        except ImportError:
            raise UserError("fp8 needs torchao: pip install 'ramet[fp8]'") from None
        use_fp8(model.stock)
    swap_linears(model)
    if options.compile:
        compile_blocks(model.stock)


def load_unmerged(checkpoint: Path) -> LanguageModel:
    """A checkpoint's model as its trainer held it, on the CPU."""
    name = str(checkpoint)
    config = load_config(name, checkpoint, seq_len=1)
    with naming(name):
        model = LanguageModel(_from_checkpoint(checkpoint, config))
    model.adapter = Adapter.read(checkpoint)
    return model


def checkpoint_weights(model: LanguageModel) -> dict[str, Tensor]:
    """What a checkpoint holds of the model: every weight, or under LoRA the adapter alone."""
    return _adapter_only(whole_weights(model)) if model.adapter else whole_weights(model)


def whole_weights(model: LanguageModel) -> dict[str, Tensor]:
    """As `weights`, with each sharded one as a view of the whole."""
    return {key: model.whole(key.removeprefix("model."), tensor) for key, tensor in weights(model.stock).items()}


def weights(stock: Any) -> dict[str, Tensor]:
    """Under their keys in a checkpoint. A tied weight comes once."""
    names = {id(tensor): (name, tensor) for name, tensor in reversed(stock.state_dict(keep_vars=True).items())}
    return {f"model.{name}": tensor.detach() for name, tensor in reversed(names.values())}


def _adapter_only(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in tensors.items() if lora.is_adapter_weight(key)}


def _merged_stock(name: str, folder: Path, config: Any) -> Any:
    if not is_checkpoint(folder):
        return _from_pretrained(name, folder, config)
    stock = _from_checkpoint(folder, config)
    if Adapter.read(folder):
        lora.merge(stock)
    return stock


def _from_pretrained(name: str, folder: Path, config: Any) -> Any:
    loaded: Any = stock_class(config).from_pretrained(
        folder, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    stock, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"The model {name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return stock


def _from_checkpoint(folder: Path, config: Any) -> Any:
    if adapter := Adapter.read(folder):
        stock = _merged_stock(adapter.base, adapter.find_base(folder), config)
        lora.attach(stock, adapter.lora, seed=0)
    else:
        stock = stock_class(config).from_config(config, dtype=torch.float32)
        match_names(stock, original_names(folder))
    stock.generation_config = load_generation_config(folder) or stock.generation_config
    tensor_store.load_into(folder, _adapter_only(weights(stock)) if adapter else weights(stock))
    return stock


def load_generation_config(folder: Path) -> Any:
    folder = description_folder(folder)
    return GenerationConfig.from_pretrained(folder) if (folder / "generation_config.json").is_file() else None


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        raise UserError(f"The model {name} could not be loaded: {reason}") from None
