import importlib
from typing import Any

from ramet.errors import UserError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This environment needs the package {error.name}. Install it with: pip install 'ramet[{extra}]'"
        ) from None
