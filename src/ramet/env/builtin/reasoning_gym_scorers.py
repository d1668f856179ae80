"""Scores an answer to a Reasoning Gym puzzle, for the built-in environment in `reasoning_gym.py`.

Most puzzles use the scorer of their generator in the library. Some of those scorers would run the model's answer as
Python, and some reward answers that are wrong. They are replaced or guarded here. Where an answer is a formula, it is
read from its syntax tree, and nothing in it is run.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import sympy  # type: ignore[import-untyped]

from ramet.rollouts import Task

CONSOLATION = 0.05
"""Many of the library's scorers give up to this much to a wrong answer, and even to an empty one."""

_EVALUATOR_NAMES = {"eval", "exec", "parse_expr", "sympify"}
_SAFE_DESPITE_EVALUATOR = {"number_sorting"}
"""The scorers of these generators call an evaluator, but only on text that the generator wrote."""

_PuzzleScorer = Callable[[str, Task], float]


def score_answer(name: str, generator: Any, answer: str, task: Task) -> float:
    """Return a score from 0 to 1. An answer that cannot be read raises an exception, which may be of any type."""
    if name in _REPLACED_SCORERS:
        return _REPLACED_SCORERS[name](answer, task)
    if name in _REQUIRED_ANSWER_FORMS and not re.fullmatch(_REQUIRED_ANSWER_FORMS[name], answer, re.DOTALL):
        raise ValueError("The answer does not have the form that this puzzle asks for.")
    score = float(generator.score_answer(answer, task))
    if not math.isfinite(score) or _is_credit_for_a_substring(score, answer, task):
        return 0.0
    return score


def check_scorer_works(name: str, generator: Any, task: Task) -> None:
    """Run the library's scorer on the right answer. If even that raises, the scorer is broken, and not the reply."""
    if name not in _REPLACED_SCORERS and task["answer"] is not None:
        generator.score_answer(str(task["answer"]), task)


def would_run_answers(name: str, generator_class: Any) -> bool:
    """Tell whether a scorer that is not replaced here calls `eval` or the like, as one of a later version might."""
    if name in _REPLACED_SCORERS or name in _SAFE_DESPITE_EVALUATOR:
        return False
    return not _EVALUATOR_NAMES.isdisjoint(generator_class.score_answer.__code__.co_names)


def _is_credit_for_a_substring(score: float, answer: str, task: Task) -> bool:
    """Tell whether the library's default scorer has rewarded an answer like 12 or -1 only because it contains 1."""
    right = str(task["answer"]).strip()
    if not 0 < score < 1 or right not in answer or not math.isclose(score, len(right) / len(answer)):
        return False
    stands_alone = re.search(rf"(?<![\w./-])(?<!\d,){re.escape(right)}(?![\w/]|[.,]\d)", answer)
    return not stands_alone


# The replacement scorers


def _text_or_list_scorer(list_to_text: Callable[[Any], str], list_credit: float) -> _PuzzleScorer:
    """Return a scorer that wants the right text, and gives `list_credit` for the same answer as a Python list."""

    def score(answer: str, task: Task) -> float:
        right_answers = task["metadata"].get("valid_answers") or [task["answer"].strip()]
        if answer in right_answers:
            return 1.0
        try:
            return list_credit if list_to_text(ast.literal_eval(answer)) in right_answers else 0.0
        except (SyntaxError, ValueError, TypeError):
            return 0.0

    return score


def _as_line(items: Any) -> str:
    return " ".join(map(str, items))


def _as_grid(rows: Any) -> str:
    return "\n".join(map(_as_line, rows))


def _reaches_target(answer: str, numbers: list[int], target: int) -> bool:
    """Tell whether an expression uses each of the numbers once, and equals the target."""
    value = _parse_arithmetic(answer)
    used = [int(digits) for digits in re.findall(r"\d+", answer)]
    return sorted(used) == sorted(numbers) and bool(value == target)


def _score_countdown(answer: str, task: Task) -> float:
    return 1.0 if _reaches_target(answer, task["metadata"]["numbers"], task["metadata"]["target"]) else CONSOLATION


def _score_puzzle24(answer: str, task: Task) -> float:
    return float(_reaches_target(answer, task["metadata"]["numbers"], 24))


def _score_polynomial(answer: str, task: Task) -> float:
    return float(_parse_formula(answer) == _parse_formula(task["answer"]))


def _score_integral(answer: str, task: Task) -> float:
    derivative = sympy.diff(_parse_formula(answer), sympy.Symbol(task["metadata"]["variable"]))
    integrand = _parse_formula(task["metadata"]["integrand"])
    return float(sympy.simplify(derivative - integrand) == 0)


def _score_true_or_false(answer: str, task: Task) -> float:
    return float(answer.strip("'\". ").casefold() == task["answer"].casefold())


def _score_probability(answer: str, task: Task) -> float:
    """Compare by value. The library rewards the leading characters that agree, and so gives full marks to "0"."""
    given = float(Fraction(answer)) if "/" in answer else float(answer)
    right = float(Fraction(task["answer"]))
    return float(abs(given - right) <= min(1e-4, right / 10))


