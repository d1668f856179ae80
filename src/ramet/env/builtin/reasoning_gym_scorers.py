"""Scores an answer to a Reasoning Gym puzzle.

Most generators' own scorers are used. Those that would run the answer as Python, or that give marks to an answer
which is none, are replaced or guarded here.

Reads a formula in Python's notation as a SymPy expression, from its syntax tree. Nothing in it is run.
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
"""Many scorers give up to this much to a wrong answer, and even to an empty one."""

_EVALUATORS = {"eval", "exec", "parse_expr", "sympify"}
_EVALUATE_ONLY_THEIR_OWN_TEXT = {"number_sorting"}


def would_run_answers(name: str, generator_type: Any) -> bool:
    """Tell whether a scorer that is not replaced here calls an evaluator, as one of a later version might."""
    if name in _REPLACEMENTS or name in _EVALUATE_ONLY_THEIR_OWN_TEXT:
        return False
    return not _EVALUATORS.isdisjoint(generator_type.score_answer.__code__.co_names)


def score_answer(name: str, generator: Any, answer: str, task: Task) -> float:
    """Return a score from 0 to 1. An answer that cannot be read raises an exception, which may be of any kind."""
    if name in _REPLACEMENTS:
        return _REPLACEMENTS[name](answer, task)
    if name in _ANSWER_FORMS and not re.fullmatch(_ANSWER_FORMS[name], answer, re.DOTALL):
        raise ValueError("This is no answer to such a puzzle.")
    score = float(generator.score_answer(answer, task))
    if not math.isfinite(score) or _is_credit_for_a_fragment(score, answer, task):
        return 0.0
    return score


def raise_if_broken(name: str, generator: Any, task: Task) -> None:
    """Let the library's scorer raise if it cannot read the right answer, since it can then score no reply."""
    if name not in _REPLACEMENTS and task["answer"] is not None:
        generator.score_answer(str(task["answer"]), task)


def _is_credit_for_a_fragment(score: float, answer: str, task: Task) -> bool:
    """The usual scorer pays for an answer that contains the right one, such as 12 or -1 for 1."""
    right = str(task["answer"]).strip()
    if not 0 < score < 1 or right not in answer or not math.isclose(score, len(right) / len(answer)):
        return False
    return not re.search(rf"(?<![\w./-])(?<!\d,){re.escape(right)}(?![\w/]|[.,]\d)", answer)


def _text_or_list(as_text: Callable[[Any], str], credit: float) -> Callable[[str, Task], float]:
    """Make a scorer that wants the right text, and gives `credit` for the same thing written as a Python list."""

    def score(answer: str, task: Task) -> float:
        right = task["metadata"].get("valid_answers") or [task["answer"].strip()]
        if answer in right:
            return 1.0
        try:
            return credit if as_text(ast.literal_eval(answer)) in right else 0.0
        except (SyntaxError, ValueError, TypeError):
            return 0.0

    return score


def _line(items: Any) -> str:
    return " ".join(map(str, items))


def _grid(rows: Any) -> str:
    return "\n".join(map(_line, rows))


def _reaches(answer: str, numbers: list[int], target: int) -> bool:
    """Tell whether an expression uses each of the numbers once, and equals the target."""
    value = parse_arithmetic(answer)
    used = [int(digits) for digits in re.findall(r"\d+", answer)]
    return sorted(used) == sorted(numbers) and bool(value == target)


def _countdown(answer: str, task: Task) -> float:
    return 1.0 if _reaches(answer, task["metadata"]["numbers"], task["metadata"]["target"]) else CONSOLATION


def _puzzle24(answer: str, task: Task) -> float:
    return float(_reaches(answer, task["metadata"]["numbers"], 24))


def _polynomial(answer: str, task: Task) -> float:
    return float(parse_formula(answer) == parse_formula(task["answer"]))


def _integral(answer: str, task: Task) -> float:
    derivative = sympy.diff(parse_formula(answer), sympy.Symbol(task["metadata"]["variable"]))
    return float(sympy.simplify(derivative - parse_formula(task["metadata"]["integrand"])) == 0)


def _true_or_false(answer: str, task: Task) -> float:
    return float(answer.strip("'\". ").casefold() == task["answer"].casefold())


