"""Turns rendered text into tokens, in the two cases where one call of the tokenizer will not do.

- A reply must be tokenized apart from its prompt. At inference the prompt's tokens are fixed first, so no token can
  span the two. `Encoder` does this, and marks which tokens are trained.
- A very long text must not be tokenized whole, since that takes hundreds of bytes for each character.
  `tokenizable_prefix` finds a short text that has the same first tokens.
"""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

from ramet.chat.passages import CharSpan, Passage
from ramet.errors import UserError
from ramet.records import Image

SHORT_TEXT = 2**15
"""A text of at most this many characters is always tokenized whole."""
SPARE_TOKENS = 1024
"""Cutting a text changes its last few tokens, so this many tokens before a cut are never relied on."""

_CONTEXT_CHARACTERS = 32
"""How much of the text before a piece is shown to the tokenizer."""
_WHITE_SPACE = re.compile(r"\s*")
_DIGITS = re.compile(r"\d*")


@dataclass
class TrainingSequence:
    """The tokens of one sequence for supervised training."""

    token_ids: list[int]
    trained: list[bool]
    """The loss mask, which says for each token whether it is trained."""
    images: tuple[Image, ...] = ()
    is_complete: bool = True
    """This is false if the sequence is over its token limit, and only its start has been tokenized."""
    rest_is_trained: bool = False
    """Whether something is trained in the part that has not been tokenized."""

    def trains_from(self, position: int) -> bool:
        """Return whether any token at or after a position is trained."""
        return self.rest_is_trained or any(self.trained[position:])


class _Piece(NamedTuple):
    """A part of a passage that is tokenized on its own."""

    context: str
    """The text just before the piece, or "" if that makes no difference to this tokenizer."""
    text: str


class _Tokens(NamedTuple):
    """The tokens of a piece."""

    ids: list[int]
    offsets: list[CharSpan]
    """The characters of the piece that each token stands for."""


