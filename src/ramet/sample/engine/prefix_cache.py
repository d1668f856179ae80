"""Which token's keys and values lie in which slot of the KV cache. Bookkeeping only: no tensors.

The cache is a trie of single tokens, so any common prefix is shared, and siblings share their replies until they
differ. Every policy version has its own root, which hides the entries of older weights from new requests. So has
every salt.

Releasing a path and holding it again both visit each of its tokens, and an episode would do so at every turn. So a
released path rests first: its slots stay held until room is needed, and the episode's next turn takes it over whole.
Paths stop resting in the order of their release, so slots are evicted just as if none had rested.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Root = tuple[int, str]
"""(how many versions came before, a salt)"""
Edge = tuple[int | Root, int | str]
"""(the parent's slot or a root, a token or its mark)"""
Marks = Mapping[int, str]
"""By position, the digest of the image that a token is a part of."""
_NONE: Marks = {}

MAX_RESTING = 4096
MAX_RESTING_OF_AN_OWNER = 4
"""How many of an episode's latest paths are compared with its next prompt."""


@dataclass(eq=False)
class _Resting:
    slots: list[int]
    tokens: Sequence[int]
    """They start with the slots' tokens, and may since have been appended to. They are empty if not known."""
    owner: str

    def is_start_of(self, tokens: Sequence[int]) -> bool:
        return len(self.tokens) >= len(self.slots) and self.tokens == tokens[: len(self.tokens)]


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
        self._paths: dict[int, list[int]] = {}  # those in use, by their `id`
        self._resting: OrderedDict[_Resting, None] = OrderedDict()
        self._resting_by_owner: dict[str, list[_Resting]] = {}
        self._resting_tokens = 0

    @property
    def available(self) -> int:
        """How many slots no path in use holds. It changes nothing, so any thread may ask, but it visits them all."""
        return self.capacity - len(set[int]().union(*list(self._paths.values())))

    def make_room(self, wanted: int) -> int:
        """Return how many of `wanted` more slots can be held."""
        while self._resting and self.capacity - len(self._holders) < wanted:
            self._let_go_of_oldest()
        return min(wanted, self.capacity - len(self._holders))

    def hold_cached(
        self, path: list[int], tokens: Sequence[int], salt: str = "", marks: Marks = _NONE, owner: str = ""
    ) -> None:
        """Extend `path`, the slots of a prefix of `tokens`, as far as the cache has them."""
        self._paths[id(path)] = path
        if not path and not marks:
            path += self._take_over(owner, tokens, salt)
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
        self._paths[id(path)] = path
        self.make_room(count)
        for _ in range(count):
            if not self._freed and len(self._edges) == self.capacity:
                self._evict_oldest()
            slot = self._freed.pop() if self._freed else len(self._edges)
            edge = self._edge(path, tokens, salt, marks)
            self._slots[edge], self._edges[slot], self._holders[slot] = slot, edge, 1
            path.append(slot)

    def release(self, path: list[int], tokens: Sequence[int] = (), marks: Marks = _NONE, owner: str = "") -> None:
        """Empty `path`. Given the `tokens` that it was held for, the same owner can hold it again cheaply."""
        self._paths.pop(id(path), None)
        if not path:
            return
        resting = _Resting(path.copy(), () if marks else tokens, owner)
        path.clear()
        self._resting[resting] = None
        self._resting_by_owner.setdefault(owner, []).append(resting)
        self._resting_tokens += len(resting.slots)
        while len(self._resting) > MAX_RESTING or self._resting_tokens > self.capacity:
            self._let_go_of_oldest()

    def start_version(self) -> None:
        self._versions += 1
        while self._resting:
            self._let_go_of_oldest()
        while self._evictable:
            self._evict_oldest()

    def _take_over(self, owner: str, tokens: Sequence[int], salt: str) -> list[int]:
        """Return the slots, still held, of a resting path that `tokens` start with. There may be none."""
        for resting in reversed(self._resting_by_owner.get(owner, [])[-MAX_RESTING_OF_AN_OWNER:]):
            root, _ = self._edges[resting.slots[0]]
            if root == (self._versions, salt) and resting.is_start_of(tokens):
                self._end_rest(resting)
                return resting.slots
        return []

    def _end_rest(self, resting: _Resting) -> None:
        del self._resting[resting]
        self._resting_tokens -= len(resting.slots)
        self._resting_by_owner[resting.owner].remove(resting)
        if not self._resting_by_owner[resting.owner]:
            del self._resting_by_owner[resting.owner]

    def _let_go_of_oldest(self) -> None:
        resting = next(iter(self._resting))
        self._end_rest(resting)
        for slot in reversed(resting.slots):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                del self._holders[slot]
                self._evictable[slot] = None

    def _edge(self, path: list[int], tokens: Sequence[int], salt: str, marks: Marks) -> Edge:
        return path[-1] if path else (self._versions, salt), marks.get(len(path), tokens[len(path)])

    def _evict_oldest(self) -> None:
        slot, _ = self._evictable.popitem(last=False)
        del self._slots[self._edges.pop(slot)]
        self._freed.append(slot)
