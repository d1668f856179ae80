"""Loads a model's renderer, which turns messages into tokens, and checks its special tokens against the model.

A chat template writes special tokens, such as the one that ends a turn. The model's embedding must have a row for each.
A base model may also never have learnt them, in which case LoRA has to train their rows too.
"""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ramet.chat.config import RendererConfig
from ramet.chat.renderer import Renderer, build_renderer
from ramet.errors import UserError
from ramet.model import architecture
from ramet.model.hf import load
from ramet.model.hf.image_processor import ImageProcessor
from ramet.model.lora.targets import TemplateTokens

NO_TOKEN_LIMIT = 2**31

_SAMPLE_CONVERSATION = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "b"},
    {"role": "user", "content": "c"},
]


def load_renderer(name: str, folder: Path, config: RendererConfig, context: int | None = None) -> Renderer:
    """Load the tokenizer and the chat template of the model in `folder`. The model must take `context` tokens."""
    hf_config = load.load_config(name, folder, context)
    image_processor = None
    if architecture.supports_images(hf_config):
        image_processor = partial(ImageProcessor, folder, hf_config)
    tokenizer = load.load_tokenizer(name, folder)
    return build_renderer(config, tokenizer, load.load_stop_ids(folder, hf_config), image_processor)


def template_tokens(name: str, folder: Path, config: RendererConfig, renderer: Renderer) -> TemplateTokens:
    """Return the special tokens that the chat template writes, and which of them the model's own files never use."""
    tokenizer = renderer.tokenizer
    used = set(_tokens_of_a_conversation(renderer)) & tokenizer.added_tokens_decoder.keys()
    used |= _tokens_named_in_template(tokenizer) | renderer.stop_ids
    if not (config.chat_template or config.eos_token):
        return TemplateTokens(frozenset(used))

    original = load.load_tokenizer(name, folder)
    known = _tokens_named_in_template(original) | {original.bos_token_id, original.eos_token_id}
    known |= load.load_stop_ids(folder, load.load_config(name, folder))
    return TemplateTokens(frozenset(used), frozenset(used - known))


def check_embedding(name: str, folder: Path, renderer: Renderer) -> None:
    """Refuse a tokenizer whose ordinary text, chat template or end token needs a row that the embedding lacks.

    Other added tokens may lie outside the embedding, as Gemma 3's image token does in its text-only models.
    """
    tokenizer = renderer.tokenizer
    rows = architecture.vocabulary_size(load.load_config(name, folder))
    ordinary = set(tokenizer.get_vocab().values()) - tokenizer.added_tokens_decoder.keys()
    needed = {*ordinary, *_tokens_of_a_conversation(renderer), tokenizer.eos_token_id} - {None}
    outside = sorted(token for token in needed if token >= rows)
    if outside:
        raise UserError(
            f"The embedding of {name} has {rows} rows, and its tokenizer or chat template uses "
            f"{tokenizer.convert_ids_to_tokens(outside[0])!r}, which has the id {outside[0]}. Use the model's own "
            "tokenizer and template, or save the model again after model.resize_token_embeddings(len(tokenizer))."
        )


def _tokens_of_a_conversation(renderer: Renderer) -> list[int]:
    with suppress(UserError):  # A model with no chat template can still be trained on plain text.
        return renderer.prompt_ids(_SAMPLE_CONVERSATION, None, NO_TOKEN_LIMIT) or []
    return []


def _tokens_named_in_template(tokenizer: Any) -> set[int]:
    """Return the added tokens in the template's source, which include those for tools and for reasoning."""
    source = str(tokenizer.chat_template or "")
    added = tokenizer.get_added_vocab()
    return {token_id for token, token_id in added.items() if re.search(r"\w", token) and token in source}
