"""Passages as tokens, with the trained ones marked.

The first tokens of a long text, found without tokenising all of it, which takes hundreds of bytes a character.
"""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

from ramet.chat.passages import Passage, Span
from ramet.chat.template_traits import TemplateTraits
from ramet.errors import UserError
from ramet.records import Image

_Piece = tuple[str, str]
"""The text before it, as far as that matters to the tokenizer, and its own text."""
_Encoded = tuple[list[int], list[Span]]
"""Ids, and the characters that each stands for."""


@dataclass
class TrainingSequence:
    token_ids: list[int]
    trained: list[bool]
    images: tuple[Image, ...] = ()
    is_complete: bool = True
    """False if these are only the first tokens of a long sequence. The sequence is then over the limit."""
    rest_is_trained: bool = False
    """Whether something is trained in the part that was not tokenised."""

    def trains_from(self, place: int) -> bool:
        """Tell whether a token from that place on is trained."""
        return self.rest_is_trained or any(self.trained[place:])


class Encoder:
    """Encodes a reply apart from its prompt: the model gets the prompt's tokens first, and cannot merge into them."""

    def __init__(self, tokenizer: Any, dialect: TemplateTraits) -> None:
        if not tokenizer.is_fast:
            raise UserError(f"Training on messages needs a tokenizer.json, which {tokenizer.name_or_path} lacks.")
        # The backend encodes a short text in half the time that transformers' wrapper takes. One call of the wrapper
        # gives it the wrapper's settings, and turns off any truncation and padding that tokenizer.json asks for.
        tokenizer("a", add_special_tokens=False)
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        # SentencePiece writes a space before a text, which must not appear in the middle of a passage.
        self._pads_start = tokenizer.decode(self._ids("a") + self._ids("b")) != tokenizer.decode(self._ids("ab"))
        # Nothing merges across the start of an added token, unless it swallows the space before it.
        firm = {token.content for token in tokenizer.added_tokens_decoder.values() if not token.lstrip}
        self._seam = re.compile(re.escape(dialect.turn_end)) if dialect.turn_end in firm else None

    def encode(self, passages: list[Passage], limit: int | None = None) -> list[TrainingSequence]:
        """A long passage is tokenised only until it has more than `limit` tokens."""
        # The history that passages have in common falls into equal pieces, each encoded once.
        known: dict[_Piece, _Encoded] = {}
        sequences = []
        for passage in passages:
            pieces = self._cut(passage, at_seams=len(passages) > 1)
            is_long = len(passage.text) > SHORT_TEXT
            sequences.append(_mark(passage, *self._encode_pieces(pieces, known, limit if is_long else None)))
        return sequences

    def ids_after(self, before: str, text: str) -> list[int]:
        """The tokens of a text that follows others which are already fixed."""
        return self._encode_after(before[-32:], text)[0]

    def _cut(self, passage: Passage, at_seams: bool) -> dict[int, _Piece]:
        """By the place where each piece starts."""
        text, starts = passage.text, {start for start, _ in passage.replies}
        seams = {seam.start() for seam in self._seam.finditer(text)} if at_seams and self._seam else set()
        return {
            start: (text[max(0, start - 32) : start] if self._pads_start else "", text[start:stop])
            for start, stop in pairwise(sorted({0, len(text)} | starts | seams))
        }

    def _encode_pieces(
        self, pieces: dict[int, _Piece], known: dict[_Piece, _Encoded], limit: int | None
    ) -> tuple[dict[int, _Encoded], int | None]:
        """Return the pieces' tokens by where each starts, and the character at which they stop short, if they do."""
        encoded: dict[int, _Encoded] = {}
        count = 0
        for start, piece in pieces.items():
            if limit is not None and count > limit:
                return encoded, start
            if limit is not None and piece not in known:
                wanted = limit + 1 - count
                before, text = piece
                opening = tokenizable_prefix(self._tokenizer, text, wanted)
                if opening:
                    ids, offsets = self._encode(before, opening.text)
                    encoded[start] = ids[:wanted], offsets[:wanted]
                    return encoded, start + offsets[wanted - 1][1]
            if piece not in known:
                known[piece] = self._encode(*piece)
            encoded[start] = known[piece]
            count += len(known[piece][0])
        return encoded, None

    def _encode(self, before: str, text: str) -> _Encoded:
        return self._encode_after(before, text) if self._pads_start else self._encode_alone(text)

    def _encode_after(self, before: str, text: str) -> _Encoded:
        """Behind a lead that takes the tokenizer's opening space: the true one, unless the text merges into it."""
        for lead in (before, "\n", "0"):
            skipped, (ids, offsets) = self._ids(lead), self._encode_alone(lead + text)
            if ids[: len(skipped)] == skipped:
                return ids[len(skipped) :], [(a - len(lead), b - len(lead)) for a, b in offsets[len(skipped) :]]
        return self._encode_alone(text)

    def _encode_alone(self, text: str) -> _Encoded:
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def _ids(self, text: str) -> list[int]:
        return self._encode_alone(text)[0]


