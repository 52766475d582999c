"""A way to finish from any state: the witness that it is no dead end, and the basis of token budgets.

`Endings.of(term)` finds a short text that matches, made only of bytes that the vocabulary can write. A state counts
as live only once such a text is known. So a search that hits its work limit narrows what is generated, and can
never let a dead end through. Answers are remembered; a new state usually costs a few lookups.
"""

import heapq
import itertools
from collections.abc import Generator

from minigen.automata import charset
from minigen.automata.cache import ENTRY_BYTES, allowance, memo
from minigen.automata.charset import Charset
from minigen.automata.distinct import Distinct
from minigen.automata.spelling import Spelled, Style, closer, spell
from minigen.automata.terms import (
    ANYTHING,
    EMPTY,
    And,
    Cat,
    Chars,
    Hinted,
    Not,
    Or,
    Repeat,
    Term,
    Words,
    any_of,
    as_length,
    derive,
    edges,
    first_sets,
    follow,
    parts_of,
    sequence,
)

MAX_SEARCH_STATES = 12_000  # for one string or number
MAX_SEARCH_TERMS = 80_000  # for the structure around them
MAX_DISTINCT_VALUES = 256  # that a schema demands; finding them takes quadratic time
MAX_ENDING_BYTES = 1 << 20

# Where any byte would do, the least surprising filler comes first.
FILLER_ORDER = bytes(dict.fromkeys(b"0123456789abcdefghijklmnopqrstuvwxyz" + bytes([*range(33, 256), *range(33)])))
FILLER_RANK = bytes(map(FILLER_ORDER.index, range(256)))


class Ending:
    """A text as a tree of pieces, so that the endings of successive states share their tails."""

    __slots__ = ("size", "first", "second")

    def __init__(self, size: int, first: "Ending | bytes", second: "Ending | bytes" = b"") -> None:
        self.size, self.first, self.second = size, first, second

    def text(self) -> bytes:
        text, stack = bytearray(), [self.second, self.first]
        while stack:
            piece = stack.pop()
            if isinstance(piece, bytes):
                text += piece
            else:
                stack += piece.second, piece.first
        return bytes(text)


FINISHED = Ending(0, b"")


def _leaf(text: bytes | None) -> Ending | None:
    return None if text is None else Ending(len(text), text)


def _join(first: Ending | None, second: Ending | None) -> Ending | None:
    if first is FINISHED or second is FINISHED:
        return first if second is FINISHED else second
    return Ending(first.size + second.size, first, second) if first and second else None


def _best(texts: list[bytes | None]) -> bytes | None:
    found = [text for text in texts if text is not None]
    return min(found, key=lambda text: (len(text), text.translate(FILLER_RANK)), default=None)


# A search yields each term whose ending it needs, and is sent that ending. `Endings._run` keeps the stack, since
# a schema can nest far deeper than Python can recurse.
Search = Generator[Term, Ending | None, Ending | None]


