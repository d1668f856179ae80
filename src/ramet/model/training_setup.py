"""What the trainer's options change in a loaded model: what is frozen, adapters, kernels and checkpointing."""

import logging
from pathlib import Path

from ramet.errors import UserError
from ramet.model import lora
from ramet.model.adapter import Adapter
from ramet.model.blocks import checkpoint_activations, compile_blocks
from ramet.model.config import Objective, TrainerModelConfig
from ramet.model.language_model import LanguageModel
from ramet.model.layout import count_experts
from ramet.model.packed import swap_linears

logger = logging.getLogger(__name__)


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
