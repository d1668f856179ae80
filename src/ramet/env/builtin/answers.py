"""The two ways to compare a reply with a known answer."""

import math
import re
import threading
from decimal import Decimal
from functools import lru_cache
from typing import Any

from ramet.data.messages import as_text
from ramet.env.builtin.extras import import_extra
from ramet.env.results import BadReward
from ramet.rollouts import Reply

_SECONDS_PER_STEP = 5
_NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?"
_MARKED_NUMBER = re.compile(rf"####[ \t]*\$?({_NUMBER})[ \t\r]*$", re.MULTILINE)
"""GSM8K's last line. Nothing may follow the number, or it would match a Markdown heading."""
_DELIMITED_MATH = re.compile(r"\\boxed|\\\(|(?<!\\)\\\[|(?<!\\)\$.+(?<!\\)\$", re.DOTALL)
_WORDS = re.compile(r"[^\W\d_]{3}[:,]?\s|\s[^\W\d_]{3}")


def answer_text(value: Any, what: str, exactly: bool) -> str:
    """1.50 has lost its spelling once it is parsed, which matters only to an exact comparison."""
    if isinstance(value, float) and math.isfinite(value) and not exactly:
        return format(Decimal(repr(value)), "f")
    return as_text(value, what).strip()


def final_text(reply: Reply) -> str:
    """Without the reasoning, where wrong answers are tried out too."""
    return (reply.message.get("content") or "").strip()


class MathCheck:
    """Whether a reply's final answer equals the expected one, by math-verify."""

    def __init__(self) -> None:
        self._library = import_extra("math_verify", "math")
        # Its deadlines are alarm signals, which only the main thread may set. Worker processes run us there.
        self._seconds = _SECONDS_PER_STEP if threading.current_thread() is threading.main_thread() else None
        self._expected = lru_cache(maxsize=1024)(self._parse_expected)

    def __call__(self, answer: str, text: str) -> bool:
        given = self._library.parse(_marked_number(text) or text, parsing_timeout=self._seconds)
        return self._library.verify(self._expected(answer), given, timeout_seconds=self._seconds)

    def _parse_expected(self, answer: str) -> list[Any]:
        if not (parsed := self._library.parse(_as_findable(answer), parsing_timeout=self._seconds)):
            raise BadReward(f"math-verify finds no number or formula in the expected answer {answer!r:.200}.")
        return parsed


def _marked_number(text: str) -> str | None:
    numbers = _MARKED_NUMBER.findall(text)
    return numbers[-1].replace(",", "") if numbers else None


def _as_findable(answer: str) -> str:
    """math-verify searches prose. Of a formula without delimiters, such as `2\\sqrt{3}`, it would find only the 2."""
    if number := _marked_number(answer):
        return number
    answer = answer.rpartition("####")[2].strip()
    if re.fullmatch(rf"\$?{_NUMBER}", answer):
        return answer.lstrip("$").replace(",", "")
    is_prose = "\\" not in answer and _WORDS.search(answer)
    return answer if is_prose or _DELIMITED_MATH.search(answer) else f"${answer}$"