class Encoder:
    """Tokenizes text in pieces, so that no token spans a prompt and its reply.

    Creating one costs nothing. It examines the tokenizer only when it is first used.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def max_token_length(self) -> int:
        """The length of the longest token. A text of n characters has at least `n / max_token_length` tokens."""
        return max(map(len, self.tokenizer.get_vocab()))

    @cached_property
    def bos_ids(self) -> list[int]:
        """The tokens that the tokenizer puts before a text when it adds its special tokens."""
        with_special_tokens = self.tokenizer.encode("a", add_special_tokens=True)
        plain = self.tokenizer.encode("a", add_special_tokens=False)
        return with_special_tokens[: with_special_tokens.index(plain[0])]

    def encode_passages(
        self, passages: list[Passage], turn_end: str, limit: int | None = None
    ) -> list[TrainingSequence]:
        """Tokenize the passages of one conversation. A long one is tokenized only until it is over `limit` tokens."""
        # Several passages share much of their history. Splitting them at each end of a turn makes that history fall
        # into equal pieces, each of which is tokenized once.
        separator = turn_end if len(passages) > 1 and turn_end in self._boundary_tokens else None
        cache: dict[_Piece, _Tokens] = {}
        sequences = []
        for passage in passages:
            passage_limit = limit if len(passage.text) > SHORT_TEXT else None
            tokens_by_start, stopped_at = self._encode_pieces(self._split(passage, separator), cache, passage_limit)
            sequences.append(_mark_trained_tokens(passage, tokens_by_start, stopped_at))
        return sequences

    def encode_continuation(self, before: str, text: str) -> list[int]:
        """Return the tokens of a text that follows `before`, whose own tokens are already fixed."""
        return self._encode_after(before[-_CONTEXT_CHARACTERS:], text).ids

    @cached_property
    def _backend(self) -> Any:
        if not self.tokenizer.is_fast:
            raise UserError(f"Training on messages needs a tokenizer.json, which {self.tokenizer.name_or_path} lacks.")
        return _prepared_backend(self.tokenizer)

    @cached_property
    def _adds_leading_space(self) -> bool:
        """Whether the tokenizer puts a space before a text, as SentencePiece does. No later piece may get one."""
        separately = self._encode_alone("a").ids + self._encode_alone("b").ids
        together = self._encode_alone("ab").ids
        return self.tokenizer.decode(separately) != self.tokenizer.decode(together)

    @cached_property
    def _boundary_tokens(self) -> set[str]:
        """The added tokens before which a text can be split without changing its tokens.

        Nothing merges across the start of an added token, unless that token swallows the white space before it.
        """
        return {token.content for token in self.tokenizer.added_tokens_decoder.values() if not token.lstrip}

    def _split(self, passage: Passage, separator: str | None) -> dict[int, _Piece]:
        """Split a passage before each reply and each separator. Return the pieces by the character where they start."""
        text = passage.text
        boundaries = {0, len(text)} | {start for start, _ in passage.reply_spans}
        if separator:
            boundaries |= {match.start() for match in re.finditer(re.escape(separator), text)}
        pieces = {}
        for start, stop in pairwise(sorted(boundaries)):
            context = text[max(0, start - _CONTEXT_CHARACTERS) : start] if self._adds_leading_space else ""
            pieces[start] = _Piece(context, text[start:stop])
        return pieces

    def _encode_pieces(
        self, pieces: dict[int, _Piece], cache: dict[_Piece, _Tokens], limit: int | None
    ) -> tuple[dict[int, _Tokens], int | None]:
        """Tokenize pieces until there are more than `limit` tokens.

        Return the tokens by where their piece starts, and the character at which they stop, or None if none is left.
        """
        tokens_by_start: dict[int, _Tokens] = {}
        count = 0
        for start, piece in pieces.items():
            if limit is not None and count > limit:
                return tokens_by_start, start
            if limit is not None and piece not in cache:
                needed = limit + 1 - count
                prefix = tokenizable_prefix(self.tokenizer, piece.text, needed)
                if prefix:
                    ids, offsets = self._encode_piece(_Piece(piece.context, prefix.text))
                    tokens_by_start[start] = _Tokens(ids[:needed], offsets[:needed])
                    _, last_stop = offsets[needed - 1]
                    return tokens_by_start, start + last_stop
            if piece not in cache:
                cache[piece] = self._encode_piece(piece)
            tokens_by_start[start] = cache[piece]
            count += len(cache[piece].ids)
        return tokens_by_start, None

    def _encode_piece(self, piece: _Piece) -> _Tokens:
        if self._adds_leading_space:
            return self._encode_after(piece.context, piece.text)
        return self._encode_alone(piece.text)

    def _encode_after(self, context: str, text: str) -> _Tokens:
        """Tokenize a text behind a prefix, which takes any leading space and whose tokens are then dropped.

        The prefix is the real context, unless the text's first token would merge with it.
        """
        for prefix in (context, "\n", "0"):
            prefix_ids = self._encode_alone(prefix).ids
            ids, offsets = self._encode_alone(prefix + text)
            if ids[: len(prefix_ids)] == prefix_ids:
                shift = len(prefix)
                text_offsets = [(start - shift, stop - shift) for start, stop in offsets[len(prefix_ids) :]]
                return _Tokens(ids[len(prefix_ids) :], text_offsets)
        return self._encode_alone(text)

    def _encode_alone(self, text: str) -> _Tokens:
        encoding = self._backend.encode(text, add_special_tokens=False)
        return _Tokens(encoding.ids, encoding.offsets)


def _mark_trained_tokens(
    passage: Passage, tokens_by_start: dict[int, _Tokens], stopped_at: int | None
) -> TrainingSequence:
    """Join the tokens of a passage's pieces, and mark each token that is even partly inside a trained span."""
    piece_starts = list(tokens_by_start)
    first_token_indices = []
    token_ids: list[int] = []
    for tokens in tokens_by_start.values():
        first_token_indices.append(len(token_ids))
        token_ids += tokens.ids

    def token_index(character: int, is_stop: bool) -> int:
        """Convert the start or the stop of a span from characters to tokens."""
        piece_index = bisect_right(piece_starts, character) - 1
        first_token = first_token_indices[piece_index]
        offsets = tokens_by_start[piece_starts[piece_index]].offsets
        offset = character - piece_starts[piece_index]
        if offset == 0:
            return first_token
        if is_stop:  # Count the tokens that start before the character.
            return first_token + bisect_left(offsets, offset, key=itemgetter(0))
        return first_token + bisect_right(offsets, offset, key=itemgetter(1))  # Skip the tokens that end before it.

    trained = [False] * len(token_ids)
    spans = passage.reply_spans + passage.content_spans
    for start, stop in spans:
        token_start = token_index(start, is_stop=False)
        token_stop = token_index(stop, is_stop=True)
        trained[token_start:token_stop] = [True] * (token_stop - token_start)
    if stopped_at is None:
        return TrainingSequence(token_ids, trained)
    rest_is_trained = any(stop > stopped_at for _, stop in spans)
    return TrainingSequence(token_ids, trained, is_complete=False, rest_is_trained=rest_is_trained)


