"""Prefix caching: a job starts from the longest prefix of its prompt that a running or finished job has in its cache.

What finished jobs leave is kept in a radix tree, so an opening that many prompts share is stored once. After "a b c"
and "a b d", the tree has a branch "a b" with the children "c" and "d". The least recently used leaf goes first.
"""

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from minigen.core.cache import Cache

MAX_LEAVES = 256  # an answer that nobody continues is of no use, and short ones would otherwise fill the whole limit
WORTH_WAITING = 16  # tokens that another job is about to prefill, for which it pays to wait a step


@dataclass(eq=False)
class Branch:
    siblings: dict[int, "Branch"]  # its parent's children, among which it stands under its first token
    tokens: list[int]
    layers: list[mx.array]  # their keys and values, each [2, kv_heads, tokens, head_dim]
    children: dict[int, "Branch"] = field(default_factory=dict)


class PrefixCache:
    def __init__(self, limit_bytes: int, bytes_per_token: int) -> None:
        self.limit = limit_bytes // bytes_per_token  # in tokens
        self.roots: dict[int, Branch] = {}
        self.branches: dict[Branch, None] = {}  # least recently used first. Each comes before its parent.

    def clear(self) -> None:
        for branch in self.branches:
            branch.siblings.clear()  # or their cycles would hold the arrays until the next collection
        self.branches = {}

    def fill(self, cache: Cache, prompt: list[int], running: Sequence[Cache], coming: Iterable[list[int]]) -> bool:
        """Give a cache what is known of a prompt. Returns False if it should wait for one of the `coming` prompts."""
        if not self.limit:
            return True
        wanted = prompt[:-1]  # the last token's logits are needed
        path, stored_length = self._path(wanted)
        best = max([cache, *running], key=lambda source: shared_length(source.tokens, wanted))
        length = max(stored_length, shared_length(best.tokens, wanted))
        if any(shared_length(other, prompt) > length + WORTH_WAITING for other in coming):
            return False
        if length > stored_length:
            first = _copied(best.first(length), 0, length)
            mx.eval(first)
            cache.start_from(prompt[:length], first)
        elif length:
            self._touch(path)
            pieces_by_layer = zip(*[branch.layers for branch in path])
            first = [mx.concatenate(list(pieces), axis=2)[:, :, :length] for pieces in pieces_by_layer]
            cache.start_from(prompt[:length], first)
        return True

    def add(self, cache: Cache) -> list[mx.array]:
        """Returns the copies that it keeps. Compute them before the next pass, once the cache itself is closed."""
        tokens = cache.tokens[: self.limit]
        path, length = self._path(tokens)
        if length == len(tokens):
            return []
        changed = []
        if past_the_fork := sum(len(branch.tokens) for branch in path) - length:
            changed.append(path[-1])
            path[-1] = _split(path[-1], len(path[-1].tokens) - past_the_fork)
        siblings = path[-1].children if path else self.roots
        layers = _copied(cache.first(len(tokens)), length, len(tokens))
        leaf = siblings[tokens[length]] = Branch(siblings, tokens[length:], layers)
        self._touch([*path, leaf])
        while self._is_too_large():
            oldest = next(iter(self.branches))
            del self.branches[oldest], oldest.siblings[oldest.tokens[0]]
        return [layer for branch in [*changed, *path, leaf] for layer in branch.layers]

    def _is_too_large(self) -> bool:
        leaves = sum(not branch.children for branch in self.branches)
        return leaves > MAX_LEAVES or sum(len(branch.tokens) for branch in self.branches) > self.limit

    def _path(self, tokens: list[int]) -> tuple[list[Branch], int]:
        """The branches along a text, and how many of its tokens they hold. The last may go on in another way."""
        path, length, children = [], 0, self.roots
        while length < len(tokens) and (branch := children.get(tokens[length])):
            shared = shared_length(branch.tokens, tokens[length : length + len(branch.tokens)])
            path.append(branch)
            length += shared
            children = branch.children if shared == len(branch.tokens) else {}
        return path, length

    def _touch(self, path: list[Branch]) -> None:
        for branch in reversed(path):
            self.branches.pop(branch, None)
            self.branches[branch] = None


def _split(branch: Branch, length: int) -> Branch:
    """Move a branch's first tokens to a new parent. Both parts are copied, as a view would keep the other alive."""
    first, rest = _copied(branch.layers, 0, length), _copied(branch.layers, length, len(branch.tokens))
    parent = Branch(branch.siblings, branch.tokens[:length], first, {branch.tokens[length]: branch})
    parent.siblings[parent.tokens[0]] = parent
    branch.siblings, branch.tokens, branch.layers = parent.children, branch.tokens[length:], rest
    return parent


def _copied(layers: list[mx.array], start: int, stop: int) -> list[mx.array]:
    """A pass cannot write in place to an array that anything else still reads, and would copy all of it."""
    return [mx.contiguous(layer[:, :, start:stop]) for layer in layers]


def shared_length(first: list[int], second: list[int]) -> int:
    differences = itertools.compress(itertools.count(), map(operator.ne, first, second))
    return next(differences, min(len(first), len(second)))
