"""What one lexeme does with the tokens. A lexeme is a part of a state that is walked whole: a key, a number, the
inside of a string. Some tokens end inside it, and others run past its end, where the next lexeme takes them on.

None of this depends on what follows the lexeme, so each is walked once, for all constraints. A narrow one walks the
trie, in microseconds. A wide one would visit most of it, so it runs on the core's table, in milliseconds.
"""

import functools
import itertools
import math
import re
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import mlx.core as mx

from minigen.automata.boolean import max_length
from minigen.automata.completions import Completer
from minigen.automata.counts import leaves, without_counts
from minigen.automata.encoding import QUOTE, SELF_ENCODING, Encoded, Encoding, canonical_bytes, encoded
from minigen.automata.limits import LRUCache
from minigen.core.dfa import DEAD, DFA, TrieLevels, compile_term
from minigen.core.gathers import as_bytes, cpu, gather, view
from minigen.core.memo import cache_budget, memo
from minigen.core.terms import EPSILON, Chars, Or, Term, Words, cat, derive, derive_all, exactly, sequence
from minigen.masks.trie import SortedTokens, Trie, first_bytes

WIDE_BYTES = 24  # a state that allows this many is wide; hexadecimal digits are not
MAX_TABLE_STATES = 256  # some lexemes have billions, of which tokens reach few
TERM_BYTES = 1000  # about what a state keeps alive, with its derivatives
TABLE_CACHE_BYTES = 48 << 20

# One character of a JSON string, or as much of it as a token holds.
JSON_CHARACTER = re.compile(rb'\\u[dD][89abAB].{0,8}|\\u.{0,4}|\\.?|[^"\x80-\xbf][\x80-\xbf]*|(".*)', re.DOTALL)
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
MAX_TRIED = 3000  # tokens. More take longer to try one by one than a new table does.
FORBIDDEN, ALLOWED, TRY_IT = b"\0", b"\1", b"\2"


@dataclass(frozen=True, eq=False)
class Block:
    """The tokens that end inside a lexeme: a few as `ids`, or many as `flags`, a byte for each token."""

    ids: Sequence[int]
    flags: bytes
    end_states: Callable[[], Iterable[tuple[int, Hashable]]]  # each token, with a label for the state that it leaves


class Leftovers(Protocol):
    """Tokens that pass the end of a lexeme, and have bytes left over."""

    def going_on_with(self, next_bytes: frozenset[int]) -> Trie | None:
        """The unread ends of at least those that go on with one of these bytes."""


class Walk(NamedTuple):
    """What a term does with the tokens of a trie."""

    blocks: frozenset[Block] = frozenset()  # the tokens that end inside it
    leftovers: tuple[Leftovers, ...] = ()  # and those that go on past its end
    context_dependent: frozenset[int] = frozenset()  # tokens that may yet be refused, and must be tried one by one
    longest_completion: float = 0  # bytes in the longest completion after any of the other tokens


NO_WALK = Walk()


@dataclass(frozen=True, eq=False)
class TableRun:
    """The whole vocabulary, run through the table of one term."""

    terms: list[Term]  # by state
    ends: mx.array  # each token's state
    block: Block
    accepts: bytes  # for each node of the trie
    longest_completion: int


class TableLeftovers(NamedTuple):
    """Nearly any token may run past free text, so these are listed only once it is known what must come next."""

    lexemes: "Lexemes"
    run: TableRun
    counted: Term | None = None  # the real lexeme, if the run was of one without its counts
    alike_up_to: float = 0  # in a token of so many bytes, the two cannot differ

    def going_on_with(self, next_bytes: frozenset[int]) -> Trie | None:
        return self.lexemes.leftovers_of(self, next_bytes)


class LengthLimits(NamedTuple):
    """What the counts that a run has left out still ask, in characters."""

    min_to_close: float  # a token that closes the string needs at least so many
    surely_fits: float  # up to so many, for a token and the shortest ending after it, the run is right
    may_fit: float  # and past so many, no match is that long
    exact_for: float  # for a longer token the run may be wrong, whatever follows

    def verdict(self, length: int, needed: int | None, closes: bool) -> bytes:
        """For a token of `length` characters, after which the run needs `needed` more, or None at a dead end."""
        if needed is None or (closes and length < self.min_to_close):
            return FORBIDDEN
        if length + needed <= self.surely_fits and length <= self.exact_for:
            return ALLOWED
        return TRY_IT if length + needed <= self.may_fit else FORBIDDEN


