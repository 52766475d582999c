"""From a grammar's rules to one term over bytes.

A recursive rule is a lazy term. Its derivative leaves what must follow it on the chain of `Cat`s, which is thereby
a parser's stack. Where the grammar is ambiguous the state is a choice of stacks, which share their tops and their
bottoms. Whatever needs no recursion is kept over characters in one piece, since masks are made piece by piece.
"""

import collections
import contextlib
import graphlib
import itertools
import math

from minigen.automata.encoding import Encoding, encoded
from minigen.automata.gbnf import Definition, Name, parse_gbnf, rule_error
from minigen.automata.lazy import Lazy
from minigen.automata.parts import in_any_part, parts_of, with_parts
from minigen.core import utf8
from minigen.core.errors import ConstraintError
from minigen.core.memo import memo
from minigen.core.terms import Cat, Chars, Or, Repeat, Term, Words, sequence

MAX_LEADING_DEPTH = 100  # rules and groups that open before one character, which a derivative recurses through
MAX_SIZE = 2**40  # stands for any larger size, which repeats of repeats soon reach
MAX_INLINE_SIZE = 2000
MAX_INLINE_DEPTH = 12


def grammar_term(source: str) -> Term:
    return Rules(parse_gbnf(source)).over_bytes(Name("root"))


class Rule(Lazy):
    def __init__(self, rules: "Rules", name: str) -> None:
        self.rules, self.name = rules, name
        self.min_length = int(rules.shortest[name])
        self.nullable = self.min_length == 0

    def expand(self) -> Term:
        return self.rules.over_bytes(self.rules.definitions[self.name].body)

    def __str__(self) -> str:
        return f"<{self.name}>"


class Rules:
    def __init__(self, definitions: dict[str, Definition]) -> None:
        self.definitions = definitions
        if "root" not in definitions:
            raise ConstraintError("the grammar has no rule 'root', where it must start")
        for name, definition in definitions.items():
            for used, line in definition.uses.items():
                if used not in definitions:
                    raise rule_error(f"rule {used!r:.60} is not defined", name, line)
        self.shortest: dict[str, float] = dict.fromkeys(definitions, math.inf)  # in bytes
        self._find_shortest()
        self._check_leading_rules()
        self._check_ends()
        self._inlined: dict[str, Term] = {}
        self._inline_small_rules()

    def over_bytes(self, body: Term) -> Term:
        return self._spell(self._with_inlined(body))

    def _error(self, problem: str, name: str) -> ConstraintError:
        return rule_error(problem, name, self.definitions[name].line)

    def _find_shortest(self) -> None:
        """A fixpoint: whenever a rule turns out shorter than was known, look again at the rules that use it."""
        users = collections.defaultdict(list)
        for name, definition in self.definitions.items():
            for used in definition.uses:
                users[used].append(name)
        waiting = collections.OrderedDict.fromkeys(reversed(self.definitions))
        while waiting:
            name, _ = waiting.popitem(last=False)
            size = _capped(self._size(self.definitions[name].body))
            if size < self.shortest[name]:
                self.shortest[name] = size
                waiting.update(dict.fromkeys(users[name]))

    def _check_ends(self) -> None:
        endless = {name: None for name, size in self.shortest.items() if size == math.inf}
        name = next(iter(endless), None)
        while name is not None:  # a rule that only uses an endless one is not to blame
            del endless[name]
            culprit, name = name, next((used for used in self.definitions[name].uses if used in endless), None)
            if name is None:
                raise self._error("this rule can never end", culprit)

    def _size(self, term: Term) -> float:
        match term:
            case Name():
                return self.shortest[term.name]
            case Chars():
                return utf8.one_character(term.symbols).min_length
            case Words():
                return min(len(word.encode()) for word in term.options)
            case Repeat():
                return _capped(term.low * self._size(term.body)) if term.low else 0
            case Cat():
                return sum(map(self._size, sequence(term)))
            case Or():
                return min(map(self._size, term.parts))
        return math.inf

    def _check_leading_rules(self) -> None:
        """A derivative opens each rule that a text may start with, so that must come to an end, and soon."""
        leading = {name: self._leading(definition.body, 1) for name, definition in self.definitions.items()}
        try:
            order = list(graphlib.TopologicalSorter(leading).static_order())
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            raise self._error(f"left recursion ({' -> '.join(cycle):.200}) is not supported", cycle[0]) from None
        depths: dict[str, int] = {}
        for name in order:
            depths[name] = max([depth + depths[used] for used, depth in leading[name].items()], default=0)
            if depths[name] > MAX_LEADING_DEPTH:
                raise self._error(f"more than {MAX_LEADING_DEPTH} rules and groups open before one character", name)

    def _leading(self, term: Term, depth: int) -> dict[str, int]:
        """The rules that a match may start with, each with how deeply it is nested."""
        if isinstance(term, Name):
            return {term.name: depth}
        found: dict[str, int] = {}
        for part in parts_of(term):
            for name, nested in self._leading(part, depth + 1).items():
                found[name] = max(nested, found.get(name, 0))
            if isinstance(term, Cat) and self._size(part) > 0:
                break
        return found

    def _inline_small_rules(self) -> None:
        sorter = graphlib.TopologicalSorter({name: definition.uses for name, definition in self.definitions.items()})
        with contextlib.suppress(graphlib.CycleError):  # the rules that reach no cycle are still handed out
            sorter.prepare()
        sizes: dict[str, int] = {}
        while ready := sorter.get_ready():
            for name in ready:
                body, _, size, uses = self.definitions[name]
                sizes[name] = size + sum(sizes[used] for used in uses)
                term = self._with_inlined(body)
                is_small = max(sizes[name], len(sequence(term))) <= MAX_INLINE_SIZE
                if is_small and _depth(term) <= MAX_INLINE_DEPTH:
                    self._inlined[name] = term
                    sorter.done(name)

    def _with_inlined(self, term: Term) -> Term:
        if isinstance(term, Name):
            return self._inlined.get(term.name, term)
        return with_parts(term, [self._with_inlined(part) for part in parts_of(term)]) if _has_names(term) else term

    def _spell(self, term: Term) -> Term:
        if not _has_names(term):
            return encoded(term, Encoding.UTF8)
        if isinstance(term, Name):
            return Rule(self, term.name)
        parts: list[Term] = []
        for has_names, run in itertools.groupby(parts_of(term), _has_names):
            alike = list(run)
            parts += alike if has_names else [with_parts(term, alike)]
        return with_parts(term, [self._spell(part) for part in parts])


def _capped(size: float) -> float:
    return min(size, MAX_SIZE) if size < math.inf else size


@in_any_part
def _has_names(term: Term) -> bool:
    return isinstance(term, Name)


@memo
def _depth(term: Term) -> int:
    return 1 + max(map(_depth, parts_of(term)), default=0)
