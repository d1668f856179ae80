import json
import math
from collections.abc import Mapping
from typing import Any


def to_jsonable(value: Any) -> Any:
    """The nearest thing that JSON can hold: it has no NaN, and users' records may contain any object."""
    match value:
        case bool() | None:
            return value
        case float():
            return float(value) if math.isfinite(value) else None
        case int():
            return int(value)
        case str():
            text = str.__str__(value)
            return text if text.isascii() else text.encode(errors="replace").decode()  # without lone surrogates
        case Mapping():
            return {to_jsonable(str(key)): to_jsonable(item) for key, item in value.items()}
        case list() | tuple():
            return [to_jsonable(item) for item in value]
        case _:
            return to_jsonable(value.tolist()) if hasattr(value, "tolist") else to_jsonable(str(value))


def to_json_text(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        return json.dumps(to_jsonable(value), ensure_ascii=False)
