"""A way to finish from any state: the witness that it is no dead end, and the basis of token budgets.

`Completer.of(term)` finds a short match, made only of bytes that the vocabulary can write. A token is offered only if
such a completion is known after it. A search that gives up has proved nothing, so it can only narrow what is offered;
the guide keeps the completion that it already has. Each limit counts what the term itself demands, never what is left
to compute, so a result does not depend on what is remembered. A new state usually costs a few lookups.
"""

import heapq
import itertools
from collections.abc import Generator
from typing import NamedTuple

from minigen.automata.encoding import Encoded, Encoding, canonical_bytes, encode_character
from minigen.automata.lazy import WithSubsets
from minigen.automata.limits import PastLimit
from minigen.automata.texts import NO_TEXT, Text, join, repeated, text_of
from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.dfa import transitions
from minigen.core.memo import cache_budget, memo, paid_for
from minigen.core.terms import Cat, Chars, Or, Repeat, Term, Words

MAX_SEARCH_STATES = 12_000  # for one string or number
MAX_COMPLETION_BYTES = 1 << 20

# Where any byte would do, the least surprising filler comes first. Runs of letters take fewer tokens than digits.
FILLER_ORDER = bytes(dict.fromkeys(b"abcdefghijklmnopqrstuvwxyz0123456789" + bytes([*range(33, 256), *range(33)])))
FILLER_RANK = bytes(map(FILLER_ORDER.index, range(256)))


class Failure(NamedTuple):
    """No completion was found. Unless a `limit` is named, there is none."""

    limit: str = ""
    dead_ends: int = 0  # how many the search backed out of

    def __bool__(self) -> bool:
        return False

    def plus(self, other: "Failure") -> "Failure":
        return Failure(self.limit or other.limit, self.dead_ends + other.dead_ends)


NO_MATCH = Failure()
TOO_LONG = Failure(f"a shortest match of {MAX_COMPLETION_BYTES} bytes")
Found = Text | Failure

# A search yields each term whose completion it needs, and is sent that. `Completer.search` keeps the stack, since
# a schema can nest far deeper than Python can recurse.
Search = Generator[Term, Found, Found]


class Searched(Term):
    """A term that brings its own search."""

    def search(self, completer: "Completer") -> Search:
        raise NotImplementedError


