"""The prefix cache: pages and recurrent states that outlive their sequences, found again by their tokens.

An entry is what a sequence held at the end of its prompt, or at its own end. It shares its pages by reference count, so
it costs only those that nothing else holds. Full attention can start from any whole page of an entry. A recurrent state
exists only for the entry's end, and a window's pages only for the tokens just before it.

The least recently used entry is evicted first, with one exception. Once a longer prompt has continued an entry, as each
turn of an episode does, that entry is *superseded* and goes before all others. A second branch from it undoes that.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packtrain.inference.kv_cache import Allocation, KVCache
from packtrain.ops.attention.paged import PAGE

_KEY_BYTES = 8


class Prefix(NamedTuple):
    """Two are equal if their cached keys, values and states are."""

    rotation: float  # tells apart the rotary frequencies, where those depend on the sequence's length
    keys: bytes

    @classmethod
    def of(cls, prefix_keys: NDArray[np.integer], rotation: float) -> "Prefix":
        return cls(rotation, prefix_keys.astype(np.int64).tobytes())

    @property
    def tokens(self) -> int:
        return len(self.keys) // _KEY_BYTES

    def key_at(self, position: int) -> bytes:
        """Empty at the end."""
        return self.keys[position * _KEY_BYTES : (position + 1) * _KEY_BYTES]

    def first_difference(self, other: "Prefix", start: int, stop: int) -> int:
        """From `start` on, or `stop` if there is none before. `other` has that many tokens."""
        own, theirs = (each.keys[start * _KEY_BYTES : stop * _KEY_BYTES] for each in (self, other))
        if theirs.startswith(own):
            return start + len(own) // _KEY_BYTES
        differs = np.frombuffer(own, np.int64) != np.frombuffer(theirs[: len(own)], np.int64)
        return start + int(differs.argmax())


class Match(NamedTuple):
    tokens: int  # that need no prefill
    entry: Prefix
    passed: list[Prefix]  # all the entries with which the prompt begins


@dataclass(slots=True)
class _Node:
    """The first `depth` tokens of `newest`, which is an entry at it or below it."""

    depth: int
    newest: Prefix
    entry: Prefix | None = None
    children: dict[bytes, "_Node"] = field(default_factory=dict)  # by their next key


class PrefixIndex:
    """A radix tree. An operation compares its prefix's keys once, and visits only the forks and entries along them."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._roots: dict[float, _Node] = {}  # by rotation

    def add(self, prefix: Prefix) -> None:
        if prefix.rotation not in self._roots:
            self._roots[prefix.rotation] = _Node(0, prefix)
        path, shared = self._walk(prefix)
        if shared < (last := path[-1]).depth:
            fork = _Node(shared, prefix, children={last.newest.key_at(shared): last})
            path[-1] = path[-2].children[prefix.key_at(path[-2].depth)] = fork
        if shared < prefix.tokens:
            path.append(path[-1].children.setdefault(prefix.key_at(shared), _Node(prefix.tokens, prefix)))
        path[-1].entry = prefix
        for node in path:
            node.newest = prefix

    def remove(self, prefix: Prefix) -> None:
        path, _ = self._walk(prefix)
        removed, path[-1].entry = path[-1].entry, None
        while path:
            node = path.pop()
            if node.entry is not None or node.children:
                if node.newest is removed:
                    node.newest = node.entry or next(reversed(node.children.values())).newest
            elif path:
                del path[-1].children[prefix.key_at(path[-1].depth)]
            else:
                del self._roots[prefix.rotation]

    def match(self, prompt: Prefix) -> Match | None:
        """The entry that spares the most of the prompt's prefill."""
        if prompt.rotation not in self._roots:
            return None
        path, shared = self._walk(prompt)
        passed = [node.entry for node in path if node.entry is not None and node.depth <= shared]
        whole = Match(passed[-1].tokens, passed[-1], passed) if passed else None
        for node in reversed(path):
            tokens = min(node.depth, shared) // PAGE * PAGE  # whole pages need no copy
            if tokens <= (whole.tokens if whole else 0):
                break
            if self._cache.can_rewind(node.newest.tokens, tokens):
                return Match(tokens, node.newest, passed)
        return whole

    def _walk(self, prefix: Prefix) -> tuple[list[_Node], int]:
        """The nodes along the prefix, and how many of the last one's tokens it has."""
        path, shared = [self._roots[prefix.rotation]], 0
        while shared == path[-1].depth and (node := path[-1].children.get(prefix.key_at(shared))):
            path.append(node)
            shared = prefix.first_difference(node.newest, shared, node.depth)
        return path, shared


class PrefixCache:
    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._index = PrefixIndex(cache)
        self.held: dict[Prefix, Allocation] = {}
        self._superseded: OrderedDict[Prefix, None] = OrderedDict()  # each in the order of eviction
        self._live: OrderedDict[Prefix, None] = OrderedDict()
        self._continued: set[Prefix] = set()

    def match(self, prompt: Prefix) -> Match | None:
        return self._index.match(prompt)

    def add(self, prefix: Prefix, held: Allocation) -> None:
        """Shares a sequence's pages, and its slot, whose state must be the one after `prefix`."""
        if prefix not in self.held:
            self.held[prefix] = self._cache.share(held, prefix.tokens)
            self._index.add(prefix)
        self._place(prefix, self._live)

    def use(self, match: Match, prompt: Prefix) -> Allocation:
        """Shares the matched tokens with a sequence that starts."""
        for each in match.passed:
            if each in self.held and each not in self._continued:
                self._place(each, self._superseded)
        is_continued = match.entry.tokens == match.tokens < prompt.tokens
        is_first_branch = is_continued and match.entry not in self._continued
        self._place(match.entry, self._superseded if is_first_branch else self._live)
        if is_continued:
            self._continued.add(match.entry)
        return self._cache.share(self.held[match.entry], match.tokens)

    def evict(self, *, only_superseded: bool = False, sparing: Prefix | None = None) -> bool:
        """Evicts one entry, if there is any."""
        candidates = chain(self._superseded, () if only_superseded else self._live)
        prefix = next((each for each in candidates if each != sparing), None)
        if prefix is None:
            return False
        self._place(prefix, None)
        self._continued.discard(prefix)
        self._index.remove(prefix)
        self._cache.give_back(self.held.pop(prefix))
        return True

    def _place(self, prefix: Prefix, queue: OrderedDict[Prefix, None] | None) -> None:
        self._superseded.pop(prefix, None)
        self._live.pop(prefix, None)
        if queue is not None:
            queue[prefix] = None
