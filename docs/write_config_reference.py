"""Writes config-reference.md from the config schemas and the docstrings of their options.

Run it after changing an option: python docs/write_config_reference.py
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydantic import AliasChoices, BaseModel
from pydantic_core import to_jsonable_python

from ramet.cli.serve import ServeConfig
from ramet.config.help import declaring_class, fill_descriptions
from ramet.config.option_types import TYPE_KEY, OptionType
from ramet.config.schemas import EvalConfig, RLConfig, SFTConfig
from ramet.config.tree import format_value
from ramet.env.builtin.config import BUILTINS
from ramet.options import Marker

PAGE = Path(__file__).with_name("config-reference.md")
COMMANDS: dict[str, type[BaseModel]] = {"rl": RLConfig, "sft": SFTConfig, "eval": EvalConfig, "serve": ServeConfig}
SCALAR_NAMES = {bool: "boolean", int: "integer", float: "number"}
INTRODUCTION = """\
# Config reference

<!-- Generated from the schemas. Edit their docstrings, then run: python docs/write_config_reference.py -->

Use this page to look up any key of `ramet rl`, `sft`, `eval` or `serve`. A key is named by the tables that lead to it.
For example, `lr` under `trainer.optim` is `--trainer.optim.lr 2e-5` on the command line, and this in a file:

```toml
[trainer.optim]
lr = 2e-5
```

