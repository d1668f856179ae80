"""The special tokens that a run's chat template writes, which the model needs rows for and may have to learn."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ramet.chat.renderer import Renderer
from ramet.config.schemas import TrainingConfig
from ramet.errors import UserError
from ramet.model import architecture
from ramet.model.hf import load
from ramet.model.lora.targets import TemplateTokens

_CONVERSATION = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "b"},
    {"role": "user", "content": "c"},
]
_ENOUGH_TOKENS = 2**20


def template_tokens(config: TrainingConfig, origin: Path, renderer: Renderer) -> TemplateTokens:
    """The tokens whose rows LoRA may have to train."""
    if config.objective == "rl" and config.inference.vllm is not None:
        return TemplateTokens()  # vLLM takes no token rows, and RL has no target that asks for a new token.
    tokenizer = renderer.tokenizer
    used = set(_in_every_conversation(renderer)) & tokenizer.added_tokens_decoder.keys()
    used |= _named_in_the_template(tokenizer) | renderer.stop_ids
    if not (config.renderer.chat_template or config.renderer.eos_token):
        return TemplateTokens(frozenset(used))
    name = config.model.name
    own = load.load_tokenizer(name, origin)
    known = _named_in_the_template(own) | {own.bos_token_id, own.eos_token_id}
    known |= load.load_stop_ids(origin, load.load_config(name, origin))
    return TemplateTokens(frozenset(used), frozenset(used - known))


def check_embedding(name: str, origin: Path, renderer: Renderer) -> None:
    """Refuse a tokenizer whose ordinary text, template or end token needs a row that the embedding lacks.

    Other added tokens may lie outside it, as Gemma 3's image token does in its text models.
    """
    tokenizer = renderer.tokenizer
    rows = architecture.vocabulary_size(load.load_config(name, origin))
    ordinary = set(tokenizer.get_vocab().values()) - tokenizer.added_tokens_decoder.keys()
    needed = {*ordinary, *_in_every_conversation(renderer), tokenizer.eos_token_id} - {None}
    outside = sorted(token for token in needed if token >= rows)
    if outside:
        raise UserError(
            f"The embedding of {name} has {rows} rows, and its tokenizer or chat template uses "
            f"{tokenizer.convert_ids_to_tokens(outside[0])!r}, which has the id {outside[0]}. Use the model's own "
            "tokenizer and template, or save the model again after model.resize_token_embeddings(len(tokenizer))."
        )


def _in_every_conversation(renderer: Renderer) -> list[int]:
    with suppress(UserError):  # A model with no template can still be trained on plain text.
        return renderer.prompt_ids(_CONVERSATION, None, _ENOUGH_TOKENS) or []
    return []


def _named_in_the_template(tokenizer: Any) -> set[int]:
    """These include the tokens for tools and reasoning, which only some conversations have."""
    text = str(tokenizer.chat_template or "")
    added = tokenizer.get_added_vocab()
    return {number for token, number in added.items() if re.search(r"\w", token) and token in text}
