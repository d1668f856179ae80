"""Lists that store a common prefix only once.

Each turn of an episode has a list of messages and a list of prompt token ids, and each usually starts with the list of
the turn before. Stored separately, n turns would take memory in proportion to n squared. A `SharedList` is instead a
view of the first items of an append-only `BackingStore`, so all the turns of a conversation can use the same store.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Generic, TypeVar, overload

T = TypeVar("T")

MAX_OPEN_STORES = 64
"""This many conversations of one episode can go on side by side, and each still be stored only once."""


class BackingStore(Generic[T]):
    """The items behind one or more shared lists. Items are only appended, so a view of the first few never changes."""

    def __init__(self, items: list[T]) -> None:
        self.items = items


class SharedList(Sequence[T]):
    """A read-only view of the first `length` items of a store.

    It compares equal to a plain list of the same items, and slicing it returns a plain list.
    """

    def __init__(self, store: BackingStore[T], length: int) -> None:
        self.store = store
        self.length = length

    def extended(self, more: Sequence[T]) -> "SharedList[T]":
        """Return a new list with more items at its end.

        The new list shares this one's store, unless another list has already appended to the store.
        """
        is_at_end_of_store = len(self.store.items) == self.length
        store = self.store if is_at_end_of_store else BackingStore(self[:])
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
            # Indexing a range resolves a negative index, and raises an IndexError beyond the end of this view.
            position = range(self.length)[index]
            return self.store.items[position]
        start, stop, step = index.indices(self.length)
        if step == 1:
            return self.store.items[start:stop]
        return self[:][index]

    def __iter__(self) -> Iterator[T]:
        return islice(self.store.items, self.length)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | SharedList) and self.length == len(other) and self[:] == other[:]

    def __repr__(self) -> str:
        return repr(self[:])


class SharedLists(Generic[T]):
    """A pool that turns plain lists into shared ones, by finding a recently added list that each one continues."""

    def __init__(self) -> None:
        self._stores: list[BackingStore[T]] = []
        """The stores that a new list may continue, with the most recently used one first."""

    def add(self, items: list[T]) -> SharedList[T]:
        """Return a shared list that equals `items`. It reuses a store whose items are a prefix of them, if any is."""
        if not items:
            return SharedList(BackingStore([]), 0)
        for position, store in enumerate(self._stores):
            if _extend_if_prefix(store, items):
                del self._stores[position]
                break
        else:
            store = BackingStore(list(items))
        self._stores = [store, *self._stores[: MAX_OPEN_STORES - 1]]
        return SharedList(store, len(items))


def _extend_if_prefix(store: BackingStore[T], items: list[T]) -> bool:
    """Extend the store to equal `items` if it holds a prefix of them, and return whether it did."""
    length = len(store.items)
    # The store's last item rules out most other conversations cheaply.
    if store.items[-1:] != items[length - 1 : length]:
        return False
    # Extending first and comparing afterwards avoids a copy of the whole prefix.
    store.items += items[length:]
    if store.items == items:
        return True
    del store.items[length:]
    return False


def shared_prefix_length(first: Sequence[T], second: Sequence[T]) -> int:
    """Return how many leading items two lists are known to have in common because they share a store.

    No items are compared, so the true common prefix may be longer. For plain lists the result is 0.
    """
    if isinstance(first, SharedList) and isinstance(second, SharedList) and first.store is second.store:
        return min(first.length, second.length)
    return 0


def shared_list_field(name: str) -> Callable[[type[T]], type[T]]:
    """Return a class decorator that lets a dataclass field hold a `SharedList`, and still read as a plain list.

    Each read of a shared list builds a new plain list. To avoid that copy, read the attribute `shared_<name>`, which
    holds the value as it was given.
    """
    attribute = f"shared_{name}"

    def read(instance: Any) -> Any:
        items = getattr(instance, attribute)
        return items[:] if isinstance(items, SharedList) else items

    def write(instance: Any, items: Any) -> None:
        # Writing to the instance's dict works on a frozen dataclass too.
        vars(instance)[attribute] = items

    def decorate(cls: type[T]) -> type[T]:
        setattr(cls, name, property(read, write))
        return cls

    return decorate
