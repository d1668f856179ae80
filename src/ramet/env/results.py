"""Checking what a rollout returned."""

import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

from ramet.errors import UserError
from ramet.json_values import as_json
from ramet.rollouts import Result


class BadReward(UserError):
    pass


def checked_result(returned: Any) -> Result:
    """As plain data, which the launcher can unpickle without the user's modules."""
    result = returned if isinstance(returned, Result) else Result(returned)
    reward = result.reward
    return Result(
        _numbers(reward, "reward") if isinstance(reward, Mapping) and reward else _number(reward, "reward"),
        _numbers(result.parts, "part"),
        _numbers(result.metrics, "metric"),
        as_json(dict(result.info)),
        None if result.passed is None else bool(result.passed),
    )


def _numbers(named: Mapping[str, Any], what: str) -> dict[str, float]:
    return {str(name): _number(value, f"{what} {name!r}") for name, value in named.items()}


def _number(value: Any, what: str) -> float:
    if not isinstance(value, SupportsFloat) or not math.isfinite(value):
        raise BadReward(f"The {what} is {value!r:.80}. It must be a finite number.")
    return float(value)
