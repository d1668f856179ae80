"""Reads from a pydantic schema what each option accepts.

The loader must know an option's type before pydantic sees the value: to tell whether the flag text `007` is a name or a
number, to resolve paths, and to explain errors. `OptionType` gives it that, with unions and `Annotated` flattened.

A *discriminated union* is a choice between tables, such as the optimizers. Each table is a *member*, and the value of
the `type` key that selects it is its *tag*.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AliasChoices, BaseModel, SecretStr
from pydantic.fields import FieldInfo

from ramet.options import Marker

TYPE_KEY = "type"
"""The key that selects a member of a discriminated union."""


@dataclass
class OptionType:
    """Everything that one annotation accepts, sorted by kind. An unknown key has an empty `OptionType`."""

    models: list[type[BaseModel]] = field(default_factory=list)
    """The schemas of the tables that are accepted."""
    item: "OptionType | None" = None
    """The type of the items, if a list is accepted."""
    entry: "OptionType | None" = None
    """The type of the values, if a table whose keys the user chooses is accepted."""
    scalars: list[type] = field(default_factory=list)
    """The plain types that are accepted, such as `int` and `str`."""
    choices: list[Any] = field(default_factory=list)
    """The values of the annotation's literals and enums."""
    accepts_anything: bool = False
    accepts_none: bool = False
    is_discriminated: bool = False
    alternative_count: int = 0
    """How many alternatives the annotation has, besides None."""
    markers: set[Marker] = field(default_factory=set)
    field_info: FieldInfo | None = None
    """The field that has this annotation. A root schema, a list's item and a table's entry have none."""

    @classmethod
    def from_annotation(cls, annotation: Any) -> "OptionType":
        """Return the type that an annotation, or a whole schema, describes."""
        option = cls()
        option._add_annotation(annotation)
        return option

    @classmethod
    def from_field(cls, field_info: FieldInfo) -> "OptionType":
        """Return the type of a schema's field, which also knows the field's default."""
        option = cls.from_annotation(field_info.annotation)
        option.field_info = field_info
        option._add_metadata([field_info, *field_info.metadata])
        return option

    @property
    def is_required(self) -> bool:
        return self.field_info is not None and self.field_info.is_required()

    @property
    def default(self) -> Any:
        """The field's default. It is None if there is no default, or if it is computed from other fields."""
        if self.field_info is None or self.is_required or self.field_info.default_factory_takes_validated_data:
            return None
        return self.field_info.get_default(call_default_factory=True)

    @property
    def is_secret(self) -> bool:
        return SecretStr in self.scalars

    @property
    def accepts_number(self) -> bool:
        has_numeric_choice = any(type(choice) in (int, float) for choice in self.choices)
        return int in self.scalars or float in self.scalars or has_numeric_choice

    @property
    def accepts_bool(self) -> bool:
        return bool in self.scalars or any(isinstance(choice, bool) for choice in self.choices)

    @property
    def members(self) -> dict[str, type[BaseModel]]:
        """The members of a discriminated union, by their tags. Any other type has none."""
        if not self.is_discriminated:
            return {}
        members = {}
        for model in self.models:
            for tag in OptionType.from_field(model.model_fields[TYPE_KEY]).choices:
                members[tag] = model
        return members

    @property
    def default_tag(self) -> str | None:
        """The tag that a discriminated union has if the user names none: the default's, or else the first member's."""
        if not self.is_discriminated:
            return None
        first_tag = next(iter(self.members))
        return getattr(self.default, TYPE_KEY, first_tag)

    def fields(self, tag: Any = None) -> dict[str, FieldInfo]:
        """Return the fields of the member with this tag. If no member has it, return the fields of all the tables."""
        tagged = [model for member_tag, model in self.members.items() if member_tag == tag]
        fields: dict[str, FieldInfo] = {}
        for model in tagged or self.models:
            for name, field_info in model.model_fields.items():
                fields.setdefault(name, field_info)
        return fields

    def canonical_name(self, key: str) -> str | None:
        """Return the one name under which a field and its aliases are merged, or None if `key` names no field."""
        for name, field_info in self.fields().items():
            accepted = _accepted_names(name, field_info)
            if key in accepted:
                return name if name in accepted else accepted[0]
        return None

    def child(self, key: str | int, tag: Any = None) -> "OptionType":
        """Return the type at a key or a list index. In a discriminated union, the member with `tag` comes first."""
        if self.accepts_anything:
            return OptionType(accepts_anything=True)
        if isinstance(key, int) and self.item:
            return self.item
        for name, field_info in (self.fields() | self.fields(tag)).items():
            if key == name or key in _accepted_names(name, field_info):
                return OptionType.from_field(field_info)
        return self.entry or OptionType()

    def _add_annotation(self, annotation: Any) -> None:
        origin = get_origin(annotation) or annotation
        arguments = get_args(annotation)
        if origin is Annotated:
            self._add_annotation(arguments[0])
            self._add_metadata(arguments[1:])
        elif origin in (Union, UnionType):
            for alternative in arguments:
                self._add_annotation(alternative)
        elif origin is NoneType:
            self.accepts_none = True
        else:
            self._add_alternative(origin, arguments)

    def _add_alternative(self, origin: Any, arguments: tuple[Any, ...]) -> None:
        self.alternative_count += 1
        if origin is Literal:
            self.choices += arguments
        elif origin in (list, tuple, set, frozenset, Sequence):
            self.item = OptionType.from_annotation(arguments[0] if arguments else Any)
        elif origin in (dict, Mapping):
            self.entry = OptionType.from_annotation(arguments[1] if arguments else Any)
        elif origin is Any or not isinstance(origin, type):
            self.accepts_anything = True
        elif issubclass(origin, BaseModel):
            self.models.append(origin)
        elif issubclass(origin, Enum):
            self.choices += [member.value for member in origin]
        else:
            self.scalars.append(origin)

    def _add_metadata(self, metadata: Sequence[Any]) -> None:
        self.markers |= {entry for entry in metadata if isinstance(entry, Marker)}
        self.is_discriminated |= any(isinstance(entry, FieldInfo) and entry.discriminator for entry in metadata)
        if self.item:
            self.item.markers |= self.markers


def _accepted_names(name: str, field_info: FieldInfo) -> list[str]:
    """Return the keys under which pydantic accepts a field: its aliases if it has any, and otherwise its name."""
    alias = field_info.validation_alias
    aliases = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return [choice for choice in aliases if isinstance(choice, str)] or [name]
