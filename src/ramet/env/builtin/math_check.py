"""The `math` reward: finds the final answer in a dataset's cell and in a reply, and compares their values.

The comparison itself is done by the math-verify library. This module adds what that leaves open. It refuses a cell
whose answer is in doubt, reads notation that is not LaTeX (with `math_notation.py`), compares very small and very
large numbers by their relative difference, and rejects a reply that only repeats the question's calculation.
"""

import math
import re
import threading
from functools import lru_cache
from typing import Any

from ramet.data.values import BadRow, short_json
from ramet.env.builtin.config import import_extra
from ramet.env.builtin.math_notation import Answer, decimal_comma_reading, read_answer, with_plain_numbers, words_in

_TIMEOUT_SECONDS = 5
"""How long math-verify may take for one parse or one comparison."""
_MAX_EXTRA_ANSWER_CHARACTERS = 4000
"""How much longer than the expected answer a given one may be. The time to read it grows with its length squared."""
_MAX_SEARCHED_CHARACTERS = 50_000
"""A reply that marks no answer is searched for one in this many characters at its end."""
_MAX_WORDS_OF_BARE_ANSWER = 6
"""A text with more words than this is a sentence or a worked solution, and not an answer that stands alone."""

_HASH_MARKED_NUMBER = re.compile(r"####[ \t]*\$?(-?[\d,]*(?:\.\d+|\d))[ \t\r]*$", re.MULTILINE)
"""GSM8K's last line, `#### 42`. Nothing may follow the number, or this would match a Markdown heading."""
_ANSWER_ANNOUNCEMENT = re.compile(r"####|\banswer(?: is\b:?|:)", re.IGNORECASE)
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])(?<![ap]\.m\.)(?<!M[rs]\.)(?<!Mrs\.)\s+(?=[A-Z])|\n+")

# These match the cells whose value is in doubt.
_MISSING_VALUE = re.compile(r"nan|n/a|<?na>?|null|[-?\s]*", re.IGNORECASE)
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_SPREADSHEET_DATE = re.compile(rf"\d+-(?:{_MONTH})(?:-\d+)?|(?:{_MONTH})-\d+|[\d-]+[ T]00:00:00", re.IGNORECASE)
_BRACKETED_AMOUNT = re.compile(
    r"\(\s*\d*\.?\d+\s*%?\s*\)%?|\(\s*(?:[$€£]\s*[\d.,]+|[\d.,]+\s*[€£])\s*\)|[$€£]\s*\([\d.,]+\)"
)
_AMBIGUOUS_NUMBER = re.compile(r"[\d.,]+-|-?\d+(?:\.\d+){2,}|[$€£]?[\d.]+[KMB]")
"""A number such as `7-`, `1.234.567` or `5K`."""
_NUMBER_IN_WORDS = re.compile(
    r"(?:(?:one|two|three|four|five|six|seven|eight|nine|ten|(?:thir|four|fif|six|seven|eigh|nine)teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|million)[ -]?)+"
    r"(?:half|thirds?|quarters?|fourths?)?",
    re.IGNORECASE,
)

# These serve to compare a reply's formula with the question's.
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\s*(\{[^{}]*\}|\d)\s*(\{[^{}]*\}|\d)")
_PLAIN_SPELLINGS = {
    r"\*\*": "^",
    r"\\times|\\cdot|[\u00d7\u00b7]|(?<=\d)\s*x\s*(?=\d)": "*",
    r"\\div|\u00f7": "/",
    r"\u221a": r"\\sqrt",
    r"\u2212": "-",
    r"\\left|\\right|\\[,;:! ()\[\]]|[\s{}()$]|(?<=\d),(?=\d{3})": "",
}
_OPERATION = re.compile(r".[-+*/^!]|sqrt|binom|log|sin|cos|tan")


