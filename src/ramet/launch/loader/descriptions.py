"""The docstring below each option, as its field's `description`.

pydantic can do this as each class is made, but reading the source there takes a fifth of every command's start-up.
"""

import ast
import inspect
import sys
from functools import cache
from itertools import pairwise

from ramet.options import Options


def fill_descriptions(schema: type[Options] = Options) -> None:
    """For every schema that has been imported."""
    for name, info in schema.model_fields.items():
        owner = declaring_class(schema, name)
        info.description = _docstrings(owner.__module__).get((owner.__name__, name))
    for subclass in schema.__subclasses__():
        fill_descriptions(subclass)


def declaring_class(schema: type, option: str) -> type:
    return next(base for base in schema.__mro__ if option in inspect.get_annotations(base))


@cache
def _docstrings(module: str) -> dict[tuple[str, str], str]:
    """By class and attribute."""
    found = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ClassDef):
            for pair in pairwise(node.body):
                match pair:
                    case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[node.name, name] = inspect.cleandoc(text)
    return found