class Lexemes:
    def __init__(self, texts: Sequence[bytes], completer: Completer) -> None:
        self.texts, self.completer, self.longest = texts, completer, max(map(len, texts))
        tokens = SortedTokens(texts)
        self.root = Trie(tokens, [(0, len(tokens.ids), 0)])
        self._levels = TrieLevels(texts)
        self._last_bytes = bytes(node[-1] if node else 0 for node in self._levels.nodes)
        self._by_last_byte = [(array("i"), array("i")) for _ in range(256)]  # the nodes, and their parents
        for number, (node, parent) in enumerate(zip(self._levels.nodes[1:], self._levels.parents[1:]), 1):
            self._by_last_byte[node[-1]][0].append(number)
            self._by_last_byte[node[-1]][1].append(parent)
        self._lengths = {  # by a lexeme's closer
            QUOTE: mx.array(list(map(_count_json_characters, texts))),
            EPSILON: mx.array(list(map(_count_characters, texts))),
        }
        self._runs: LRUCache[TableRun] = LRUCache(TABLE_CACHE_BYTES)
        cache_budget.watch(self._runs)

    def walk(self, lexeme: Term, trie: Trie) -> Walk:
        if words := _words_in(lexeme):
            return self._walk_words(words, trie)
        is_wide = trie is self.root and len(first_bytes(lexeme)) >= WIDE_BYTES
        counted = self._walk_counted(lexeme) if is_wide and isinstance(lexeme, Encoded) else None
        return counted or self._walk_nodes(lexeme, trie)

    def _walk_words(self, words: Iterable[bytes], trie: Trie) -> Walk:
        """Most lexemes are keys and punctuation, which are paths in the trie and need no derivatives."""
        ends: dict[Hashable, Sequence[int]] = {}
        leftovers, longest = [], 0
        for word in filter(None, words):
            node, longest = trie, max(longest, len(word))
            is_writable = self.completer.alphabet.issuperset(word)
            for index, byte in enumerate(word, 1):
                if byte not in node.children:
                    break
                node = node.children[byte]
                if node.ended and (is_writable or self.completer.alphabet.issuperset(word[index:])):
                    ends[node] = node.ended
            else:
                leftovers.append(node)
        return self._walk_of(list(ends.values()), longest, leftovers, [])

    def _walk_nodes(self, lexeme: Term, trie: Trie) -> Walk:
        ends: dict[Term, list[int]] = {}
        leftovers, runs = [], []
        nodes = [(trie, lexeme)]
        for node, state in nodes:
            if node.is_large and len(first_bytes(state)) >= WIDE_BYTES:
                runs.append(self._run(cat(exactly(node.prefix()), state)))
                continue
            for _, child, target in node.steps(state):
                if child.ended:
                    ends.setdefault(target, []).extend(child.ended)
                if child.children:
                    nodes.append((child, target))
                    if target.nullable:
                        leftovers.append(child)
        return self._walk_of(*self._live(ends), leftovers, runs)

    def _live(self, ends: dict[Term, list[int]]) -> tuple[list[Sequence[int]], int]:
        """The tokens of each state that has a completion, and the size of the longest."""
        sizes = {state: rest.size for state in ends if (rest := self.completer.of(state))}
        return [ends[state] for state in sizes], max(sizes.values(), default=0)

    def _walk_of(
        self, groups: list[Sequence[int]], longest_completion: int, leftovers: list[Trie], runs: list[TableRun]
    ) -> Walk:
        blocks = [run.block for run in runs]
        if ids := tuple(itertools.chain(*groups)):
            cache_budget.spend(16 * len(ids))
            blocks.append(Block(ids, b"", lambda: ((token, n) for n, group in enumerate(groups) for token in group)))
        # A large node stays apart, so that the next lexeme can take it to the table.
        going_on: list[Leftovers] = [node for node in leftovers if node.is_large]
        if small := [node for node in leftovers if node.children and not node.is_large]:
            going_on.append(small[0] if len(small) == 1 else self._merged(frozenset(small)))
        going_on += [TableLeftovers(self, run) for run in runs]
        longest_completion = max([longest_completion, *(run.longest_completion for run in runs)])
        return (
            Walk(frozenset(blocks), tuple(going_on), longest_completion=longest_completion)
            if blocks or going_on
            else NO_WALK
        )

    @memo
    def _merged(self, nodes: frozenset[Trie]) -> Trie:
        """Many lexemes are left by the same tokens, and sharing their trie shares every walk that follows."""
        return Trie(self.root.tokens, [each for node in nodes for each in node.ranges])

    def _run(self, term: Term) -> TableRun:
        if known := self._runs.get(term):
            return known
        dfa = compile_term(term, MAX_TABLE_STATES)
        terms, states = dfa.terms, self._levels.run(dfa, dfa.start)  # [nodes]
        if dfa.explored < len(terms):
            terms, states = self._past_the_table(dfa, states)
        ends = gather(states, self._levels.node_of_token)  # [vocabulary]
        completions = list(map(self.completer.of, terms))
        is_live = mx.array([rest is not None for rest in completions])
        accepting = mx.array([state.nullable for state in terms])
        flags, accepts = as_bytes(gather(is_live, ends), gather(accepting, states))
        block = Block((), flags, lambda: itertools.compress(enumerate(view(ends)), flags))
        run = TableRun(terms, ends, block, accepts, max((rest.size for rest in completions if rest), default=0))
        return self._runs.put(term, run, ends.nbytes + len(flags) + len(accepts) + TERM_BYTES * len(terms))

    def _past_the_table(self, dfa: DFA, at_nodes: mx.array) -> tuple[list[Term], mx.array]:
        """A blank row has sent the nodes below it to the dead state. Their true states are found by derivatives."""
        is_blank = mx.array([number >= dfa.explored for number in range(len(dfa.terms))])
        numbers_at_nodes, blanks = as_bytes(at_nodes, gather(is_blank, at_nodes))
        terms, states = list(dfa.terms), array("i", numbers_at_nodes)
        numbers = {term: number for number, term in enumerate(terms)}

        @functools.cache
        def following(state: int, byte: int) -> int:
            term = derive(terms[state], byte)
            if term not in numbers:
                numbers[term] = len(terms)
                terms.append(term)
            return numbers[term]

        first = blanks.index(1) if 1 in blanks else len(states)
        for node, parent, byte in zip(itertools.count(first), self._levels.parents[first:], self._last_bytes[first:]):
            if states[node] == DEAD and states[parent] != DEAD:
                states[node] = following(states[parent], byte)
        return terms, mx.array(states)  # type: ignore[arg-type]

    @memo
    def leftovers_of(self, table: TableLeftovers, next_bytes: frozenset[int]) -> Trie | None:
        nodes = self._nodes_past(table.run, next_bytes)
        if table.counted:
            nodes = tuple(
                node
                for node in nodes
                if len(node) <= table.alike_up_to or derive_all(table.counted, node[:-1]).nullable
            )
        return self._from_last_bytes(nodes) if nodes else None

    @memo
    def _nodes_past(self, run: TableRun, next_bytes: frozenset[int]) -> tuple[bytes, ...]:
        found = array("i")
        for byte in sorted(next_bytes):
            nodes, parents = self._by_last_byte[byte]
            found.extend(itertools.compress(nodes, map(run.accepts.__getitem__, parents)))
        return tuple(self._levels.nodes[number] for number in found)

    @memo
    def _from_last_bytes(self, nodes: tuple[bytes, ...]) -> Trie:
        ranges = [each for node in nodes for each in self.root.below(node).ranges]
        return Trie(self.root.tokens, [(start, stop, depth - 1) for start, stop, depth in ranges])

    def _walk_counted(self, lexeme: Encoded) -> Walk | None:
        """Run the lexeme without its counts, and judge each token by its length. See `automata/counts.py`.

        Under `.{1,3}` the run is that of `.*`. It allows "the" and "then", and the length rules out the second.
        Returns None if there are no counts, or if the lengths would leave too many tokens to try.
        """
        uncounted = without_counts(lexeme.text)
        if uncounted.term is lexeme.text:
            return None
        run = self._run(encoded(uncounted.term, lexeme.encoding))
        # No token comes to this many characters, even with the shortest ending after it.
        out_of_reach = 1 + self.longest + max(filter(None, self._characters_needed(run)), default=0)
        limits = LengthLimits(
            min_to_close=min(uncounted.low, out_of_reach),
            surely_fits=min(uncounted.high, out_of_reach),
            may_fit=min(max_length(lexeme.text), out_of_reach),
            exact_for=min(uncounted.exact_for, out_of_reach),
        )
        if limits == (0, out_of_reach, out_of_reach, out_of_reach):  # the counts make no difference yet
            return self._walk_of([], 0, [], [run])
        allowed, to_try = self._by_length(run, lexeme.closer, limits)
        if len(to_try) > MAX_TRIED:
            return None
        tried = self._try_each(lexeme, to_try)

        # A token that runs past the end must have met the lower count, which its length alone does not show.
        alike_up_to = 0 if uncounted.low else min(uncounted.high, uncounted.exact_for)
        # The real completion may be longer than the run's, by what the lower count needs. If that was capped, no
        # bound is known.
        padding = rest.size if uncounted.low and (rest := self.completer.of(lexeme)) else 0
        longest_completion = (
            math.inf
            if uncounted.exact_for < math.inf
            else max(run.longest_completion + padding, tried.longest_completion)
        )
        return Walk(
            tried.blocks | {allowed},
            (TableLeftovers(self, run, lexeme, alike_up_to),),
            longest_completion=longest_completion,
        )

    def _try_each(self, lexeme: Encoded, tokens: list[int]) -> Walk:
        """By derivatives. Tokens that the lexeme cannot tell apart, as `.+` cannot "abc" and "xyz", are tried once."""
        ends: dict[Term, list[int]] = {}
        after, alike = functools.cache(functools.partial(derive_all, lexeme)), _alike_bytes(leaves(lexeme.text))
        for token in tokens:
            spelled = self.texts[token]
            ends.setdefault(after(spelled if b"\\" in spelled else spelled.translate(alike)), []).append(token)
        return self._walk_of(*self._live(ends), [], [])

    @memo
    def _by_length(self, run: TableRun, closer: Term, limits: LengthLimits) -> tuple[Block, list[int]]:
        """The tokens that are surely allowed, and those that must be tried. One gather judges them all."""
        lengths = self._lengths[closer]  # [vocabulary]

        @functools.cache
        def verdicts(needed: int | None, closes: bool) -> bytes:
            return b"".join(limits.verdict(length, needed, closes) for length in range(self.longest + 1))

        rows = [verdicts(needed, state is EPSILON) for state, needed in zip(run.terms, self._characters_needed(run))]
        table = mx.array(memoryview(b"".join(rows))).reshape(len(rows), -1, stream=cpu.stream)  # type: ignore[arg-type]
        [by_token] = as_bytes(gather(table, run.ends, lengths))  # the table is [states, lengths]
        flags, labels = by_token.replace(TRY_IT, FORBIDDEN), (view(run.ends), view(lengths))
        to_try = [token.start() for token in itertools.islice(re.finditer(TRY_IT, by_token), MAX_TRIED + 1)]
        cache_budget.spend(len(flags) + 40 * len(to_try))
        return Block((), flags, lambda: itertools.compress(enumerate(zip(*labels)), flags)), to_try

    @memo
    def _characters_needed(self, run: TableRun) -> list[int | None]:
        """For each state, the fewest characters that the string still needs, or None for a dead end."""
        return [self._fewest_characters(state) if self.completer.of(state) else None for state in run.terms]

    def _fewest_characters(self, state: Term) -> int:
        """Within a character, the rest of its bytes come first, and each way to end it has its own text."""
        last = sequence(state)[-1]
        if isinstance(last, Or):
            return min((self._fewest_characters(way) for way in last.parts if self.completer.of(way)), default=0)
        rest = self.completer.inside[last.encoding].of(last.text) if isinstance(last, Encoded) else None
        return rest.length if rest else 0


