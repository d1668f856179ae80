"""Conversations as tokens, by the model's own chat template."""

from functools import cached_property
from typing import Any

from ramet.errors import UserError
from ramet.records import Message


class Renderer:
    def __init__(self, tokenizer: Any, stop_ids: frozenset[int] = frozenset()) -> None:
        if not tokenizer.chat_template:
            raise UserError(f"The model in {tokenizer.name_or_path} has no chat template.")
        self.tokenizer = tokenizer
        self.stop_ids = (stop_ids | {tokenizer.eos_token_id}) - {None}

    def prompt_ids(self, messages: list[Message], tools: list[Any] | None, limit: int) -> list[int] | None:
        """The tokens after which the assistant speaks. None if they are so far over `limit` that we do not count."""
        try:
            text = self.tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"The chat template cannot render these messages: {error}") from None
        if len(text) > limit * self._longest_token:
            return None
        # The template writes any BOS itself.
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))
