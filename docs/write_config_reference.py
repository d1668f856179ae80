"""Writes config-reference.md from the schemas: python docs/write_config_reference.py"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import AliasChoices, BaseModel
from pydantic_core import to_jsonable_python

from ramet.cli.serve import ServeConfig
from ramet.config.help import declaring_class, fill_descriptions
from ramet.config.option_types import TYPE_KEY, Shape, field_shape
from ramet.config.schemas import EvalConfig, RLConfig, SFTConfig
from ramet.config.tree import show
from ramet.env.builtin.config import BUILTINS
from ramet.options import Marker

PAGE = Path(__file__).with_name("config-reference.md")
COMMANDS: dict[str, type[BaseModel]] = {"rl": RLConfig, "sft": SFTConfig, "eval": EvalConfig, "serve": ServeConfig}
KINDS = {bool: "boolean", int: "integer", float: "number"}
INTRODUCTION = """\
# Config reference

<!-- Generated from the schemas. Edit their docstrings, then run: python docs/write_config_reference.py -->

Every key of `ramet rl`, `sft`, `eval` and `serve`. [Commands and configuration](configuration.md) says how files and
flags combine. A table that occurs in several places is described once, under the first; follow the links from the top.

- A table whose default is `None` is off. An empty table turns it on.
- A key that both a group of sources and its sources have is a default for those sources.
- *Fixed* marks what `--resume` refuses to change in `rl` and `sft`. On a table, it covers all the keys inside.
"""

Variants = dict[str, type[BaseModel]]
"""The schemas that one table may have: by command at the top, by `type` in a union, or else one without a name."""


@dataclass
class Section:
    title: str
    variants: Variants
    places: list[str] = field(default_factory=list)

    @property
    def link(self) -> str:
        anchor = re.sub(r"[^\w -]", "", self.title.lower()).replace(" ", "-")
        return f"[{self.title}](#{anchor})"


def render() -> str:
    fill_descriptions()
    sections = _find_sections()
    described: dict[tuple[type, str], Section] = {}
    return "\n".join([INTRODUCTION, *(_write(section, sections, described) for section in sections.values())])


def _find_sections() -> dict[tuple[type, ...], Section]:
    sections: dict[tuple[type, ...], Section] = {(): Section("The top level", COMMANDS)}

    def visit(table: Shape, place: str, label: str) -> None:
        if known := sections.get(tuple(table.models)):
            if place not in known.places:
                known.places.append(place)
            return
        taken = any(section.title == f"`{place}`" for section in sections.values())
        title = f"`{place}` ({label})" if taken or place == "env.args" else f"`{place}`"
        sections[tuple(table.models)] = Section(title, table.members or {"": table.models[0]}, [place])
        for model in table.models:
            descend(model, f"{place}.", label)

    def descend(model: type[BaseModel], prefix: str, label: str) -> None:
        # Frozen models last, so that `sampling` is named after its usual place.
        for name, info in sorted(model.model_fields.items(), key=lambda pair: pair[0] == "models"):
            shape = field_shape(info)
            if table := _table_in(shape):
                visit(table, prefix + name + (".NAME" if shape.entry else ""), label)

    for command, schema in COMMANDS.items():
        descend(schema, "", command)
    for name, builtin in BUILTINS.items():
        visit(Shape(models=[builtin.args]), "env.args", name)
    return sections


def _table_in(shape: Shape) -> Shape | None:
    return next((inner for inner in (shape, shape.item, shape.entry) if inner and inner.models), None)


def _write(
    section: Section, sections: dict[tuple[type, ...], Section], described: dict[tuple[type, str], Section]
) -> str:
    """`described` holds where each declaration first came up, so that an inherited key is only referred to."""
    rows: dict[tuple[str, ...], list[str]] = {}
    inherited: dict[str, list[str]] = {}
    for label, model in section.variants.items():
        for name, info in model.model_fields.items():
            first = described.setdefault((declaring_class(model, name), name), section)
            if first is section or first.variants is COMMANDS:
                rows.setdefault(_cells(name, field_shape(info), sections), []).append(label)
            else:
                inherited.setdefault(first.link, []).append(f"`{name}`")
    notes = [f"Also at {', '.join(f'`{place}`' for place in section.places[1:])}."] if section.places[1:] else []
    notes += [f"Takes {', '.join(names)} as in {link}." for link, names in inherited.items()]
    parts = [f"## {section.title}", " ".join(notes), "\n".join(_table_lines(section, rows))]
    return "\n\n".join(filter(None, parts if rows or inherited else [*parts, "It has no keys."])) + "\n"


def _table_lines(section: Section, rows: dict[tuple[str, ...], list[str]]) -> Iterator[str]:
    if not rows:
        return
    scope = ["Commands" if section.variants is COMMANDS else "For type"] if len(section.variants) > 1 else []
    header = ["Key", *scope, "Type", "Default", "Fixed", "Meaning"]
    yield f"| {' | '.join(header)} |\n{'|---' * len(header)}|"
    names = [cells[0] for cells in rows]
    for cells in sorted(rows, key=lambda cells: (cells[0] != f"`{TYPE_KEY}`", names.index(cells[0]))):
        labels = "all" if len(rows[cells]) == len(section.variants) else ", ".join(rows[cells])
        yield f"| {' | '.join([cells[0], *([labels] if scope else []), *cells[1:]])} |"


def _cells(name: str, shape: Shape, sections: dict[tuple[type, ...], Section]) -> tuple[str, ...]:
    assert shape.info is not None
    meaning = shape.info.description or (shape.models[0].__doc__ if shape.models else None)
    if not meaning:
        raise ValueError(f"The option {name} needs a docstring.")
    if isinstance(alias := shape.info.validation_alias, AliasChoices):
        meaning += "".join(f" Also spelt `{other}`." for other in alias.choices if other != name)
    is_tag = name == TYPE_KEY and len(shape.choices) == 1
    fixed = "yes" if Marker.FIXED in shape.markers else ""
    cells = f"`{name}`", _kind(shape, sections), "" if is_tag else _default(shape), fixed, " ".join(meaning.split())
    return tuple(cell.replace("|", "\\|") for cell in cells)


def _kind(shape: Shape, sections: dict[tuple[type, ...], Section]) -> str:
    kinds = [KINDS.get(scalar, "text") for scalar in shape.scalars] + [f"`{show(one)}`" for one in shape.choices]
    if shape.models:
        kinds.append(sections[tuple(shape.models)].link)
    if shape.item:
        kinds.append(f"list of {_kind(shape.item, sections)}")
    if shape.entry:
        kinds.append("table" if shape.entry.free else f"table of {_kind(shape.entry, sections)}")
    return " or ".join(kinds)


def _default(shape: Shape) -> str:
    if shape.required:
        return "required"
    if isinstance(shape.default, BaseModel):
        return f"type `{show(shape.default_type)}`" if shape.discriminated else ""
    return f"`{show(to_jsonable_python(shape.default))}`"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
