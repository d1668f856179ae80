"""What a schema accepts at each key, with unions and `Annotated` flattened away."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AliasChoices, BaseModel, SecretStr
from pydantic.fields import FieldInfo

from ramet.options import Marker

TYPE_KEY = "type"
"""The key that picks a member of a union of tables."""


@dataclass
class Shape:
    """The alternatives of one annotation. An empty shape is that of an unknown key."""

    models: list[type[BaseModel]] = field(default_factory=list)
    item: "Shape | None" = None
    """Of a list's items."""
    entry: "Shape | None" = None
    """Of the values of a table whose keys the user chooses."""
    scalars: list[type] = field(default_factory=list)
    choices: list[Any] = field(default_factory=list)
    free: bool = False
    nullable: bool = False
    discriminated: bool = False
    alternatives: int = 0
    """How many members the union has, besides None."""
    markers: set[Marker] = field(default_factory=set)
    info: FieldInfo | None = None

    @property
    def required(self) -> bool:
        return self.info is not None and self.info.is_required()

    @property
    def default(self) -> Any:
        """None also where there is no default, or where it is computed from other fields."""
        if self.info is None or self.required or self.info.default_factory_takes_validated_data:
            return None
        return self.info.get_default(call_default_factory=True)

    @property
    def secret(self) -> bool:
        return SecretStr in self.scalars

    @property
    def numeric(self) -> bool:
        return int in self.scalars or float in self.scalars or any(type(c) in (int, float) for c in self.choices)

    @property
    def boolean(self) -> bool:
        return bool in self.scalars or any(isinstance(choice, bool) for choice in self.choices)

    @property
    def members(self) -> dict[str, type[BaseModel]]:
        """A discriminated union's tables, by their `type`."""
        if not self.discriminated:
            return {}
        return {tag: model for model in self.models for tag in field_shape(model.model_fields[TYPE_KEY]).choices}

    @property
    def default_type(self) -> str | None:
        return getattr(self.default, TYPE_KEY, next(iter(self.members))) if self.discriminated else None

    def fields(self, tag: Any = None) -> dict[str, FieldInfo]:
        """The fields of the member with that `type`, or of all members where it names none."""
        chosen = [model for name, model in self.members.items() if name == tag] or self.models
        found: dict[str, FieldInfo] = {}
        for model in chosen:
            for name, info in model.model_fields.items():
                found.setdefault(name, info)
        return found

    def canonical(self, key: str) -> str | None:
        """The one spelling under which a field and its aliases are merged; None if `key` is no field."""
        for name, info in self.fields().items():
            accepted = _spellings(name, info)
            if key in accepted:
                return name if name in accepted else accepted[0]
        return None

    def child(self, key: str | int, tag: Any = None) -> "Shape":
        if self.free:
            return Shape(free=True)
        if isinstance(key, int) and self.item:
            return self.item
        for name, info in (self.fields() | self.fields(tag)).items():
            if key == name or key in _spellings(name, info):
                return field_shape(info)
        return self.entry or Shape()


def shape_of(annotation: Any) -> Shape:
    shape = Shape()
    _add(shape, annotation)
    return shape


def field_shape(info: FieldInfo) -> Shape:
    shape = shape_of(info.annotation)
    shape.info = info
    _add_metadata(shape, [info, *info.metadata])
    return shape


def _spellings(name: str, info: FieldInfo) -> list[str]:
    alias = info.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return [choice for choice in choices if isinstance(choice, str)] or [name]


def _add(shape: Shape, annotation: Any) -> None:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        _add(shape, arguments[0])
        _add_metadata(shape, arguments[1:])
    elif origin in (Union, UnionType):
        for member in arguments:
            _add(shape, member)
    elif origin is NoneType:
        shape.nullable = True
    else:
        shape.alternatives += 1
        _add_alternative(shape, origin, arguments)


def _add_alternative(shape: Shape, origin: Any, arguments: tuple[Any, ...]) -> None:
    if origin is Literal:
        shape.choices += arguments
    elif origin in (list, tuple, set, frozenset, Sequence):
        shape.item = shape_of(arguments[0] if arguments else Any)
    elif origin in (dict, Mapping):
        shape.entry = shape_of(arguments[1] if arguments else Any)
    elif origin is Any or not isinstance(origin, type):
        shape.free = True
    elif issubclass(origin, BaseModel):
        shape.models.append(origin)
    elif issubclass(origin, Enum):
        shape.choices += [member.value for member in origin]
    else:
        shape.scalars.append(origin)


def _add_metadata(shape: Shape, metadata: Sequence[Any]) -> None:
    shape.markers |= {entry for entry in metadata if isinstance(entry, Marker)}
    shape.discriminated |= any(isinstance(entry, FieldInfo) and entry.discriminator for entry in metadata)
    if shape.item:
        shape.item.markers |= shape.markers