class MathCheck:
    """A function that tells whether a reply's final answer equals the expected one. It never runs a reply as Python."""

    def __init__(self) -> None:
        self._math_verify = import_extra("math_verify", "math")
        self._extract_boxed = import_extra("latex2sympy2_extended.math_normalization", "math").extract_boxed_content
        # math-verify's timeouts are alarm signals, which only the main thread may set. Workers call it from there.
        is_main_thread = threading.current_thread() is threading.main_thread()
        self._timeout = _TIMEOUT_SECONDS if is_main_thread else None
        self._parse_formula = lru_cache(maxsize=1024)(lambda formula: self._parse(f"$\\boxed{{{formula}}}$"))

    def __call__(self, cell: str, reply: str, question: str = "") -> bool:
        """Tell whether `reply` gives the answer in `cell`. A calculation that is copied from `question` is wrong."""
        expected = self.expected_answer(cell)
        marked = self._marked_answer(reply)
        max_length = len(cell) + _MAX_EXTRA_ANSWER_CHARACTERS
        if marked and len(marked) > max_length:
            return False
        reply = _tail(reply, _MAX_SEARCHED_CHARACTERS)
        final_sentence = _last_sentence(_after_announcement(reply)).strip("* ")
        given = read_answer(marked or _tail(final_sentence, max_length))

        if given.spelling == expected.spelling:
            return True
        if not expected.formulas:  # The answer is in words, or is a time of day.
            return _has_same_parts(expected, given) or (not marked and _ends_with_words(given.text, expected.text))
        if words_in(expected.text) and not given.formulas and _has_same_parts(expected, given):
            return True  # The answer is like "3 hours and 20 minutes", which could also have been read as a list.

        given_values = self._given_values(given, reply, is_marked=bool(marked))
        expected_values = self._parse_answer(expected)
        if not any(self._is_equal(one, other) for one in expected_values for other in given_values):
            return False
        # Besides each value, math-verify returns the text that it was parsed from.
        for spelling in given_values:
            if isinstance(spelling, str) and _is_left_unsolved(spelling, expected.formulas[0], question):
                if marked or spelling not in reply:
                    return False
                # The result may come before the calculation, as in "14 is what 13 + 1 makes".
                return self(cell, reply.replace(spelling, " "), question)
        return True

    def expected_answer(self, cell: str) -> Answer:
        """Return the final answer in a dataset's cell. Raise `BadRow` if the cell has none, or leaves it in doubt."""
        _refuse_doubtful_value(cell)
        marked = self._marked_answer(cell)
        if marked:
            return read_answer(marked)

        final_part = _after_announcement(cell).strip()
        words = words_in(final_part)
        is_short_phrase = len(words) <= _MAX_WORDS_OF_BARE_ANSWER and not _SENTENCE_BREAK.search(final_part)
        if not words or is_short_phrase:
            answer = read_answer(_without_lead_in(final_part))
            # Several numbers among more words than their units are a sentence, and not a quantity in parts.
            is_in_doubt = not answer.formulas and 0 < len(answer.parts) < len(words) - 1
        else:
            answer = read_answer(_without_lead_in(_last_sentence(final_part)))
            is_in_doubt = not answer.formulas or len(words_in(answer.formulas[0])) > 1
        if is_in_doubt:
            raise BadRow(f"the answer {short_json(cell)} has no single final value. Put that value in \\boxed{{}}.")
        return answer

    @staticmethod
    def check_commas_are_unambiguous(cell: str) -> None:
        """Raise `BadRow` for a spreadsheet's cell in which a comma may separate a list, thousands or decimals."""
        subject = f"the answer {short_json(cell)}"
        if re.fullmatch(r"\(\d{1,3}(?:,\d{3})+(?:\.\d+)?\)", cell):
            raise BadRow(f"{subject} may be a point, or a negative number. Write -{cell[1:-1]}, or add a space.")
        if re.fullmatch(r"-?[1-9]\d?(?:,\d\d)+,\d{3}(?:\.\d+)?", cell):
            raise BadRow(f"{subject} may be one number, or a list. Leave out the commas, or add spaces.")
        decimal = decimal_comma_reading(with_plain_numbers(cell.strip("$€£ ")))
        if decimal:
            as_list = cell.replace(",", ", ")
            raise BadRow(f"{subject} may have a decimal comma, or be a list. Write {decimal}, or {as_list}.")

    def _marked_answer(self, text: str) -> str | None:
        """Return the last `#### 42`, or else the content of the last box, together with any boxes right before it."""
        numbers = _HASH_MARKED_NUMBER.findall(text)
        if numbers:
            return str(numbers[-1])
        boxed = self._extract_boxed(text, mode="last")
        return None if boxed == text else boxed.strip()

    def _given_values(self, given: Answer, reply: str, is_marked: bool) -> list[Any]:
        """Return the values that a reply's answer may stand for. If none is marked, math-verify may search for one."""
        if is_marked:
            return self._parse_answer(given)
        is_bare_answer = len(words_in(reply)) <= 1 and not _SENTENCE_BREAK.search(reply)
        values = self._parse_answer(given) if is_bare_answer else []
        if all(isinstance(value, str) for value in values):  # math-verify returns only text for what it cannot parse.
            return self._parse(with_plain_numbers(reply))
        return values

    def _parse_answer(self, answer: Answer) -> list[Any]:
        return [value for formula in answer.formulas for value in self._parse_formula(formula)]

    def _parse(self, text: str) -> list[Any]:
        return self._math_verify.parse(text, parsing_timeout=self._timeout)

    def _is_equal(self, expected: Any, given: Any) -> bool:
        """Compare two parsed values, and correct math-verify's verdict by their relative difference.

        math-verify rounds to a fixed number of decimal places, which is too coarse for 1e-9 and too fine for 4.5e33.
        """
        verified = self._math_verify.verify(expected, given, timeout_seconds=self._timeout)
        try:
            with_timeout = self._math_verify.utils.timeout(self._timeout)
            difference = with_timeout(_relative_difference)(expected, given)
        except (Exception, self._math_verify.errors.TimeoutException):
            return verified  # The values are not numbers, or do not hold equally many.
        has_decimals = any(atom.is_Float for value in (expected, given) for atom in value.atoms())
        if verified:
            return difference <= (1e-4 if has_decimals else 1e-20)
        return has_decimals and expected.is_number and given.is_number and difference <= 1e-15


