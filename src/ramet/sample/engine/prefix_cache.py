"""The bookkeeping of the KV cache: which token's keys and values are in which slot. It uses no tensors.

The cache is a trie of single tokens, not of blocks. So any common prefix is shared, and sequences with the same prompt
also share their completions until those differ. A *path* is the list of slots that holds a sequence's tokens. Each
weight version has its own root, which hides the entries of older weights from new requests. So does each cache salt.

Releasing a path and acquiring it again both visit every token, and a multi-turn episode would do both at each turn. So
a released path is *retained* at first: its slots keep their references until the room is needed, and the episode's next
turn takes the path over whole. Retained paths are dropped in the order of their release, so slots are evicted exactly
as they would be without retention.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Root = tuple[int, str]
"""A root of the trie: the number of earlier weight versions, and a cache salt."""
Edge = tuple[int | Root, int | str]
"""An edge of the trie: the parent's slot or a root, and a token id or an image's digest."""
ImageDigests = Mapping[int, str]
"""The digest of the image at each position that holds a part of one. All images have the same token ids."""
_NO_IMAGES: ImageDigests = {}

MAX_RETAINED_PATHS = 4096
MAX_PATHS_COMPARED = 4
"""How many of an episode's latest retained paths are compared with its next prompt."""


@dataclass(eq=False)
class _RetainedPath:
    """A released path whose slots have not lost their references yet."""

    slots: list[int]
    tokens: Sequence[int]
    """The tokens of the slots, perhaps followed by later ones. It is empty if the path may not be taken over."""
    episode_id: str

    def is_prefix_of(self, tokens: Sequence[int]) -> bool:
        return len(self.tokens) >= len(self.slots) and self.tokens == tokens[: len(self.tokens)]


class PrefixCache:
    """Hands out `capacity` slots by reference count, and evicts the least recently used one when it is full.

    The methods change the caller's `path` list in place.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._version_count = 0
        self._slot_by_edge: dict[Edge, int] = {}
        self._edge_by_slot: dict[int, Edge] = {}
        self._ref_counts: dict[int, int] = {}
        # These slots are cached but have no reference, least recently used first. A path is released from its leaf
        # up, so a slot is always evicted before its parent, and no edge ever leads from a slot that has been reused.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._free_slots: list[int] = []
        self._active_paths_by_id: dict[int, list[int]] = {}
        self._retained: OrderedDict[_RetainedPath, None] = OrderedDict()
        self._retained_by_episode: dict[str, list[_RetainedPath]] = {}
        self._retained_tokens = 0

    @property
    def available(self) -> int:
        """The number of slots that no active path uses. Any thread may read this, but it visits every path."""
        # The list is a snapshot, since the engine's thread may add a path meanwhile.
        paths = list(self._active_paths_by_id.values())
        return self.capacity - len(set[int]().union(*paths))

    def make_room(self, wanted: int) -> int:
        """Drop retained paths until `wanted` slots can be allocated, and return how many of them can be."""
        while self._retained and self.capacity - len(self._ref_counts) < wanted:
            self._drop_oldest_retained()
        return min(wanted, self.capacity - len(self._ref_counts))

    def acquire_cached(
        self,
        path: list[int],
        tokens: Sequence[int],
        salt: str = "",
        images: ImageDigests = _NO_IMAGES,
        episode_id: str = "",
    ) -> None:
        """Extend `path`, which holds a prefix of `tokens`, for as long as the cache has the next token."""
        self._active_paths_by_id[id(path)] = path
        if not path and not images:
            path += self._take_over_retained(episode_id, tokens, salt)
        while len(path) < len(tokens):
            slot = self._slot_by_edge.get(self._next_edge(path, tokens, salt, images))
            if slot is None:
                return
            self._evictable.pop(slot, None)
            self._ref_counts[slot] = self._ref_counts.get(slot, 0) + 1
            path.append(slot)

    def allocate(
        self, path: list[int], tokens: Sequence[int], count: int, salt: str = "", images: ImageDigests = _NO_IMAGES
    ) -> None:
        """Extend `path` by `count` new slots. The caller must write their keys and values in this step."""
        self._active_paths_by_id[id(path)] = path
        self.make_room(count)
        for _ in range(count):
            if not self._free_slots and len(self._edge_by_slot) == self.capacity:
                self._evict_oldest()
            slot = self._free_slots.pop() if self._free_slots else len(self._edge_by_slot)
            edge = self._next_edge(path, tokens, salt, images)
            self._slot_by_edge[edge] = slot
            self._edge_by_slot[slot] = edge
            self._ref_counts[slot] = 1
            path.append(slot)

    def release(
        self, path: list[int], tokens: Sequence[int] = (), images: ImageDigests = _NO_IMAGES, episode_id: str = ""
    ) -> None:
        """Empty `path`. If its `tokens` are given and hold no image, the same episode can take it back cheaply."""
        self._active_paths_by_id.pop(id(path), None)
        if not path:
            return
        retained = _RetainedPath(path.copy(), () if images else tokens, episode_id)
        path.clear()
        self._retained[retained] = None
        self._retained_by_episode.setdefault(episode_id, []).append(retained)
        self._retained_tokens += len(retained.slots)
        while len(self._retained) > MAX_RETAINED_PATHS or self._retained_tokens > self.capacity:
            self._drop_oldest_retained()

    def start_version(self) -> None:
        """Begin a new weight version. Every slot that no active path uses is freed."""
        self._version_count += 1
        while self._retained:
            self._drop_oldest_retained()
        while self._evictable:
            self._evict_oldest()

    def _next_edge(self, path: list[int], tokens: Sequence[int], salt: str, images: ImageDigests) -> Edge:
        parent = path[-1] if path else (self._version_count, salt)
        position = len(path)
        return parent, images.get(position, tokens[position])

    def _take_over_retained(self, episode_id: str, tokens: Sequence[int], salt: str) -> list[int]:
        """Return the slots, with their references, of a retained path that `tokens` start with. There may be none."""
        latest = self._retained_by_episode.get(episode_id, [])[-MAX_PATHS_COMPARED:]
        for retained in reversed(latest):
            root, _ = self._edge_by_slot[retained.slots[0]]
            if root == (self._version_count, salt) and retained.is_prefix_of(tokens):
                self._stop_retaining(retained)
                return retained.slots
        return []

    def _stop_retaining(self, retained: _RetainedPath) -> None:
        del self._retained[retained]
        self._retained_tokens -= len(retained.slots)
        episode_paths = self._retained_by_episode[retained.episode_id]
        episode_paths.remove(retained)
        if not episode_paths:
            del self._retained_by_episode[retained.episode_id]

    def _drop_oldest_retained(self) -> None:
        retained = next(iter(self._retained))
        self._stop_retaining(retained)
        for slot in reversed(retained.slots):
            self._ref_counts[slot] -= 1
            if not self._ref_counts[slot]:
                del self._ref_counts[slot]
                self._evictable[slot] = None

    def _evict_oldest(self) -> None:
        slot, _ = self._evictable.popitem(last=False)
        edge = self._edge_by_slot.pop(slot)
        del self._slot_by_edge[edge]
        self._free_slots.append(slot)