[Commands and configuration](configuration.md) says how files and flags combine. To find a key, start at
[the top level](#the-top-level) and follow the links. A table that occurs in several places is described once.

- A table whose default is `None` is off. An empty table turns it on.
- A *source* is an environment with its settings. Where a group of sources, such as `orchestrator.train`, has the same
  key as a source, the group's value is the default for its sources.
- *Fixed* marks what `--resume` refuses to change in `rl` and `sft`. On a table, it covers all the keys inside.
"""


@dataclass
class Section:
    """The part of the page that describes one kind of table."""

    title: str
    variants: dict[str, type[BaseModel]]
    """The schemas that the table may have: by command at the top level, by `type` in a union, or else one under ""."""
    keys: list[str] = field(default_factory=list)
    """The dotted keys at which the table occurs."""

    @property
    def link(self) -> str:
        anchor = re.sub(r"[^\w -]", "", self.title.lower()).replace(" ", "-")
        return f"[{self.title}](#{anchor})"


class Row(NamedTuple):
    """The cells that describe one option."""

    key: str
    type: str
    default: str
    fixed: str
    meaning: str


Sections = dict[tuple[type, ...], Section]
"""The sections in the order of the page, by the schemas that they describe."""


def render() -> str:
    """Return the text of the page."""
    fill_descriptions()
    sections = _find_sections()
    first_sections: dict[tuple[type, str], Section] = {}
    texts = [_format_section(section, sections, first_sections) for section in sections.values()]
    return "\n".join([INTRODUCTION, *texts])


def _find_sections() -> Sections:
    """Walk the schemas of the commands and of the built-in environments, and make a section for each kind of table."""
    sections: Sections = {(): Section("The top level", COMMANDS)}

    def visit_table(table: OptionType, key: str, owner: str) -> None:
        """Add a table and those inside it. `owner` is its command or environment, which tells equal titles apart."""
        known = sections.get(tuple(table.models))
        if known:
            if key not in known.keys:
                known.keys.append(key)
            return
        title = f"`{key}`"
        if key == "env.args" or any(section.title == title for section in sections.values()):
            title += f" ({owner})"
        sections[tuple(table.models)] = Section(title, table.members or {"": table.models[0]}, [key])
        for schema in table.models:
            visit_fields(schema, f"{key}.", owner)

    def visit_fields(schema: type[BaseModel], prefix: str, owner: str) -> None:
        # The frozen models come last, so that the section for `sampling` is named after its usual place.
        for name in sorted(schema.model_fields, key=lambda name: name == "models"):
            option = OptionType.from_field(schema.model_fields[name])
            table = _find_table(option)
            if table:
                visit_table(table, prefix + name + (".NAME" if option.entry else ""), owner)

    for command, schema in COMMANDS.items():
        visit_fields(schema, "", command)
    for name, builtin in BUILTINS.items():
        visit_table(OptionType(models=[builtin.args]), "env.args", name)
    return sections


def _find_table(option: OptionType) -> OptionType | None:
    """Return the table with a schema that an option is, or that its items or entries are."""
    for candidate in (option, option.item, option.entry):
        if candidate and candidate.models:
            return candidate
    return None


def _format_section(section: Section, sections: Sections, first_sections: dict[tuple[type, str], Section]) -> str:
    """Return the text of a section.

    `first_sections` records where each option, by its declaring class and its name, was first described. A later
    section that inherits the option only refers to that one.
    """
    variants_by_row: dict[Row, list[str]] = {}
    inherited_by_link: dict[str, list[str]] = {}
    for variant, schema in section.variants.items():
        for name, field_info in schema.model_fields.items():
            first = first_sections.setdefault((declaring_class(schema, name), name), section)
            if first is section or first.variants is COMMANDS:
                row = _make_row(name, OptionType.from_field(field_info), sections)
                variants_by_row.setdefault(row, []).append(variant)
            else:
                inherited_by_link.setdefault(first.link, []).append(f"`{name}`")

    notes = []
    other_keys = [f"`{key}`" for key in section.keys[1:]]
    if other_keys:
        notes.append(f"This table is also at {', '.join(other_keys)}.")
    notes += [f"It takes {', '.join(names)} as in {link}." for link, names in inherited_by_link.items()]

    paragraphs = [f"## {section.title}"]
    if notes:
        paragraphs.append(" ".join(notes))
    if variants_by_row:
        paragraphs.append("\n".join(_table_lines(section, variants_by_row)))
    elif not inherited_by_link:
        paragraphs.append("It has no keys.")
    return "\n\n".join(paragraphs) + "\n"


def _table_lines(section: Section, variants_by_row: dict[Row, list[str]]) -> Iterator[str]:
    """Yield a section's Markdown table. If the section has several variants, a column says which have each row."""
    has_variants = len(section.variants) > 1
    header = ["Key", "Type", "Default", "Fixed", "Meaning"]
    if has_variants:
        header.insert(1, "Commands" if section.variants is COMMANDS else "For type")
    yield f"| {' | '.join(header)} |"
    yield "|---" * len(header) + "|"

    # The `type` key comes first, and the rows of one key stay together.
    keys = [row.key for row in variants_by_row]
    for row in sorted(variants_by_row, key=lambda row: (row.key != f"`{TYPE_KEY}`", keys.index(row.key))):
        cells = [cell.replace("|", "\\|") for cell in row]
        if has_variants:
            variants = variants_by_row[row]
            cells.insert(1, "all" if len(variants) == len(section.variants) else ", ".join(variants))
        yield f"| {' | '.join(cells)} |"


def _make_row(name: str, option: OptionType, sections: Sections) -> Row:
    assert option.field_info is not None
    meaning = option.field_info.description
    if not meaning and option.models:
        meaning = option.models[0].__doc__
    if not meaning:
        raise ValueError(f"The option {name} needs a docstring.")
    alias = option.field_info.validation_alias
    if isinstance(alias, AliasChoices):
        meaning += "".join(f" It may also be spelt `{other}`." for other in alias.choices if other != name)
    is_tag = name == TYPE_KEY and len(option.choices) == 1
    return Row(
        key=f"`{name}`",
        type=_format_type(option, sections),
        default="" if is_tag else _format_default(option),
        fixed="yes" if Marker.FIXED in option.markers else "",
        meaning=" ".join(meaning.split()),
    )


def _format_type(option: OptionType, sections: Sections) -> str:
    alternatives = [SCALAR_NAMES.get(scalar, "text") for scalar in option.scalars]
    alternatives += [f"`{format_value(choice)}`" for choice in option.choices]
    if option.models:
        alternatives.append(sections[tuple(option.models)].link)
    if option.item:
        alternatives.append(f"list of {_format_type(option.item, sections)}")
    if option.entry and option.entry.accepts_anything:
        alternatives.append("table")
    elif option.entry:
        alternatives.append(f"table of {_format_type(option.entry, sections)}")
    return " or ".join(alternatives)


def _format_default(option: OptionType) -> str:
    if option.is_required:
        return "required"
    if isinstance(option.default, BaseModel):
        return f"type `{format_value(option.default_tag)}`" if option.is_discriminated else ""
    return f"`{format_value(to_jsonable_python(option.default))}`"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