class Endings:
    def __init__(self, alphabet: frozenset[int]) -> None:
        self.alphabet = alphabet
        self.searches_lost = 0  # how many hit their limit, where None means "unknown" rather than "dead"
        self._known: dict[Term, Ending | None] = {}
        self._examples: dict[tuple[Term, Style | None], bytes | None] = {}
        allowance.watch(self)

    def clear(self) -> None:
        self._known, self._examples = {}, {}

    def of(self, term: Term) -> Ending | None:
        known = self._known
        if term in known:
            return known[term]
        if isinstance(term, Cat) and term.head in known and term.tail in known:  # the usual new state
            return _join(known[term.head], known[term.tail])
        # A term that needs its own ending is given last round's answer, until the answers stop improving.
        guesses: dict[Term, Ending | None] = {}
        while True:
            found, guessed = self._run(term, known, guesses)
            if all(found.get(cyclic) is guesses.get(cyclic) for cyclic in guessed):
                known.update(found)
                allowance.spend(ENTRY_BYTES * len(found))
                return found[term]
            guesses = found

    def _run(
        self, root: Term, known: dict[Term, Ending | None], guesses: dict[Term, Ending | None]
    ) -> tuple[dict[Term, Ending | None], set[Term]]:
        found: dict[Term, Ending | None] = {}
        guessed: set[Term] = set()
        running = {root: self._search(root)}  # in order, so also the stack
        term, answer = root, None
        while len(found) + len(running) < MAX_SEARCH_TERMS:
            try:
                needed = running[term].send(answer)
            except StopIteration as finished:
                old, new = guesses.get(term), finished.value
                answer = found[term] = old if old and (not new or old.size <= new.size) else new
                running.popitem()
                if not running:
                    return found, guessed
                term = next(reversed(running))
                continue
            if needed in known or needed in found:
                answer = known[needed] if needed in known else found[needed]
            elif needed in running:
                guessed.add(needed)
                answer = guesses.get(needed)
            else:
                running[needed] = self._search(needed)
                term, answer = needed, None
        self.searches_lost += 1
        return {root: guesses.get(root)}, set()

    def _search(self, term: Term) -> Search:
        if term.nullable:
            return FINISHED
        best = None
        if isinstance(term, Cat):
            head = yield term.head
            best = _join(head, (yield term.tail)) if head else None
        elif isinstance(term, Or):
            for part in sorted(term.parts, key=lambda part: part.min_length):
                if not best or part.min_length < best.size:
                    ending = yield part
                    best = ending if ending and (not best or ending.size < best.size) else best
        elif isinstance(term, Spelled):
            best = _join(_leaf(self.example(term.text, term.style)), (yield closer(term.style)))
        elif isinstance(term, Hinted):
            for attempt in term.attempts():
                if best := (yield attempt):
                    break
        elif isinstance(term, Distinct):
            best = yield from self._search_distinct(term)
        else:
            best = _leaf(self.example(term, None))
        return best

    def _search_distinct(self, term: Distinct) -> Search:
        """Finish the container first, then pick a value that neither the earlier nor those later ones use."""
        if not (rest := (yield term.sequel.after(None))):
            return None
        values = term.sequel.values_in(rest.text())
        if len(values.options if isinstance(values, Words) else parts_of(values, Or)) >= MAX_DISTINCT_VALUES:
            self.searches_lost += 1
            return None
        later = follow(values, term.text)
        if value := (yield from self._search_except(term.value, any_of(term.taken, later))):
            return _join(value, rest)
        if later is not EMPTY and (value := (yield from self._search_except(term.value, term.taken))):
            return _join(value, (yield term.sequel.after(term.text + value.text())))
        return None

    def _search_except(self, value: Term, taken: Term) -> Search:
        """A short match of `value` outside `taken`: leave the taken texts as cheaply as possible."""
        if not (ending := (yield value)):
            return None
        queue = [(ending.size, b"", ending, value, taken)]
        visited: set[tuple[Term, Term]] = set()
        while queue and len(visited) < MAX_SEARCH_STATES:
            _, path, ending, value, taken = heapq.heappop(queue)
            if (value, taken) in visited:
                continue
            visited.add((value, taken))
            if not follow(taken, ending.text()).nullable:
                return _join(_leaf(path), ending)
            for symbols in charset.partition(first_sets(value) | first_sets(taken)):
                byte = self.example(Chars(symbols), None)
                if byte and (rest := (yield derive(value, byte[0]))):
                    size = len(path) + 1 + rest.size
                    heapq.heappush(queue, (size, path + byte, rest, derive(value, byte[0]), derive(taken, byte[0])))
        return None

    def example(self, term: Term, style: Style | None) -> bytes | None:
        """A shortest match of a regular term: over characters spelled in `style`, or over bytes with None."""
        examples = self._examples
        if (term, style) not in examples:
            text = examples[term, style] = b"" if term.nullable else self._example(term, style)
            allowance.spend(ENTRY_BYTES + len(text or b""))
        return examples[term, style]

    def _example(self, term: Term, style: Style | None) -> bytes | None:
        if term.min_length > MAX_ENDING_BYTES:
            self.searches_lost += 1
            return None
        if isinstance(term, Chars):
            return self._symbol(term.symbols, style)
        if isinstance(term, Words):
            for word in sorted(term.options, key=lambda word: (len(word), word)):
                if style is None and self.alphabet.issuperset(word):
                    return bytes(word)
                if (text := _concatenate([self._symbol((symbol, symbol + 1), style) for symbol in word])) is not None:
                    return text
        if isinstance(term, Cat):
            return _concatenate([self.example(part, style) for part in sequence(term)])
        if isinstance(term, Or):
            return _best([self.example(part, style) for part in term.parts])
        if isinstance(term, Hinted):
            examples = (self.example(attempt, style) for attempt in term.attempts())
            return next((text for text in examples if text is not None), None)
        if isinstance(term, Repeat):
            body = self.example(term.body, style)
            return None if body is None else body * term.low
        return self._explore(term, style) if isinstance(term, And | Not) else None

    @memo
    def _symbol(self, symbols: Charset, style: Style | None) -> bytes | None:
        if style is None:
            usable = (byte for byte in FILLER_ORDER if byte in self.alphabet and charset.contains(symbols, byte))
            return next((bytes([byte]) for byte in usable), None)
        return self.example(spell(symbols, style), None)

    def _explore(self, term: Term, style: Style | None) -> bytes | None:
        """A* over the DFA, for intersections and complements, whose parts do not tell their answer."""
        if isinstance(term, And) and (limit := as_length(term.parts[-1])) and len(term.parts) == 2:
            # A length limit multiplies the states. Often the pattern's own answer settles the matter.
            text = self.example(term.parts[0], style)
            if text is None or (text.isascii() and b"\\" not in text and limit.low <= len(text) <= limit.high):
                return text
        # Ties go to the first text in filler order, which makes the search run straight ahead.
        queue: list[tuple[int, bytes, int, Term]] = [(0, b"", 0, term)]
        visited: set[Term] = set()
        order = itertools.count()
        while queue and len(visited) < MAX_SEARCH_STATES:
            _, ranks, _, state = heapq.heappop(queue)
            if state.nullable:
                return ranks.translate(FILLER_ORDER)
            if state in visited:
                continue
            visited.add(state)
            for symbols, target in edges(state):
                text = self._symbol(symbols, style)
                if text is not None and (target, style) in self._examples:
                    text, target = _concatenate([text, self.example(target, style)]), ANYTHING
                if text is not None and target not in visited:
                    longer = ranks + text.translate(FILLER_RANK)
                    heapq.heappush(queue, (len(longer) + target.min_length, longer, next(order), target))
        self.searches_lost += bool(queue)
        return None


def _concatenate(texts: list[bytes | None]) -> bytes | None:
    return None if None in texts else b"".join(text or b"" for text in texts)


ANY_BYTES = Endings(frozenset(range(256)))  # serves every vocabulary that can write all bytes
