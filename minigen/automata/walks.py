"""Which tokens a state lets through.

A state is a stack of lexemes, or a choice of stacks. The first lexeme walks all tokens, the second walks those that
ran past the first, and so on. Each walk is remembered, so a new state costs a few lookups.
"""

from collections.abc import Sequence

from minigen.automata.columns import branches
from minigen.automata.edges import first_bytes
from minigen.automata.endings import Endings, Searched
from minigen.automata.lazy import Lazy, expansion
from minigen.automata.lexemes import NO_WALK, Block, Lexemes, Walk, WideTrie
from minigen.automata.spelling import Spelled
from minigen.automata.trie import Trie
from minigen.core.memo import allowance, memo
from minigen.core.terms import EPSILON, Cat, Compound, Or, Repeat, Term, fronts, sequence


class Guarded(Searched):
    """A term with too many states to walk, as it remembers its text. A looser one is walked in its place."""

    def looser(self) -> Term:
        raise NotImplementedError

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
            walk = self.walk(term.looser(), trie)
            return walk._replace(suspects=walk.suspects | term.suspects(self, trie))
        if isinstance(term, Compound) or _may_recurse(term):
            return self._walk_stacks(term, trie)
        if isinstance(term, Spelled) and trie is self.lexemes.root and len(options := branches(term)) > 1:
            return self._walk_stacks(Or(*options), trie)
        return self.lexemes.walk(term, trie)

    def _walk_stacks(self, start: Term, trie: Trie) -> Walk:
        blocks: set[Block] = set()
        certain: list[Block] = []  # reached by a way that has no suspects
        exits: set[Trie] = set()
        suspects: set[int] = set()
        waiting = [(start, trie, False)]
        seen = set(waiting)
        for term, trie, was_suspect in waiting:
            for head, tail in _fronts(term):
                if not isinstance(trie, WideTrie) and first_bytes(head).isdisjoint(trie.children):
                    continue
                walk = self.walk(head, trie)
                if walk is NO_WALK or not self.endings.of(tail):
                    continue
                is_suspect = was_suspect or bool(walk.suspects)
                blocks |= walk.blocks
                suspects |= walk.suspects
                if not is_suspect:
                    certain += walk.blocks
                if tail.nullable:
                    exits.update(walk.exits)
                for following in walk.exits if tail is not EPSILON else ():
                    if (item := (tail, following, is_suspect)) not in seen:
                        seen.add(item)
                        waiting.append(item)
        if not blocks and not exits:
            return NO_WALK
        if suspects:
            suspects.difference_update(*[block.ids for block in certain])
        allowance.spend(200 + 40 * (len(blocks) + len(suspects)))
        return Walk(frozenset(blocks), tuple(exits), frozenset(suspects))


@memo
def _fronts(term: Term) -> list[tuple[Term, Term]]:
    """Like `fronts`, but a last part is opened here. Or each byte of a token might take one more recursion."""
    found = []
    for head, tail in fronts(term):
        if tail is not EPSILON or not _may_recurse(head):
            found.append((head, tail))
        elif isinstance(head, Repeat):
            found.append((head.body, head.one_fewer()))
        elif isinstance(head, Lazy):
            found += _fronts(expansion(head))
        else:
            found.append((head, tail))
    allowance.spend(70 * len(found))
    return found


@memo
def _may_recurse(term: Term) -> bool:
    """Whether a term may hold a stack of its own, and so is no lexeme."""
    match term:
        case Cat():
            return any(map(_may_recurse, sequence(term)))
        case Or():
            return any(map(_may_recurse, term.parts))
        case Repeat():
            return _may_recurse(term.body)
    return isinstance(term, Lazy | Guarded) and not isinstance(term, Spelled)
