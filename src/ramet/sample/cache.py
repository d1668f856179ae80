"""Which token's keys and values lie in which slot of the KV cache. Bookkeeping only: no tensors.

The cache is a trie of single tokens, so any common prefix is shared, and siblings share their replies until they
differ. Every policy version has its own root, which hides the entries of older weights from new requests. So has
every salt.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

Root = tuple[int, str]
"""(how many versions came before, a salt)"""
Edge = tuple[int | Root, int | str]
"""(the parent's slot or a root, a token or its mark)"""
Marks = Mapping[int, str]
"""By position, the digest of the image that a token is a part of."""
_NONE: Marks = {}


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._versions = 0
        self._slots: dict[Edge, int] = {}
        self._edges: dict[int, Edge] = {}
        self._holders: dict[int, int] = {}
        # Cached and held by nobody, least recently used first. A path is released from its leaf up, so a slot is
        # always evicted before its parent, and no edge ever leads from a slot that has been reused.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._freed: list[int] = []

    @property
    def available(self) -> int:
        return self.capacity - len(self._holders)

    def hold_cached(self, path: list[int], tokens: Sequence[int], salt: str = "", marks: Marks = _NONE) -> None:
        """Extend `path`, the slots of a prefix of `tokens`, as far as the cache has them."""
        while len(path) < len(tokens):
            slot = self._slots.get(self._edge(path, tokens, salt, marks))
            if slot is None:
                return
            self._evictable.pop(slot, None)
            self._holders[slot] = self._holders.get(slot, 0) + 1
            path.append(slot)

    def hold_new(
        self, path: list[int], tokens: Sequence[int], count: int, salt: str = "", marks: Marks = _NONE
    ) -> None:
        """Extend `path` by `count` slots, which the caller must fill in this step."""
        for _ in range(count):
            if not self._freed and len(self._edges) == self.capacity:
                self._evict_oldest()
            slot = self._freed.pop() if self._freed else len(self._edges)
            edge = self._edge(path, tokens, salt, marks)
            self._slots[edge], self._edges[slot], self._holders[slot] = slot, edge, 1
            path.append(slot)

    def release(self, path: list[int]) -> None:
        while path:
            slot = path.pop()
            self._holders[slot] -= 1
            if not self._holders[slot]:
                del self._holders[slot]
                self._evictable[slot] = None

    def start_version(self) -> None:
        self._versions += 1
        while self._evictable:
            self._evict_oldest()

    def _edge(self, path: list[int], tokens: Sequence[int], salt: str, marks: Marks) -> Edge:
        return path[-1] if path else (self._versions, salt), marks.get(len(path), tokens[len(path)])

    def _evict_oldest(self) -> None:
        slot, _ = self._evictable.popitem(last=False)
        del self._slots[self._edges.pop(slot)]
        self._freed.append(slot)
