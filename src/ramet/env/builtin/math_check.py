"""The `math` reward: finds the final answer of a row and of a reply, and compares their values by math-verify.

Tells a reply that has the right value only because it leaves the question's own calculation undone.
"""

import math
import re
import threading
from functools import lru_cache
from typing import Any

from ramet.data.values import BadRow, short_json
from ramet.env.builtin.config import import_extra
from ramet.env.builtin.math_notation import Answer, decimal_comma_reading, read_answer, with_plain_numbers, words_in

_SECONDS_PER_STEP = 5
_LONGEST_ANSWER = 4000
"""In characters, beyond the length of the expected one. Reading an answer takes time that grows with its square."""
_LONGEST_SEARCHED = 50_000
"""A reply that marks no answer is searched for one in this many characters at its end."""
_MARKED_NUMBER = re.compile(r"####[ \t]*\$?(-?[\d,]*(?:\.\d+|\d))[ \t\r]*$", re.MULTILINE)
"""GSM8K's last line. Nothing may follow the number, or it would match a Markdown heading."""
_ANNOUNCEMENT = re.compile(r"####|\banswer(?: is\b:?|:)", re.IGNORECASE)
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])(?<![ap]\.m\.)(?<!M[rs]\.)(?<!Mrs\.)\s+(?=[A-Z])|\n+")
_WORDS_OF_A_SOLUTION = 6
"""A text with more words than this is a sentence or a worked solution, and not an answer that stands alone."""
_NO_VALUE = re.compile(r"nan|n/a|<?na>?|null|[-?\s]*", re.IGNORECASE)
_NUMBER_IN_WORDS = re.compile(
    r"(?:(?:one|two|three|four|five|six|seven|eight|nine|ten|(?:thir|four|fif|six|seven|eigh|nine)teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|million)[ -]?)+"
    r"(?:half|thirds?|quarters?|fourths?)?",
    re.IGNORECASE,
)
_BRACKETED_AMOUNT = re.compile(
    r"\(\s*\d*\.?\d+\s*%?\s*\)%?|\(\s*(?:[$€£]\s*[\d.,]+|[\d.,]+\s*[€£])\s*\)|[$€£]\s*\([\d.,]+\)"
)
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_SPREADSHEET_DATE = re.compile(rf"\d+-(?:{_MONTH})(?:-\d+)?|(?:{_MONTH})-\d+|[\d-]+[ T]00:00:00", re.IGNORECASE)