def _words_in(lexeme: Term) -> Iterable[bytes] | None:
    """A lexeme's matches, if it is a plain list."""
    if isinstance(lexeme, Words):
        return (word.encode("latin-1") for word in lexeme.options)
    if isinstance(lexeme, Encoded) and isinstance(lexeme.text, Words) and lexeme.encoding <= Encoding.JSON:
        closer = b'"' if lexeme.closer is QUOTE else b""
        return (canonical_bytes(word, lexeme.encoding) + closer for word in lexeme.text.options)
    return None


@memo
def _alike_bytes(tests: frozenset[Term]) -> bytes:
    """A table for `translate`, which gives each plain byte the first that these terms cannot tell from it."""
    if not all(isinstance(leaf, Chars) for leaf in tests):
        return bytes(range(256))
    first: dict[object, int] = {}
    return bytes(
        first.setdefault(tuple(derive(leaf, byte) for leaf in tests), byte) if byte in SELF_ENCODING else byte
        for byte in range(256)
    )


def _count_characters(text: bytes) -> int:
    return len(text.translate(None, CONTINUATION_BYTES))


def _count_json_characters(text: bytes) -> int:
    """How many characters of a JSON string a token begins, before any closing quote."""
    if b'"' in text or b"\\" in text:
        return JSON_CHARACTER.findall(text).count(b"")  # the group takes the quote and all after it
    return _count_characters(text)
