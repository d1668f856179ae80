"""Reads a final answer as people write it, and translates it into the LaTeX that math-verify expects.

People add units, separate thousands, use e-notation, give a quantity in parts, or answer in words. Given such text,
math-verify still finds some value, such as the product of a word's letters. `read_answer` is the entry point, and the
`math` reward (`math_check.py`) calls it for both the expected answer and the reply's.
"""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from string import ascii_lowercase

# Numbers
_NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_VALUE = re.compile(rf"(?<![\w.^/])(?:-?\d+ \d+/\d+|(?:{_NUMBER}|-?\.\d+)(?:/\d+)?)%?")
"""A number in a sentence. It may be a fraction, a mixed number or a percentage."""
_SPACED_DIGITS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:(?:[ '\u2019]|\\,|,\\! ?|\{,\})\d{3})+(?![\d/])")
"""A number whose thousands are separated by spaces, apostrophes or LaTeX's spacing, such as `2 500 000`."""
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?!\d)")
"""A number whose thousands are separated by commas."""
_DECIMAL_COMMA = re.compile(r"(-?(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+)),(\d+)(\s*%|\s+[^\W\d_]+)?")
"""A number such as `3,5` or `1.234,5`, which a percent sign or a unit may follow."""
_E_NOTATION = re.compile(r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE][-+]?\d{1,3}(?!\w|\.\d)")
_MAY_BE_EULERS_NUMBER = re.compile(r"-?[2-9]e[-+][1-9]")
"""A text such as `2e-1`, which is either 0.2 or 2e minus 1."""
_TIME_OR_DATE = re.compile(r"\d{1,2}:\d\d(?::\d\d)?\s*(?:[ap]\.?m\.?)?|\d{4}-\d\d-\d\d|\d+/\d+/\d+", re.IGNORECASE)
"""A time of day or a date."""
_WITH_A_UNIT = re.compile(
    rf"({_VALUE.pattern})(?:\s*(?:[cmk]m|[mk]g|m[lL]|°[CF]?)|\s\(?[mgsLlhNJWVK])(?:/[a-z]+)?(?:\^\{{?[23]\}}?)?\)?"
)
"""A number with an abbreviated unit, such as `12 cm^2`."""
_UNIT_IN_BRACKETS = re.compile(r"(?<=[\w%])\s+\((?:[^\W\d_]{2}[^()\d\\]*(?:\^?[23])?|[$%]|[°ºmgsLl][CF23]?)\)")
"""The unit in `7 (pears)`."""

# Words
_WORD = re.compile(
    r"(?<![\w\\{])[^\W\d_]{3,}|(?i:\b(?:no|is|it|of|to|so|we|he)\b)|(?<=\d )(?:ft|in|lb|oz|hr)\b|[\u3040-\u9fff]"
)
"""Three letters or more, a common short word, a short unit after a number, or a Chinese or Japanese character."""
_FUNCTION_NAME = re.compile(r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|exp|sqrt|inf|infinity|mod|max|min|gcd|lcm")
_COMPARISON = re.compile(r"\b(?:than|least|most|not|between|over|under|above|below)\b", re.IGNORECASE)
_MONTH = re.compile(r"\b(?:January|February|March|April|May|June|July|August|September|October|November|December)\b")
_SCALES = {"dozen": 12, "hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SMALL_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_LIST_SEPARATOR = re.compile(r"\s*(?:[,;]?\s(?:and|or)\s|;|,\s)\s*")
"""What stands between the items of a list."""
_MAX_WORDS_OF_LIST_ITEM = 3

# Markup
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|mbox|mathrm)\s*\{([^{}]*)\}")
_LATEX_SPACE = re.compile(r"(?<!\\)\\[,;: ]|\\q?quad|~")
_DELIMITED = re.compile(
    r"(?<!\\)\$\$?((?:\\\$|[^$])+?)(?<!\\)\$\$?(?!\d)|\\\((.+?)\\\)|(?<!\\)\\\[(.+?)\\\]", re.DOTALL
)
"""A formula between dollar signs, or between LaTeX's other delimiters for math."""
_ASCII_SIGNS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2044": "/"})


@dataclass(frozen=True)
class Answer:
    """A final answer, with the values that it may stand for."""

    text: str
    """The answer as it is written, without LaTeX's markup for text."""
    formulas: tuple[str, ...] = ()
    """Each possible value, in LaTeX. There is none if the answer is in words, or is a quantity in parts."""

    @property
    def spelling(self) -> str:
        """The text without spaces, ordinal endings, brackets around a lone letter, or the letter case of words."""
        text = re.sub(r"^\(([A-Z])\)$", r"\1", self.text)
        text = re.sub(r"(?<=\d)(?:st|nd|rd|th)\b", "", text)
        text = re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", text)
        return text if self.formulas else text.casefold()

    @property
    def parts(self) -> list[str]:
        """The numbers of a time of day or of a quantity in parts, such as 3 hours 20 minutes. Otherwise it is empty."""
        found = re.findall(r"\d+(?:\.\d+)?|(?<![a-z])[ap](?=\.?m\b)", self.text.casefold())
        number_count = sum(part[0].isdigit() for part in found)  # The others are the "a" or "p" of a.m. or p.m.
        return [part.lstrip("0") for part in found] if number_count > 1 else []


def read_answer(written: str) -> Answer:
    """Read a final answer that stands alone, such as the content of a box."""
    latex = with_plain_numbers(_to_ascii(written))
    latex = _UNIT_IN_BRACKETS.sub("", latex).strip().rstrip(".").strip() or latex
    is_delimited = _DELIMITED.search(latex) is not None
    latex = _DELIMITED.sub(lambda match: match[match.lastindex or 0], latex).strip()
    text = _without_text_markup(latex)

    if _TIME_OR_DATE.fullmatch(text):
        return Answer(text)
    undelimited = written.strip("$ ")
    if _MAY_BE_EULERS_NUMBER.fullmatch(undelimited):
        return Answer(undelimited, (text, undelimited.replace("e", " e ")))
    decimal = decimal_comma_reading(text)
    # "-3,0" is read only as a list, or else the single root -3 would pass for the two roots -3 and 0.
    if decimal and not re.search(r",0+$", text):
        return Answer(text, (text.replace(",", ", "), decimal))
    number_list = _list_of_numbers(text)
    if number_list:
        return Answer(text, (number_list,))
    # Between math delimiters, an unbroken run of letters is a product of variables and not a word.
    is_run_of_variables = is_delimited and not _TEXT_COMMAND.search(latex) and " " not in text
    if _is_in_words(text) and not is_run_of_variables:
        return Answer(text, _formulas_of_words(text))
    if _VALUE.fullmatch(text):
        return Answer(text, (_number_to_latex(text),))
    measurement = None if is_delimited else _WITH_A_UNIT.fullmatch(text)
    if measurement:  # The letters of the unit may also be variables, so there are two readings.
        return Answer(text, (_number_to_latex(measurement[1]), _calculator_to_latex(latex)))
    return Answer(text, (_calculator_to_latex(latex),))


def _without_text_markup(latex: str) -> str:
    """Remove LaTeX's commands for text and spacing, and any currency signs."""
    text = _TEXT_COMMAND.sub(r" \1 ", latex)
    text = " ".join(_LATEX_SPACE.sub(" ", text).split())
    text = re.sub(r"\\?[$€£¥₹]", "", text)
    return text.replace("\\%", "%").strip()


def _list_of_numbers(text: str) -> str | None:
    """Return a list such as "12 apples and 35 pears" as the LaTeX `12, 35`, or None if the text is no such list."""
    items = _LIST_SEPARATOR.split(text)
    if len(items) < 2 or any(len(item.split()) > _MAX_WORDS_OF_LIST_ITEM for item in items):
        return None
    numbers = [_only_number_in(item) for item in items]
    return ", ".join(map(str, numbers)) if all(numbers) else None


def _calculator_to_latex(latex: str) -> str:
    """Turn the notation of a calculator, such as `2*pi*10^-3`, into LaTeX."""
    latex = re.sub(r"(?<!\\)[$€£¥₹]", "", latex).replace("**", "^").replace("°", r"^\circ ")
    latex = re.sub(r"(?<![a-zA-Z\\])pi\b", r"\\pi", latex)
    latex = re.sub(r"\^(-\d+)", r"^{\1}", latex)
    return re.sub(r",?\s(?:and|or)\s(?![^{]*\})", ", ", latex)


def _to_ascii(text: str) -> str:
    """Spell out what a word processor writes as one character: dashes, wide digits, powers, fractions and roots."""
    text = re.sub(r"[⁻⁰¹²³⁴-⁹]+", lambda match: f"^{{{match[0]}}}", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = unicodedata.normalize("NFKC", text.replace("º", "°")).translate(_ASCII_SIGNS)
    text = re.sub(r"√(\d+(?:\.\d+)?|\w|\([^()]*\))", r"\\sqrt{\1}", text)
    return re.sub(r"(?<=\d)\s*[x×]\s*(?=10\^)", r" \\times ", text)  # noqa: RUF001


def with_plain_numbers(text: str) -> str:
    """Write `2.5e6` and `2 500 000` as `2500000`."""
    text = _E_NOTATION.sub(lambda match: format(Decimal(match[0]), "f"), text)
    return _SPACED_DIGITS.sub(lambda match: re.sub(r"\D", "", match[0]), text)


def decimal_comma_reading(text: str) -> str | None:
    """Read `3,5` or `1.234,5` as a number with a decimal comma. Return None for other text, including `1,234`."""
    match = _DECIMAL_COMMA.fullmatch(text)
    if not match or _THOUSANDS.match(text):
        return None
    whole_part = match[1].replace(".", "")
    percent_sign = r"\%" if "%" in text else ""
    return f"{whole_part}.{match[2]}{percent_sign}"


def words_in(text: str) -> list[str]:
    """Return the words in a text. Function names such as `sin`, and products such as `xyz`, are not words."""
    candidates = _WORD.findall(text)
    return [word for word in candidates if not _FUNCTION_NAME.fullmatch(word) and not _is_product_of_variables(word)]


def _is_product_of_variables(letters: str) -> bool:
    """Tell whether the letters are neighbours in the alphabet, in any order, as in `xyz` or `cab`."""
    return len(letters) > 2 and "".join(sorted(letters)) in ascii_lowercase


def _is_in_words(text: str) -> bool:
    """Tell whether the text has words, and none of the signs of a formula apart from a unit such as `cm^2`."""
    without_squared_unit = re.sub(r"(?<=[a-z]{2})\^\{?[23]\}?$", "", text)
    return bool(words_in(text)) and not re.search(r"[\\^=+*<>{}]|\w\(", without_squared_unit)


def _formulas_of_words(text: str) -> tuple[str, ...]:
    """Return the value of an answer such as "seven" or "7 pears", or nothing for one such as "east"."""
    if text.casefold() in _SMALL_NUMBERS:
        return (str(_SMALL_NUMBERS.index(text.casefold())),)
    value = _only_number_in(text)
    return (value,) if value else ()


def _only_number_in(text: str) -> str | None:
    """Return, in LaTeX, the number in a text such as "7 pears" or "5 million". Return None unless it has just one."""
    values = _VALUE.findall(text)
    rest = _VALUE.sub("", text).strip()
    if len(values) != 1 or (rest and not _is_in_words(rest)):
        return None
    if _COMPARISON.search(text) or _MONTH.match(rest):
        return None  # The words are a part of the answer, as in "more than 7" or "February 3".
    scale = re.search(rf"\d ({'|'.join(_SCALES)})\b", text)
    latex = _number_to_latex(values[0])
    return rf"{latex} \times {_SCALES[scale[1]]}" if scale else latex


def _number_to_latex(value: str) -> str:
    """Write a number that `_VALUE` matches in LaTeX."""
    value = re.sub(r"^(-?\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", value)
    return value.replace(",", "").replace("%", r"\%")
