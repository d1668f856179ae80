"""Lists that start alike, stored once.

Each turn of an episode has a list of messages and a list of prompt ids, and each usually starts with those of the turn
before. Stored apart, n turns would take memory in proportion to n squared.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Generic, TypeVar, overload

T = TypeVar("T")

MAX_OPEN_STORES = 64
"""How many conversations of one episode may go on side by side, and each still be stored once."""


class BackingStore(Generic[T]):
    """Items that are only ever appended to, so that a list of the first few never changes."""

    def __init__(self, items: list[T]) -> None:
        self.items = items


class SharedList(Sequence[T]):
    """The first `length` items of a store. It is equal to a list of them, and a slice of it is a list."""

    def __init__(self, store: BackingStore[T], length: int) -> None:
        self.store = store
        self.length = length

    def extended(self, more: Sequence[T]) -> "SharedList[T]":
        """Return this list with more items. It shares the store, unless another list has already gone on from here."""
        store = self.store if len(self.store.items) == self.length else BackingStore(self[:])
        store.items += more
        return SharedList(store, len(store.items))

    def __len__(self) -> int:
        return self.length

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, int):
            return self.store.items[range(self.length)[index]]
        start, stop, step = index.indices(self.length)
        return self.store.items[start:stop] if step == 1 else self[:][index]

    def __iter__(self) -> Iterator[T]:
        return islice(self.store.items, self.length)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | SharedList) and self.length == len(other) and self[:] == other[:]

    def __repr__(self) -> str:
        return repr(self[:])


class SharedLists(Generic[T]):
    """Stores lists, each together with a recent one that it starts with."""

    def __init__(self) -> None:
        self._stores: list[BackingStore[T]] = []  # the most recently used is first

    def add(self, items: list[T]) -> SharedList[T]:
        if not items:
            return SharedList(BackingStore([]), 0)
        for place, store in enumerate(self._stores):
            length = len(store.items)
            if store.items[-1:] != items[length - 1 : length]:
                continue
            store.items += items[length:]  # Comparing after this saves a copy of all that came before.
            if store.items == items:
                del self._stores[place]
                break
            del store.items[length:]
        else:
            store = BackingStore(list(items))
        self._stores = [store, *self._stores[: MAX_OPEN_STORES - 1]]
        return SharedList(store, len(items))


def shared_list_field(name: str) -> Callable[[type[T]], type[T]]:
    """Let a dataclass's field be given a `SharedList`, and still read as a plain list.

    Each read of a shared list builds a new list. What was given is in the attribute `shared_<name>`.
    """
    attribute = f"shared_{name}"

    def read(instance: Any) -> Any:
        items = getattr(instance, attribute)
        return items[:] if isinstance(items, SharedList) else items

    def write(instance: Any, items: Any) -> None:
        vars(instance)[attribute] = items

    def decorate(cls: type[T]) -> type[T]:
        setattr(cls, name, property(read, write))
        return cls

    return decorate


def shared_prefix_length(first: Sequence[T], second: Sequence[T]) -> int:
    """Return how many items the two are known to start with in common, without comparing any."""
    if isinstance(first, SharedList) and isinstance(second, SharedList) and first.store is second.store:
        return min(first.length, second.length)
    return 0
