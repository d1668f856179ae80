"""Lets a source in the dict config of `ramet.run` give an `Environment` object in place of an import path.

The config itself stays plain data. The source's `env.id` becomes a readable marker, which is all that `config.json`
stores, and the object travels beside it in a private attribute of `EnvConfig`. A run that starts from a stored config
therefore has no object, and is refused. `pickling.py` gets the object to the worker processes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from ramet.env.config import EnvConfig
from ramet.env.environment import Environment
from ramet.env.pickling import MARKER_PREFIX, EnvironmentObject
from ramet.errors import UserError

_DEEPEST_SOURCE_LIST = 2
"""How many tables can lie above a list of sources, as two do in `orchestrator.train.source`."""


class _Source(Protocol):
    """The part of a source's config that this module uses. The full class is in a package above this one."""

    name: str
    env: EnvConfig


class _ConfigWithSources(Protocol):
    @property
    def sources(self) -> Sequence[_Source]: ...


Config = TypeVar("Config", bound=_ConfigWithSources)


def load_with_objects(load: Callable[[Mapping[str, Any]], Config], data: Mapping[str, Any]) -> Config:
    """Load a dict config whose sources may give an `Environment` as their `env` or `env.id`.

    `load` validates a dict of plain data. `data` is not changed. Raises `UserError` if an object that is to run in
    worker processes cannot be pickled.
    """
    objects: dict[str, EnvironmentObject] = {}
    config = load(_replace_objects(data, objects, depth=0))
    for source in config.sources:
        given = objects.get(source.env.id or "")
        if given is None:
            continue
        if source.env.args:
            raise UserError(
                f"Source {source.name!r} sets env.args, but its env.id is an Environment object, which takes none."
            )
        if source.env.workers:
            given.pickle_for_workers(source.name)
        source.env.use_object(given)
    return config


def _replace_objects(table: Any, objects: dict[str, EnvironmentObject], depth: int) -> Any:
    """Return a copy of a config table in which each source's object is replaced by its key in `objects`."""
    if not isinstance(table, Mapping) or depth > _DEEPEST_SOURCE_LIST:
        return table
    copied = {key: _replace_objects(value, objects, depth + 1) for key, value in table.items()}
    if isinstance(table.get("source"), list | tuple):
        copied["source"] = [_replace_in_source(source, objects) for source in table["source"]]
    return copied


def _replace_in_source(source: Any, objects: dict[str, EnvironmentObject]) -> Any:
    if not isinstance(source, Mapping):
        return source
    env = source.get("env")
    if isinstance(env, Environment):
        env = {"id": env}
    if not isinstance(env, Mapping) or not isinstance(env.get("id"), Environment):
        return source
    given = EnvironmentObject(env["id"])
    objects.setdefault(given.unique_name, given)
    return {**source, "env": {**env, "id": given.unique_name}}


def check_objects(sources: Iterable[_Source], *, for_slurm: bool = False) -> None:
    """Raise `UserError` if a source needs an `Environment` object that the run would not have."""
    for source in sources:
        check_object_is_given(source.name, source.env)
        if for_slurm and source.env.given_object:
            raise UserError(
                f"Source {source.name!r} gives its environment as a Python object, and a Slurm job cannot get one: it "
                "starts from the stored config.json. Put the environment in a file and set env.id to 'file.py:name', "
                "or leave out `slurm`."
            )


def check_object_is_given(source_name: str, config: EnvConfig) -> None:
    """Raise `UserError` if `env.id` is only the marker of an object, as it is in a stored config."""
    if config.given_object is None and (config.id or "").startswith(MARKER_PREFIX):
        raise UserError(
            f"The environment of source {source_name!r} was a Python object that was passed to ramet.run, and a "
            f"stored config holds only a marker for it: {config.id}. To continue the run, call "
            "ramet.run(..., resume=True) from Python, with the object in the config again. For a run that starts from "
            "the command line, put the environment in a file and set env.id to 'file.py:name'."
        )
