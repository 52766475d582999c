"""Which tokens a state lets through.

A state is a stack of lexemes, or a choice of stacks. The first lexeme walks all tokens, the second walks those that
ran past the first, and so on. Each walk is remembered, so a new state costs a few lookups.
"""

from collections.abc import Sequence

from minigen.automata.boolean import alternatives
from minigen.automata.completions import Completer, Searched
from minigen.automata.encoding import Encoded, encoded
from minigen.automata.lazy import Lazy, expansion
from minigen.automata.parts import in_any_part
from minigen.core.memo import memo
from minigen.core.terms import EPSILON, Cat, Compound, Or, Repeat, Term, any_of
from minigen.masks.lexemes import NO_WALK, Block, Leftovers, Lexemes, Walk
from minigen.masks.trie import Trie, first_bytes


class Stateful(Searched):
    """A term with too many states to walk, as it remembers its text. A superset is walked in its place."""

    def superset(self) -> Term:
        raise NotImplementedError

    def context_dependent_tokens(self, walker: "Walker", trie: Trie, for_budget: bool) -> frozenset[int]:
        """Those that the superset may wrongly allow or, `for_budget`, give a wrong completion."""
        raise NotImplementedError


class Walker:
    def __init__(self, texts: Sequence[bytes], completer: Completer) -> None:
        self.completer = completer
        self.lexemes = Lexemes(texts, completer)

    @memo
    def walk(self, term: Term, trie: Trie, for_budget: bool = False) -> Walk:
        if isinstance(term, Stateful):
            if not self.completer.of(term):
                return NO_WALK
            walk = self.walk(term.superset(), trie, for_budget)
            return walk._replace(
                context_dependent=walk.context_dependent | term.context_dependent_tokens(self, trie, for_budget)
            )
        if isinstance(term, Compound) or _may_recurse(term):
            return self._walk_stacks(term, trie, for_budget)
        if isinstance(term, Encoded) and trie is self.lexemes.root and len(texts := alternatives(term.text)) > 1:
            # A choice's mask is the union of its options' masks. Kept whole, `.*a.{30}` would be new at every token.
            return self._walk_stacks(any_of(*[encoded(text, term.encoding) for text in texts]), trie, for_budget)
        return self.lexemes.walk(term, trie)

    def _walk_stacks(self, start: Term, trie: Trie, for_budget: bool) -> Walk:
        """With a list of what is left to do, since a recursion could go one deeper for each byte of a token."""
        blocks, leftovers, context_dependent = set[Block](), set[Leftovers](), set[int]()
        longest_completion = 0.0
        waiting: list[tuple[Term, Leftovers]] = [(start, trie)]
        seen = set(waiting)
        for term, tokens in waiting:
            for head, tail in _splits(term):
                if not (unread := tokens.going_on_with(_starts(head))):
                    continue
                walk = self.walk(head, unread, for_budget)
                if walk is NO_WALK or not (rest := self.completer.of(tail)):
                    continue
                blocks |= walk.blocks
                longest_completion = max(longest_completion, walk.longest_completion + rest.size)
                context_dependent |= walk.context_dependent
                if tail.nullable:
                    leftovers.update(walk.leftovers)
                for following in walk.leftovers if tail is not EPSILON else ():
                    if (tail, following) not in seen:
                        seen.add((tail, following))
                        waiting.append((tail, following))
        if not blocks and not leftovers:
            return NO_WALK
        return Walk(frozenset(blocks), tuple(leftovers), frozenset(context_dependent), longest_completion)


def _starts(head: Term) -> frozenset[int]:
    return first_bytes(head.superset() if isinstance(head, Stateful) else head)


@memo
def _splits(term: Term) -> list[tuple[Term, Term]]:
    """Like `linear_form`, but it leaves every choice of heads whole, and opens a last part that may recurse."""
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
    tails: dict[Term, list[Term]] = {}
    for head, tail in found:
        tails.setdefault(head, []).append(tail)
    return [(head, any_of(*after)) for head, after in tails.items()]


@in_any_part
def _may_recurse(term: Term) -> bool:
    """Whether a term may hold a stack of its own, and so is no lexeme."""
    return isinstance(term, Lazy | Stateful) and not isinstance(term, Encoded)