def _refuse_doubtful_value(cell: str) -> None:
    """Raise `BadRow` for a cell that a spreadsheet may have mangled, or that could stand for several numbers."""
    if _MISSING_VALUE.fullmatch(cell):
        problem = "stands for a missing value."
    elif _SPREADSHEET_DATE.fullmatch(cell):
        problem = "looks like a value that a spreadsheet has turned into a date."
    elif _BRACKETED_AMOUNT.fullmatch(with_plain_numbers(cell)):
        amount = re.sub(r"[()]", "", cell).strip()
        problem = f"may be {amount}, or -{amount} as in accounting."
    elif _AMBIGUOUS_NUMBER.fullmatch(cell):
        problem = "can be read in more than one way. Write it as a plain number."
    elif _NUMBER_IN_WORDS.fullmatch(cell) and not read_answer(cell).formulas:
        problem = "is a number in words. Write it in digits."
    else:
        return
    raise BadRow(f"the answer {short_json(cell)} {problem}")


def _relative_difference(expected: Any, given: Any) -> float:
    """Return the largest relative difference between the numbers in two SymPy values. Other values raise an error."""
    pairs = zip(_sorted_numbers(expected), _sorted_numbers(given), strict=True)
    differences = [float(abs(one - other) / max(abs(one), abs(other))) for one, other in pairs if one != other]
    return max(differences, default=0.0)


def _sorted_numbers(value: Any) -> list[Any]:
    return sorted(_numbers_in(value), key=lambda number: number.as_real_imag())


def _numbers_in(value: Any) -> list[Any]:
    """Return the numbers in a SymPy number, set, tuple or equation such as `x = 3`, each to 30 digits."""
    if value.is_Equality and value.lhs.is_Symbol:
        return _numbers_in(value.rhs)
    if type(value).__name__ in ("FiniteSet", "Tuple"):
        return [number for item in value.args for number in _numbers_in(item)]
    # A percentage is left to math-verify, which also accepts it without its percent sign.
    if not value.is_number or any(type(part).__name__ == "UnevaluatedExpr" for part in value.args):
        raise TypeError("The value is not a number, or is a percentage.")
    return [value.doit().evalf(30)]


def _is_left_unsolved(given: str, expected: str, question: str) -> bool:
    """Tell whether `given` has the right value only because it leaves a calculation undone.

    That is so if the question spells out the same calculation, or if a plain sum or product is given for a number.
    """
    given = re.sub(r"^[a-zA-Z]=", "", _plain_spelling(given))
    expected = re.sub(r"^[a-zA-Z]=", "", _plain_spelling(expected))
    if sorted(given) == sorted(expected) or not _OPERATION.search(given):
        return False
    fraction = re.fullmatch(r"-?(\d{1,100})/(\d{1,100})", given)
    if fraction:
        numerator, denominator = map(int, fraction.groups())
        if math.gcd(numerator, denominator) == 1 and denominator != 1:
            return False  # A fraction in lowest terms is a finished answer, even if the question has it too.
    if re.fullmatch(r"-?\d*\.?\d+", expected) and re.fullmatch(r"-?[\d.]+(?:[-+*]-?[\d.]+)+", given):
        return True
    return re.search(rf"(?<!\d){re.escape(given)}(?!\d)", _plain_spelling(question)) is not None


def _plain_spelling(text: str) -> str:
    """Spell each operation in one way, with no spaces or brackets."""
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    for pattern, replacement in _PLAIN_SPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    return text


def _tail(text: str, characters: int) -> str:
    """Return the end of a long text. A word that the cut splits is dropped, or else 1004 could pass for 4."""
    if len(text) <= characters:
        return text
    return re.sub(r"^\S*\s*", "", text[-characters:], count=1)


def _after_announcement(text: str) -> str:
    """Return what follows the last "answer is", "answer:" or "####", or the whole text if it has none."""
    return _ANSWER_ANNOUNCEMENT.split(text)[-1]


def _last_sentence(text: str) -> str:
    return _SENTENCE_BREAK.split(text.strip())[-1]


def _without_lead_in(sentence: str) -> str:
    """Return the formula in a sentence such as "So the area is $x$.", and any other sentence unchanged."""
    match = re.fullmatch(r"(?P<words>[^\d$\\]+\s)(?P<formula>\$[^$]+\$|\\\(.+\\\))[^\d$\\]*", sentence)
    if match and len(words_in(match["words"])) > 1:
        return match["formula"]
    return sentence


def _has_same_parts(expected: Answer, given: Answer) -> bool:
    return bool(expected.parts) and expected.parts == given.parts


def _ends_with_words(sentence: str, words: str) -> bool:
    """Tell whether a sentence such as "So she walks east" ends in `words`, and neither denies nor hedges them."""
    ending = re.search(rf"(?<![\w.-])\**{re.escape(words)}\W*$", sentence, re.IGNORECASE)
    if ending is None:
        return False
    just_before = sentence[: ending.start()][-20:]
    return not re.search(r"\b(?:not|or|and)\b|n't", just_before)
