"""The prefix cache: pages and recurrent states that outlive their sequences, found again by their tokens.

An entry is what a sequence held at the end of its prompt, or at its own end. It shares its pages by reference count, so
it costs only those that nothing else holds. Full attention can start from any whole page of an entry. A recurrent state
exists only for the entry's end, and a window's pages only for the tokens just before it.

The least recently used entry is evicted first, with one exception. Once a longer prompt has continued an entry, as each
turn of an episode does, that entry is *superseded* and goes before all others. A second branch from it undoes that.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packtrain.inference.kv_cache import Allocation, KVCache
from packtrain.ops.attention.paged import PAGE

_KEY_BYTES = 8
_PAGE_BYTES = PAGE * _KEY_BYTES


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

    def path(self) -> Iterator[float | bytes]:
        """Its edges in the trie: the rotation, and then each whole page."""
        yield self.rotation
        for stop in range(_PAGE_BYTES, len(self.keys) + 1, _PAGE_BYTES):
            yield self.keys[stop - _PAGE_BYTES : stop]

    @property
    def tail(self) -> bytes:
        return self.keys[len(self.keys) - len(self.keys) % _PAGE_BYTES :]


class Match(NamedTuple):
    tokens: int  # that need no prefill
    entry: Prefix
    passed: list[Prefix]  # all the entries with which the prompt begins


@dataclass(slots=True)
class _Node:
    children: dict[float | bytes, "_Node"] = field(default_factory=dict)
    below: dict[Prefix, None] = field(default_factory=dict)  # all that begin with this node's pages
    ending: dict[bytes, Prefix] = field(default_factory=dict)  # by their tails, those with no further whole page


class PrefixIndex:
    """A trie with a page on each edge. Each operation takes a time in proportion to its prefix's length."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._root = _Node()

    def add(self, prefix: Prefix) -> None:
        node = self._root
        for edge in prefix.path():
            node = node.children.get(edge) or node.children.setdefault(edge, _Node())
            node.below[prefix] = None
        node.ending[prefix.tail] = prefix

    def remove(self, prefix: Prefix) -> None:
        edges = list(prefix.path())
        nodes = list(accumulate(edges, lambda node, edge: node.children[edge], initial=self._root))
        stored = nodes[-1].ending.pop(prefix.tail)  # the very object, whose keys no node need compare
        for edge, (parent, node) in zip(edges, pairwise(nodes), strict=True):
            del node.below[stored]
            if not node.below:
                del parent.children[edge]
                return

    def match(self, prompt: Prefix) -> Match | None:
        """The entry that spares the most of the prompt's prefill."""
        nodes: list[_Node] = []
        passed: list[Prefix] = []
        node = self._root
        for edge in prompt.path():
            if edge not in node.children:
                break
            node = node.children[edge]
            if node.ending:
                rest = prompt.keys[len(nodes) * _PAGE_BYTES : (len(nodes) + 1) * _PAGE_BYTES]
                tails = (rest[:stop] for stop in range(0, len(rest) + 1, _KEY_BYTES))
                passed += (node.ending[tail] for tail in tails if tail in node.ending)
            nodes.append(node)
        whole = Match(passed[-1].tokens, passed[-1], passed) if passed else None
        for pages in range(len(nodes) - 1, whole.tokens // PAGE if whole else 0, -1):
            newest = next(reversed(nodes[pages].below))
            if self._cache.can_rewind(newest.tokens, pages * PAGE):
                return Match(pages * PAGE, newest, passed)
        return whole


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