def _probability(answer: str, task: Task) -> float:
    """The library pays by the leading characters that agree, and so gives full marks to "0"."""
    given = float(answer) if "/" not in answer else float(Fraction(answer))
    right = float(Fraction(task["answer"]))
    return float(abs(given - right) <= min(1e-4, right / 10))


def _first_number(answer: str, task: Task) -> float:
    """The library overlooks a minus sign, and ends a number at a comma."""
    numbers = re.findall(r"-?\d+(?:,\d{3})*(?:\.\d+)?", answer)
    return float(float(numbers[0].replace(",", "")) == float(task["answer"]))


_REPLACEMENTS: dict[str, Callable[[str, Task], float]] = {
    # The library passes these answers to `eval`.
    "binary_matrix": _text_or_list(_grid, credit=0.1),
    "n_queens": _text_or_list(_grid, credit=0.5),
    "spiral_matrix": _text_or_list(_line, credit=0.1),
    "string_insertion": _text_or_list("".join, credit=0.1),
    # It passes these to SymPy's `parse_expr`, which calls `eval`.
    "countdown": _countdown,
    "intermediate_integration": _integral,
    "polynomial_multiplication": _polynomial,
    "puzzle24": _puzzle24,
    "simple_integration": _integral,
    # It gives full marks to wrong answers of these.
    "coin_flip": _probability,
    "game_of_life_halting": _true_or_false,
    "gsm_symbolic": _first_number,
}

_WITHOUT_NAN = r"(?i)(?!.*nan).*"
_ANSWER_FORMS = {
    # NaN is never further from the right number than these scorers' tolerance.
    "complex_arithmetic": _WITHOUT_NAN,
    "number_sorting": _WITHOUT_NAN,
    "polynomial_equations": _WITHOUT_NAN,
    # These would take any word for a variable, or pick the buttons A, B and C out of any text.
    "propositional_logic": r"(?:[A-Z]\b|[∧∨¬→↔()\s])+",  # noqa: RUF001
    "quantum_lock": r"(?i)[ABC\W]+",
}


_MAX_EXPONENT = 1000
_MAX_POWER_BITS = 100_000

_CONSTANTS = {"pi": sympy.pi, "E": sympy.E, "I": sympy.I}
_TRIGONOMETRIC = ("sin", "cos", "tan", "cot", "sec", "csc", "sinh", "cosh", "tanh")
_FUNCTIONS = {
    name: getattr(sympy, name)
    for name in (*_TRIGONOMETRIC, *(f"a{name}" for name in _TRIGONOMETRIC), "exp", "log", "ln", "sqrt", "cbrt", "Abs")
} | {"abs": sympy.Abs, "Rational": operator.truediv}

_Operators = Mapping[type[ast.operator], Callable[[Any, Any], Any]]
_ARITHMETIC: _Operators = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def parse_arithmetic(text: str) -> Any:
    """Read an expression of the four basic operations. Anything else raises `ValueError` or `SyntaxError`."""
    return _expression(ast.parse(text.strip(), mode="eval").body, _ARITHMETIC, with_names=False)


def parse_formula(text: str) -> Any:
    """Read an expression that may also have powers, variables and the elementary functions."""
    return _expression(ast.parse(text.strip(), mode="eval").body, {**_ARITHMETIC, ast.Pow: _power}, with_names=True)


def _expression(root: ast.expr, operators: _Operators, with_names: bool) -> Any:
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
            case ast.Name(name) if with_names:
                return _CONSTANTS.get(name, sympy.Symbol(name))
            case ast.Call(ast.Name(name), arguments, []) if with_names and name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(build, arguments))
        raise ValueError(f"A formula cannot hold {ast.unparse(node)!r:.80}.")

    return build(root)


def _power(base: Any, exponent: Any) -> Any:
    """A tower such as `9**9**9` would hold up the worker for hours."""
    if exponent.is_Number:
        bits = max((max(abs(number.p), number.q).bit_length() for number in base.atoms(sympy.Rational)), default=1)
        if abs(exponent) > _MAX_EXPONENT or bits * abs(exponent) > _MAX_POWER_BITS:
            raise ValueError("The power is too large.")
    return base**exponent