class MathCheck:
    """Tells whether a reply's final answer equals the expected one. No part of a reply is run as Python."""

    def __init__(self) -> None:
        self._library = import_extra("math_verify", "math")
        self._unbox = import_extra("latex2sympy2_extended.math_normalization", "math").extract_boxed_content
        # Its deadlines are alarm signals, which only the main thread may set. Worker processes run us there.
        self._seconds = _SECONDS_PER_STEP if threading.current_thread() is threading.main_thread() else None
        self._parse_formula = lru_cache(maxsize=1024)(lambda formula: self._parse(f"$\\boxed{{{formula}}}$"))

    def expected(self, cell: str) -> Answer:
        """Find the final answer in a row's cell. A cell that has none, or leaves it in doubt, raises `BadRow`."""
        if _NO_VALUE.fullmatch(cell):
            raise BadRow(f"the answer {short_json(cell)} stands for a missing value.")
        if _SPREADSHEET_DATE.fullmatch(cell):
            raise BadRow(f"the answer {short_json(cell)} looks like a value that a spreadsheet has turned into a date.")
        if _BRACKETED_AMOUNT.fullmatch(with_plain_numbers(cell)):
            amount = re.sub(r"[()]", "", cell).strip()
            raise BadRow(f"the answer {short_json(cell)} may be {amount}, or -{amount} as in accounts.")
        if re.fullmatch(r"[\d.,]+-|-?\d+(?:\.\d+){2,}|[$€£]?[\d.]+[KMB]", cell):
            raise BadRow(f"the answer {short_json(cell)} can be read in more than one way. Write it as a plain number.")
        if _NUMBER_IN_WORDS.fullmatch(cell) and not read_answer(cell).formulas:
            raise BadRow(f"the answer {short_json(cell)} is a number in words. Write it in digits.")
        if marked := self._marked_answer(cell):
            return read_answer(marked)
        final = _ANNOUNCEMENT.split(cell)[-1].strip()
        words = words_in(final)
        if not words or (len(words) <= _WORDS_OF_A_SOLUTION and not _SENTENCE_BREAK.search(final)):
            answer = read_answer(_without_lead_in(final))
            is_in_doubt = not answer.formulas and 0 < len(answer.parts) < len(words) - 1
        else:
            answer = read_answer(_without_lead_in(_last_sentence(final)))
            is_in_doubt = not answer.formulas or len(words_in(answer.formulas[0])) > 1
        if is_in_doubt:
            raise BadRow(f"the answer {short_json(cell)} has no one final value. Put that in \\boxed{{}}.")
        return answer

    @staticmethod
    def check_unambiguous(cell: str) -> None:
        """For a spreadsheet's cell, where a comma between digits is as likely to be a decimal comma as a list."""
        if re.fullmatch(r"\(\d{1,3}(?:,\d{3})+(?:\.\d+)?\)", cell):
            raise BadRow(
                f"the answer {short_json(cell)} may be a point, or negative. Write -{cell[1:-1]}, or add a space."
            )
        if re.fullmatch(r"-?[1-9]\d?(?:,\d\d)+,\d{3}(?:\.\d+)?", cell):
            raise BadRow(
                f"the answer {short_json(cell)} may be one number, or a list. Leave out the commas, or add spaces."
            )
        if decimal := decimal_comma_reading(with_plain_numbers(cell.strip("$€£ "))):
            raise BadRow(
                f"the answer {short_json(cell)} may have a decimal comma, or be a list. "
                f"Write {decimal}, or {cell.replace(',', ', ')}."
            )

    def __call__(self, cell: str, reply: str, question: str = "") -> bool:
        expected = self.expected(cell)
        marked = self._marked_answer(reply)
        longest = len(cell) + _LONGEST_ANSWER
        if marked and len(marked) > longest:
            return False
        reply = _last_words(reply, _LONGEST_SEARCHED)
        final_sentence = _last_sentence(_ANNOUNCEMENT.split(reply)[-1]).strip("* ")
        given = read_answer(marked or _last_words(final_sentence, longest))
        if given.spelling == expected.spelling:
            return True
        if not expected.formulas:
            return _same_parts(expected, given) or (not marked and _ends_with(given.text, expected.text))
        if words_in(expected.text) and not given.formulas and _same_parts(expected, given):  # 3 hours and 20 minutes
            return True
        stands_alone = marked or (len(words_in(reply)) <= 1 and not _SENTENCE_BREAK.search(reply))
        values = self._values(given) if stands_alone else []
        if not marked and all(isinstance(value, str) for value in values):  # a string is what did not parse
            values = self._parse(with_plain_numbers(reply))
        if not any(self._equal(one, other) for one in self._values(expected) for other in values):
            return False
        for spelling in values:
            if isinstance(spelling, str) and is_unsolved(spelling, expected.formulas[0], question):
                # The result may come first, as in "14 is what 13 + 1 makes".
                return not marked and spelling in reply and self(cell, reply.replace(spelling, " "), question)
        return True

    def _values(self, answer: Answer) -> list[Any]:
        return [value for formula in answer.formulas for value in self._parse_formula(formula)]

    def _marked_answer(self, text: str) -> str | None:
        """Return the last `#### 42`, or else what the last box holds, together with any boxes right before it."""
        if numbers := _MARKED_NUMBER.findall(text):
            return str(numbers[-1])
        boxed = self._unbox(text, mode="last")
        return None if boxed == text else boxed.strip()

    def _parse(self, text: str) -> list[Any]:
        return self._library.parse(text, parsing_timeout=self._seconds)

    def _equal(self, expected: Any, given: Any) -> bool:
        """math-verify rounds to a number of decimal places, which is too coarse for 1e-9 and too fine for 4.5e33."""
        verified = self._library.verify(expected, given, timeout_seconds=self._seconds)
        try:
            with_deadline = self._library.utils.timeout(self._seconds)
            difference = with_deadline(_relative_difference)(expected, given)
        except (Exception, self._library.errors.TimeoutException):  # they are not numbers, or not as many
            return verified
        is_rounded = any(atom.is_Float for value in (expected, given) for atom in value.atoms())
        if verified:
            return difference <= (1e-4 if is_rounded else 1e-20)
        return is_rounded and expected.is_number and given.is_number and difference <= 1e-15


