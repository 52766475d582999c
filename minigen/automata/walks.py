"""Which tokens a state lets through.

A state is a stack of lexemes, or a choice of stacks. The first lexeme walks all tokens, the second walks those that
ran past the first, and so on. Each walk is remembered, so a new state costs a few lookups.
"""

from collections.abc import Sequence

from minigen.automata.columns import branches
from minigen.automata.edges import first_bytes
from minigen.automata.endings import Endings, Searched
from minigen.automata.lazy import Lazy, expansion
from minigen.automata.lexemes import NO_WALK, Block, Lexemes, Walk
from minigen.automata.parts import in_any_part
from minigen.automata.spelling import Spelled
from minigen.automata.trie import Trie
from minigen.core.memo import allowance, memo, meter, tabled
from minigen.core.terms import EPSILON, Cat, Compound, Or, Repeat, Term, any_of


class Guarded(Searched):
    """A term with too many states to walk, as it remembers its text. A looser one is walked in its place."""

    def looser(self) -> Term:
        raise NotImplementedError

    def plausible(self, trie: Trie, walker: "Walker") -> Trie:
        """The tokens, less any that are plainly ruled out. This only saves checking them."""
        return trie

    def suspects(self, walker: "Walker", trie: Trie) -> frozenset[int]:
        """The tokens that the looser term may wrongly allow."""
        raise NotImplementedError


class Walker:
    def __init__(self, texts: Sequence[bytes], endings: Endings) -> None:
        self.endings = endings
        self.lexemes = Lexemes(texts, endings)

    @memo
    def walk(self, term: Term, trie: Trie) -> Walk:
        if isinstance(term, Guarded):
            if not self.endings.of(term):
                return NO_WALK
            trie = term.plausible(trie, self)
            walk = self.walk(term.looser(), trie)
            return walk._replace(suspects=walk.suspects | term.suspects(self, trie))
        if isinstance(term, Compound) or _may_recurse(term):
            return self._walk_stacks(term, trie)
        if isinstance(term, Spelled) and trie is self.lexemes.root and len(options := branches(term)) > 1:
            return self._walk_stacks(Or(*options), trie)
        return self.lexemes.walk(term, trie)

    def _walk_stacks(self, start: Term, trie: Trie) -> Walk:
        """With a list of what is left to do, since a recursion could go one deeper for each byte of a token."""
        blocks, exits, suspects = set[Block](), set[Trie](), set[int]()
        certain: list[Block] = []  # those reached by a way that has no suspects
        waiting = [(start, trie, False)]
        seen = set(waiting)
        for term, trie, was_suspect in waiting:
            for head, tail in _splits(term):
                if type(trie) is Trie and _starts(head).isdisjoint(trie.children):
                    continue
                walk = self.walk(head, trie)
                if walk is NO_WALK or not self.endings.of(tail):
                    continue
                blocks |= walk.blocks
                suspects |= walk.suspects
                is_suspect = was_suspect or bool(walk.suspects)
                if not is_suspect:
                    certain += walk.blocks
                if tail.nullable:
                    exits.update(walk.exits)
                for following in walk.exits if tail is not EPSILON else ():
                    if (item := (tail, following, is_suspect)) not in seen:
                        seen.add(item)
                        waiting.append(item)
        meter.work(200 * len(waiting))
        if not blocks and not exits:
            return NO_WALK
        if suspects:
            suspects.difference_update(*[block.ids for block in certain])
        allowance.spend(300 + 40 * (len(blocks) + len(suspects)))
        return Walk(frozenset(blocks), tuple(exits), frozenset(suspects))


def _starts(head: Term) -> frozenset[int]:
    return first_bytes(head.looser() if isinstance(head, Guarded) else head)


def _splits(term: Term) -> list[tuple[Term, Term]]:
    """Like `fronts`, but it leaves every choice of heads whole, and opens a last part that may recurse."""
    if isinstance(term, Cat) and not term.head.nullable:
        return [(term.head, term.tail)]
    return _all_splits(term)


@tabled
def _all_splits(term: Term) -> list[tuple[Term, Term]]:
    found = []
    waiting, seen = [term], set[Term]([EPSILON])
    while waiting:
        if (term := waiting.pop()) in seen:
            continue
        seen.add(term)
        if isinstance(term, Or):
            waiting += term.parts
        elif isinstance(term, Cat):
            found.append((term.head, term.tail))
            waiting += [term.tail] if term.head.nullable else []
        elif isinstance(term, Repeat) and _may_recurse(term):
            found.append((term.body, term.one_fewer()))
        elif isinstance(term, Lazy) and _may_recurse(term):
            waiting.append(expansion(term))
        else:
            found.append((term, EPSILON))
    allowance.spend(100 * len(seen))
    tails: dict[Term, list[Term]] = {}
    for head, tail in found:
        tails.setdefault(head, []).append(tail)
    return [(head, any_of(*after)) for head, after in tails.items()]


@in_any_part
def _may_recurse(term: Term) -> bool:
    """Whether a term may hold a stack of its own, and so is no lexeme."""
    return isinstance(term, Lazy | Guarded) and not isinstance(term, Spelled)