class Completer:
    """For terms over bytes; or with an `encoding`, for terms over characters, where the fewest of those win."""

    def __init__(
        self, alphabet: frozenset[int], encoding: Encoding | None = None, over_bytes: "Completer | None" = None
    ):
        self.alphabet, self.encoding = alphabet, encoding
        self.over_bytes = over_bytes or self
        self.inside = {} if encoding else {encoding: Completer(alphabet, encoding, self) for encoding in Encoding}
        self._known: dict[Term, Found] = {}
        cache_budget.watch(self)

    def cache_clear(self) -> None:
        self._known = {}

    def of(self, term: Term) -> Text | None:
        found = self.search(term)
        return found if isinstance(found, Text) else None

    def search(self, root: Term) -> Found:
        """Run the searches of a term and of its parts, depth first, on a stack that is not Python's own."""
        known = self._known
        if root in known:
            return known[root]
        running = {root: self._search(root)}  # in order, so also the stack
        provisional: set[Term] = set()  # these lie on a cycle, so their answers hold only within this search
        term, answer = root, None
        while True:
            try:
                needed = running[term].send(answer)  # type: ignore[arg-type]
            except StopIteration as finished:  # `term` has its answer, which goes to the search that asked for it
                answer = finished.value
                if term not in provisional:
                    known[term] = paid_for(answer)
                running.popitem()
                if not running:
                    return answer
                term = next(reversed(running))
                continue
            answer = known.get(needed)
            if answer is None and needed in running:
                provisional.update(itertools.takewhile(lambda inner: inner is not needed, reversed(running)))  # noqa: B023
                answer = NO_MATCH  # a short match does not pass through itself
            elif answer is None:
                running[needed] = self._search(needed)
                term = needed

    def _search(self, term: Term) -> Search:
        if term.nullable:
            return NO_TEXT
        if term.min_length > MAX_COMPLETION_BYTES:
            return TOO_LONG
        match term:
            case Cat():
                head = yield term.head
                if isinstance(head, Failure):
                    return Failure(head.limit)  # its dead ends are its own, and no reason to give up on others
                tail = yield term.tail
                return tail if isinstance(tail, Failure) else join(head, tail)
            case Words():
                return self._word(term)
            case Or():
                return (yield from self._shortest(term.parts))
            case Encoded():
                text = self.inside[term.encoding].search(term.text)
                closer = yield term.closer
                if isinstance(text, Text) and isinstance(closer, Text):
                    return join(text, closer)
                return closer if text else text
            case WithSubsets():
                return (yield from self._first(term))
            case Searched():
                return (yield from term.search(self))
            case Chars():
                return self._symbol(term.symbols)
            case Repeat():
                body = yield term.body
                return body if isinstance(body, Failure) else repeated(body, term.low)
        return self._explore(term)

    def _cost(self, completion: Text) -> int:
        return completion.length if self.encoding else completion.size

    def _shortest(self, options: tuple[Term, ...]) -> Search:
        best, failure = None, NO_MATCH
        for option in sorted(options, key=lambda option: option.min_length):
            if best and option.min_length >= self._cost(best):
                break
            found = yield option
            if isinstance(found, Failure):
                failure = failure.plus(found)
            elif not best or self._cost(found) < self._cost(best):
                best = found
        return best or failure

    def _first(self, term: WithSubsets) -> Search:
        failure = Failure(dead_ends=1)
        try:
            for subset in term.subsets():
                if failure.dead_ends > term.max_dead_ends:
                    return failure._replace(limit=f"{term.max_dead_ends} dead ends in one array or object")
                found = yield subset
                if isinstance(found, Text):
                    return found
                failure = failure.plus(found)
        except PastLimit as limit:
            return Failure(str(limit))
        return failure

    def _word(self, term: Words) -> Found:
        words = sorted(term.options, key=len)
        for _, equally_long in itertools.groupby(words, key=len):
            for word in sorted(equally_long):
                text = canonical_bytes(word, self.encoding) if self.encoding else word.encode("latin-1")
                if self.alphabet.issuperset(text):
                    return text_of(text, len(word))
        return NO_MATCH

    @memo
    def _symbol(self, symbols: Charset) -> Found:
        if self.encoding:
            completion = self.over_bytes.of(encode_character(symbols, self.encoding))
            return text_of(completion.text(), 1) if completion else NO_MATCH
        usable = (byte for byte in FILLER_ORDER if byte in self.alphabet and charset.contains(symbols, byte))
        return next((text_of(bytes([byte])) for byte in usable), NO_MATCH)

    def _explore(self, start: Term) -> Found:
        """A* over the DFA, for a term whose parts do not tell its answer."""
        # Ties go to the first text in filler order, which makes the search run straight ahead.
        order = itertools.count()
        queue: list[tuple[int, bytes, int, int, Term, Term, Text]] = [(0, b"", 0, 0, start, start, NO_TEXT)]
        came_by: dict[Term, tuple[Term, Text]] = {}
        while queue:
            _, ranks, _, steps, state, previous, symbol = heapq.heappop(queue)
            if state in came_by:
                continue
            came_by[state] = previous, symbol
            if state.nullable:
                return _path_to(state, start, came_by)
            if len(came_by) > MAX_SEARCH_STATES:
                return Failure(f"{MAX_SEARCH_STATES} states for one pattern, string or number")
            for symbols, target in transitions(state):
                if target not in came_by and isinstance(found := self._symbol(symbols), Text):
                    longer = ranks + found.data.translate(FILLER_RANK)
                    estimate = steps + 1 + target.min_length
                    heapq.heappush(queue, (estimate, longer, next(order), steps + 1, target, state, found))
        return NO_MATCH


def _path_to(state: Term, start: Term, came_by: dict[Term, tuple[Term, Text]]) -> Text:
    text = NO_TEXT
    while state is not start:
        state, symbol = came_by[state]
        text = join(symbol, text)
    return text


ANY_BYTES = Completer(frozenset(range(256)))  # serves every vocabulary that can write all bytes


def is_live(term: Term) -> bool:
    """Whether a match of a term over bytes is known."""
    return ANY_BYTES.of(term) is not None