def _relative_difference(expected: Any, given: Any) -> float:
    """Return the largest one between the numbers of two values. It raises an exception for other values."""
    ours, theirs = (sorted(_numbers(value), key=lambda number: number.as_real_imag()) for value in (expected, given))
    unequal = [(one, other) for one, other in zip(ours, theirs, strict=True) if one != other]
    return max((float(abs(one - other) / max(abs(one), abs(other))) for one, other in unequal), default=0.0)


def _numbers(value: Any) -> list[Any]:
    if value.is_Equality and value.lhs.is_Symbol:
        return _numbers(value.rhs)
    if type(value).__name__ in ("FiniteSet", "Tuple"):
        return [number for item in value.args for number in _numbers(item)]
    if not value.is_number or any(type(part).__name__ == "UnevaluatedExpr" for part in value.args):
        raise TypeError("This is no number, or is a percentage, which math-verify also compares without its sign.")
    return [value.doit().evalf(30)]


def _last_words(text: str, characters: int) -> str:
    """Return the end of a long text, without a word that the cut splits, since 1004 would pass for 4."""
    return text if len(text) <= characters else re.sub(r"^\S*\s*", "", text[-characters:], count=1)


def _last_sentence(text: str) -> str:
    return _SENTENCE_BREAK.split(text.strip())[-1]


def _without_lead_in(sentence: str) -> str:
    """Of `So the area is $2\\pi$.`, return the formula."""
    match = re.fullmatch(r"([^\d$\\]+\s)(\$[^$]+\$|\\\(.+\\\))[^\d$\\]*", sentence)
    return match[2] if match and len(words_in(match[1])) > 1 else sentence


def _same_parts(expected: Answer, given: Answer) -> bool:
    return bool(expected.parts) and expected.parts == given.parts


def _ends_with(sentence: str, words: str) -> bool:
    """Tell whether a sentence such as "So she walks east" ends in the words, and neither denies nor hedges them."""
    ending = re.search(rf"(?<![\w.-])\**{re.escape(words)}\W*$", sentence, re.IGNORECASE)
    return ending is not None and not re.search(r"\b(?:not|or|and)\b|n't", sentence[: ending.start()][-20:])


_NUMBER = r"\d*\.?\d+"
_FRACTION = re.compile(r"\\[dt]?frac\s*(\{[^{}]*\}|\d)\s*(\{[^{}]*\}|\d)")
_SPELLINGS = {
    r"\*\*": "^",
    r"\\times|\\cdot|[\u00d7\u00b7]|(?<=\d)\s*x\s*(?=\d)": "*",
    r"\\div|\u00f7": "/",
    r"\u221a": r"\\sqrt",
    r"\u2212": "-",
    r"\\left|\\right|\\[,;:! ()\[\]]|[\s{}()$]|(?<=\d),(?=\d{3})": "",
}
_OPERATION = re.compile(r".[-+*/^!]|sqrt|binom|log|sin|cos|tan")


def is_unsolved(given: str, expected: str, question: str) -> bool:
    """Tell whether `given` is a calculation that the question spells out, or a mere sum or product for a number."""
    given, expected = (re.sub(r"^[a-zA-Z]=", "", _bare(formula)) for formula in (given, expected))
    if sorted(given) == sorted(expected) or not _OPERATION.search(given):
        return False
    fraction = re.fullmatch(r"-?(\d{1,100})/(\d{1,100})", given)
    if fraction and math.gcd(int(fraction[1]), int(fraction[2])) == 1 and int(fraction[2]) != 1:
        return False  # A fraction in lowest terms is a finished answer, wherever else it appears.
    if re.fullmatch(rf"-?{_NUMBER}", expected) and re.fullmatch(r"-?[\d.]+(?:[-+*]-?[\d.]+)+", given):
        return True
    return re.search(rf"(?<!\d){re.escape(given)}(?!\d)", _bare(question)) is not None


def _bare(text: str) -> str:
    """Spell each operation in one way, with no spaces or brackets."""
    text = _FRACTION.sub(r"\1/\2", text)
    for spellings, sign in _SPELLINGS.items():
        text = re.sub(spellings, sign, text)
    return text