def _score_first_number(answer: str, task: Task) -> float:
    """Compare the answer's first number. The library overlooks a minus sign, and ends a number at a comma."""
    numbers = re.findall(r"-?\d+(?:,\d{3})*(?:\.\d+)?", answer)
    given = float(numbers[0].replace(",", ""))
    return float(given == float(task["answer"]))


_REPLACED_SCORERS: dict[str, _PuzzleScorer] = {
    # For these generators, the library passes the answer to `eval`.
    "binary_matrix": _text_or_list_scorer(_as_grid, list_credit=0.1),
    "n_queens": _text_or_list_scorer(_as_grid, list_credit=0.5),
    "spiral_matrix": _text_or_list_scorer(_as_line, list_credit=0.1),
    "string_insertion": _text_or_list_scorer("".join, list_credit=0.1),
    # For these generators, it passes the answer to SymPy's `parse_expr`, which calls `eval`.
    "countdown": _score_countdown,
    "intermediate_integration": _score_integral,
    "polynomial_multiplication": _score_polynomial,
    "puzzle24": _score_puzzle24,
    "simple_integration": _score_integral,
    # For these generators, it gives full marks to some wrong answers.
    "coin_flip": _score_probability,
    "game_of_life_halting": _score_true_or_false,
    "gsm_symbolic": _score_first_number,
}

_WITHOUT_NAN = r"(?i)(?!.*nan).*"
_REQUIRED_ANSWER_FORMS = {
    # These scorers accept NaN, because it never compares as further from the right number than their tolerance.
    "complex_arithmetic": _WITHOUT_NAN,
    "number_sorting": _WITHOUT_NAN,
    "polynomial_equations": _WITHOUT_NAN,
    # These scorers would take any word for a variable, or pick the buttons A, B and C out of any text.
    "propositional_logic": r"(?:[A-Z]\b|[∧∨¬→↔()\s])+",  # noqa: RUF001
    "quantum_lock": r"(?i)[ABC\W]+",
}
"""The pattern that an answer must match before it is given to the library's scorer."""


# Reading a formula without running it

_MAX_EXPONENT = 1000
_MAX_POWER_BITS = 100_000

_CONSTANTS = {"pi": sympy.pi, "E": sympy.E, "I": sympy.I}
_TRIGONOMETRIC = ("sin", "cos", "tan", "cot", "sec", "csc", "sinh", "cosh", "tanh")
_INVERSE_TRIGONOMETRIC = tuple(f"a{name}" for name in _TRIGONOMETRIC)
_SYMPY_FUNCTIONS = (*_TRIGONOMETRIC, *_INVERSE_TRIGONOMETRIC, "exp", "log", "ln", "sqrt", "cbrt", "Abs")
_FUNCTIONS = {name: getattr(sympy, name) for name in _SYMPY_FUNCTIONS}
_FUNCTIONS |= {"abs": sympy.Abs, "Rational": operator.truediv}

_Operators = Mapping[type[ast.operator], Callable[[Any, Any], Any]]
_ARITHMETIC: _Operators = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def _parse_arithmetic(text: str) -> Any:
    """Read an expression of the four basic operations. Anything else raises `ValueError` or `SyntaxError`."""
    return _to_sympy(text, _ARITHMETIC, allow_names=False)


def _parse_formula(text: str) -> Any:
    """Read an expression that may also have powers, variables and the elementary functions."""
    return _to_sympy(text, {**_ARITHMETIC, ast.Pow: _bounded_power}, allow_names=True)


def _to_sympy(text: str, operators: _Operators, allow_names: bool) -> Any:
    """Build a SymPy expression from the syntax tree of a formula in Python's notation."""

    def build(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value) if type(value) in (int, float):
                return sympy.Number(value)
            case ast.UnaryOp(ast.USub(), operand):
                return -build(operand)
            case ast.UnaryOp(ast.UAdd(), operand):
                return build(operand)
            case ast.BinOp(left, sign, right) if type(sign) in operators:
                return operators[type(sign)](build(left), build(right))
            case ast.Name(name) if allow_names:
                return _CONSTANTS.get(name, sympy.Symbol(name))
            case ast.Call(ast.Name(name), arguments, []) if allow_names and name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(build, arguments))
        raise ValueError(f"A formula cannot hold {ast.unparse(node)!r:.80}.")

    return build(ast.parse(text.strip(), mode="eval").body)


def _bounded_power(base: Any, exponent: Any) -> Any:
    """Raise `base` to a power, unless the result would be huge. A tower such as `9**9**9` would take hours."""
    if exponent.is_Number:
        bit_lengths = [max(abs(number.p), number.q).bit_length() for number in base.atoms(sympy.Rational)]
        result_bits = max(bit_lengths, default=1) * abs(exponent)
        if abs(exponent) > _MAX_EXPONENT or result_bits > _MAX_POWER_BITS:
            raise ValueError("The power is too large.")
    return base**exponent