def _mark(passage: Passage, encoded: dict[int, _Encoded], end: int | None) -> TrainingSequence:
    starts = list(encoded)
    firsts = []
    ids: list[int] = []
    for piece_ids, _ in encoded.values():
        firsts.append(len(ids))
        ids += piece_ids

    def token_at(place: int, is_end: bool) -> int:
        """A token that is partly inside a span counts as inside."""
        number = bisect_right(starts, place) - 1
        offsets = encoded[starts[number]][1]
        inside = place - starts[number]
        if inside == 0:
            return firsts[number]
        if is_end:
            return firsts[number] + bisect_left(offsets, inside, key=itemgetter(0))
        return firsts[number] + bisect_right(offsets, inside, key=itemgetter(1))

    trained = [False] * len(ids)
    spans = passage.replies + passage.bodies
    for start, stop in spans:
        first, last = token_at(start, is_end=False), token_at(stop, is_end=True)
        trained[first:last] = [True] * (last - first)
    if end is None:
        return TrainingSequence(ids, trained)
    return TrainingSequence(ids, trained, is_complete=False, rest_is_trained=any(stop > end for _, stop in spans))


SHORT_TEXT = 2**15
"""A text of at most this many characters is always tokenised whole."""
SPARE_TOKENS = 1024
"""Cutting a text changes its last few tokens, so this many are never relied on."""

_WHITE_SPACE = re.compile(r"\s*")
_DIGITS = re.compile(r"\d*")


class Opening(NamedTuple):
    text: str
    """A short stand-in for the long text, whose first tokens are the same."""
    end: int
    """The character at which those tokens end."""


def tokenizable_prefix(tokenizer: Any, text: str, count: int) -> Opening | None:
    """Find a stand-in for the first `count` tokens of a text. None means that the text should be tokenised whole."""
    size = max(SHORT_TEXT, count + 2 * SPARE_TOKENS)
    if len(text) <= size or not tokenizer.is_fast:
        return None
    from tokenizers.models import BPE

    # This call turns off any truncation and padding that tokenizer.json asks of the backend.
    tokenizer("a", add_special_tokens=False)
    backend = tokenizer.backend_tokenizer
    wanted = count + SPARE_TOKENS
    while size < len(text):
        stand_in = _cut(text, size)
        encoding = backend.encode(stand_in, add_special_tokens=False)
        found = len(encoding)
        # BPE merges neighbours. Other models choose the best split of a whole word, so that word must have ended.
        if found >= wanted and (
            isinstance(backend.model, BPE) or encoding.token_to_word(count - 1) != encoding.token_to_word(found - 1)
        ):
            return Opening(stand_in, encoding.token_to_chars(count - 1)[1])
        # The growth is bounded, since what comes next may have far more tokens to a character.
        size = int(size * min(max(1.1 * wanted / max(found, 1), 1.25), 4))
    return None


def is_far_over_limit(tokenizer: Any, text: str, limit: int) -> bool:
    """Tell whether a text is so far over `limit` tokens that they are not worth counting."""
    return tokenizable_prefix(tokenizer, text, limit + 1) is not None


def _cut(text: str, size: int) -> str:
    """Cut a text near `size`. Where that is within a run of white space or digits, keep what decides how it splits."""
    if text[size - 1].isspace():
        # Many tokenizers make one word of all white space up to its last line break.
        rest = _run(_WHITE_SPACE, text, size)
        return text[:size] + ("\n" if "\n" in rest or "\r" in rest else "")
    # Some group digits in threes from the right.
    return text[: size + len(_run(_DIGITS, text, size)) % 3]


def _run(pattern: re.Pattern[str], text: str, start: int) -> str:
    match = pattern.match(text, start)
    return match[0] if match else ""
