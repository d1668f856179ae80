"""Converts arbitrary Python values to strict JSON.

Metrics may be NaN, and a user's environment may return any object. Both are converted here before they are written to
a run's files or sent to another process.
"""

import json
import math
from collections.abc import Mapping
from typing import Any


def to_jsonable(value: Any) -> Any:
    """Return the nearest value that strict JSON can hold.

    NaN and infinities become None, arrays and tensors become lists, and any other object becomes its `str`.
    """
    match value:
        case bool() | None:
            return value
        case float():
            return float(value) if math.isfinite(value) else None
        case int():
            return int(value)
        case str():
            text = str.__str__(value)  # A subclass, such as an enum, becomes a plain string of its value.
            if text.isascii():
                return text
            return text.encode(errors="replace").decode()  # UTF-8 cannot hold lone surrogates.
        case Mapping():
            return {to_jsonable(str(key)): to_jsonable(item) for key, item in value.items()}
        case list() | tuple():
            return [to_jsonable(item) for item in value]
        case _ if hasattr(value, "tolist"):
            return to_jsonable(value.tolist())
        case _:
            return to_jsonable(str(value))


def to_json_text(value: Any) -> str:
    """Return `value` as one line of strict JSON. It goes through the slower `to_jsonable` only if it has to."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        return json.dumps(to_jsonable(value), ensure_ascii=False)