def _prepared_backend(tokenizer: Any) -> Any:
    """Return the Rust tokenizer behind transformers' wrapper, which encodes a short text in half the time."""
    # One call of the wrapper gives the backend the wrapper's settings. That turns off any truncation and padding that
    # tokenizer.json asks for.
    tokenizer("a", add_special_tokens=False)
    return tokenizer.backend_tokenizer


class TextPrefix(NamedTuple):
    """A short stand-in for a long text."""

    text: str
    """A text whose first tokens are the same as those of the long text."""
    end: int
    """The character at which those tokens end."""


def tokenizable_prefix(tokenizer: Any, text: str, count: int) -> TextPrefix | None:
    """Find a short text with the same first `count` tokens as a long one, or return None if all of it is needed."""
    size = max(SHORT_TEXT, count + 2 * SPARE_TOKENS)
    if len(text) <= size or not tokenizer.is_fast:
        return None
    from tokenizers.models import BPE

    backend = _prepared_backend(tokenizer)
    needed = count + SPARE_TOKENS
    while size < len(text):
        prefix = _cut_text(text, size)
        encoding = backend.encode(prefix, add_special_tokens=False)
        if len(encoding) >= needed:
            # BPE only merges neighbours. Other models choose the best split of a whole word, so it must have ended.
            word_has_ended = encoding.token_to_word(count - 1) != encoding.token_to_word(len(encoding) - 1)
            if isinstance(backend.model, BPE) or word_has_ended:
                _, end = encoding.token_to_chars(count - 1)
                return TextPrefix(prefix, end)
        # The growth is bounded, since the text that comes next may have far more tokens to a character.
        growth = 1.1 * needed / max(len(encoding), 1)
        size = int(size * min(max(growth, 1.25), 4))
    return None


def is_far_over_limit(tokenizer: Any, text: str, limit: int) -> bool:
    """Return whether a text is so far over `limit` tokens that they are not worth counting."""
    return tokenizable_prefix(tokenizer, text, limit + 1) is not None


def _cut_text(text: str, size: int) -> str:
    """Cut a text near `size`. Within a run of white space or digits, keep what decides how the tokenizer splits it."""
    if text[size - 1].isspace():
        # Many tokenizers make one word of all the white space up to its last line break.
        rest_of_run = _match_at(_WHITE_SPACE, text, size)
        has_line_break = "\n" in rest_of_run or "\r" in rest_of_run
        return text[:size] + ("\n" if has_line_break else "")
    # Some tokenizers group digits in threes from the right.
    remaining_digits = len(_match_at(_DIGITS, text, size))
    return text[: size + remaining_digits % 3]


def _match_at(pattern: re.Pattern[str], text: str, start: int) -> str:
    match = pattern.match(text, start)
    return match[0] if match else ""
