"""The core's parser, extended with flags, assertions, comments, Unicode categories and rarer escapes.

It reads two dialects. `Regex` means Python's `re` with `re.ASCII`. A schema's `pattern` means ECMA-262, but the
validators that will check the answer differ from it on the edges (is "é" a word character?). So a schema's
pattern is approximated: from below, by the texts that every validator accepts, or from above, by those that any does.

A Python type's pattern has one validator, whose classes are Unicode's. The flag `u` asks for those of `re`, and `w`
besides it for the wider words of Rust's engine, which take in marks such as Hindi's vowels.
"""

import enum
import itertools
import unicodedata

from minigen.automata import assertions
from minigen.automata.boolean import all_of, negate
from minigen.automata.unicode import category, rust_word, with_other_cases
from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.errors import ConstraintError
from minigen.core.memo import memo
from minigen.core.regex import SHORTHANDS, WORD, Parser
from minigen.core.terms import EPSILON, Term, any_of, cat, chars, repeat, sequence

MAX_PATTERN_LENGTH = 100_000
MAX_COPIES = 32
MAX_OPTIONAL_RUN = 256  # of parts in a row that may each be empty, whose derivatives cost its square

ASCII = charset.span(0, 127)
UNICODE_SPACE = charset.union(
    SHORTHANDS["s"], charset.of("\xa0\u1680\u2028\u2029\u202f\u205f\u3000"), charset.span(0x2000, 0x200A)
)
UNSUPPORTED_GROUPS = {"<=": "lookbehind", "<!": "lookbehind", "P=": "a backreference", ">": "an atomic group"}
UNSUPPORTED_GROUPS |= {"(": "a conditional group"}


class Approximation(enum.IntEnum):
    UNDER = -1
    EXACT = 0  # for a Python pattern, which has one reading
    OVER = 1


def parse_python(source: str) -> Term:
    """The texts for which `re.fullmatch(source, text, re.ASCII)` succeeds."""
    return assertions.whole_text(FullParser(source, Approximation.EXACT).parse(), WORD)


@memo
def parse_ecma(source: str, approximation: Approximation) -> Term:
    """The texts in which the pattern is found."""
    parser = FullParser(source, approximation)
    term = assertions.anywhere(parser.parse(), parser.word())
    if parser.has_boundary and "u" not in parser.flags:  # validators agree on word boundaries only in ASCII
        plain = repeat(chars(ASCII))
        return all_of(term, plain) if approximation is Approximation.UNDER else any_of(term, negate(plain))
    return term


class FullParser(Parser):
    def __init__(self, source: str, approximation: Approximation) -> None:
        super().__init__(source)
        self.ecma = approximation is not Approximation.EXACT
        self.approximation: int = approximation  # its sign flips under a negation
        self.copies = 1.0
        self.flags: set[str] = set()
        self.has_boundary = False

    def parse(self) -> Term:
        if len(self.source) > MAX_PATTERN_LENGTH:
            raise ConstraintError(f"the pattern has {len(self.source)} characters; the limit is {MAX_PATTERN_LENGTH}")
        while found := self.take(r"\(\?([aimsxuw]+)\)" if self.ecma else r"\(\?([aimsx]+)\)"):
            self.flags |= set(found[1])
        return super().parse()

    def word(self) -> Charset:
        if "w" in self.flags:
            return rust_word()
        return charset.union(category("L", "N"), WORD) if "u" in self.flags else WORD

    def skip_comments(self) -> None:
        if "x" in self.flags:
            self.take(r"(?:[ \t\n\r\f\v]|#[^\n]*|\(\?#[^)]*\))*")
        elif self.next_is("("):
            self.take(r"(?:\(\?#[^)]*\))*")

    def sequence(self) -> Term:
        start = self.at
        self.skip_comments()
        term = super().sequence()
        runs = itertools.groupby(part.nullable for part in sequence(term))
        if any(optional and len(list(run)) > MAX_OPTIONAL_RUN for optional, run in runs):
            raise self.error(f"more than {MAX_OPTIONAL_RUN} optional parts in a row; use a count instead", start)
        return term

    def repeated(self) -> Term:
        start = self.at
        if self.counts():
            raise self.error("nothing to repeat", start)
        term = self.atom()
        self.skip_comments()
        start = self.at
        if not (counts := self.counts()):
            return term
        if self.next_is("+"):
            raise self.error("a possessive repeat is not supported", start)
        if self.ecma and self.source.startswith("{,", start):
            raise self.error("a repeat needs its lower count in ECMA-262", start)
        self.skip_comments()
        low, high = counts
        if not assertions.has_assertion(term):
            return repeat(term, low, high)
        self.copies *= max(high, 1)  # such a term is written out, and nested repeats multiply
        if self.copies > MAX_COPIES:
            raise self.error("an anchor or lookahead inside a long repeat is not supported", start)
        return cat(*[term if copy < low else any_of(term, EPSILON) for copy in range(int(high))])

    def atom(self) -> Term:
        if self.next_is("("):
            return self.any_group()
        if self.next_is("."):
            self.at += 1
            breaks = "\n\r\u2028\u2029" if self.approximation == Approximation.UNDER and "u" not in self.flags else "\n"
            return chars(charset.complement(charset.of("" if "s" in self.flags else breaks)))
        if self.next_is("$^\\") and (found := self.take(r"[$^]|\\[AZzbB]")):
            return assertions.Assertion(self.anchor(found[0]))
        return super().atom()

    def anchor(self, sign: str) -> assertions.Rest:
        if sign in (r"\b", r"\B"):
            self.has_boundary = True
            return assertions.boundary(self.word(), is_there=sign == r"\b")
        if sign in "^$" and "m" in self.flags:
            return assertions.LINE_START if sign == "^" else assertions.LINE_END
        if sign == "$" and self.approximation != Approximation.UNDER:
            return assertions.LAST_LINE_END
        return assertions.TEXT_START if sign in ("^", r"\A") else assertions.TEXT_END

    def any_group(self) -> Term:
        start, flags, approximation = self.at, self.flags, self.approximation
        if refused := self.take(r"\(\?(<=|<!|P=|>|\()"):
            raise self.error(f"{UNSUPPORTED_GROUPS[refused[1]]} is not supported", start)
        opener = self.take(r"\((?!\?)|\(\?(?:([=!])|P?<[^>=!]+>|([aimsx]*)(?:-([imsx]+))?:)")
        if not opener:
            raise self.error("unknown group or flag (flags for the whole pattern go at its start)", start)
        look, flags_on, flags_off = opener.groups("")
        self.flags = (flags | set(flags_on)) - set(flags_off)
        self.approximation = -approximation if look == "!" else approximation
        body = self.group(start)
        self.flags, self.approximation = flags, approximation
        return assertions.lookahead(body, self.word(), positive=look == "=") if look else body

    def bracket_class(self) -> Charset:
        if self.ecma and (found := self.take(r"\[(\^?)\]")):  # in Python, that "]" would be a member
            return charset.ANY if found[1] else ()
        approximation = self.approximation
        self.approximation = -approximation if self.source.startswith("[^", self.at) else approximation
        symbols = super().bracket_class()
        self.approximation = approximation
        return symbols

    def between(self, first: int | Charset, last: int | Charset, start: int) -> Charset:
        if self.ecma and not (isinstance(first, int) and isinstance(last, int)):  # [\w-.] has three members
            return charset.union(self.as_set(first), charset.of("-"), self.as_set(last))
        return super().between(first, last, start)

    def member(self) -> int | Charset:
        start = self.at
        if not self.next_is("\\"):
            return super().member()
        if self.ecma and (found := self.take(r"\\([dswDSW])")):
            if found[1].islower():
                return self.shorthand(found[1], self.approximation)
            return charset.complement(self.shorthand(found[1].lower(), -self.approximation))
        if found := self.take(r"\\([pP])(?:\{(?:gc=|General_Category=)?([^}]+)\}|([A-Z]))"):
            name = found[2] or found[3]
            if not (symbols := category(name)):
                raise self.error(f"{name!r} is not a Unicode general category", start)
            return symbols if found[1] == "p" else charset.complement(symbols)
        if (code := self.rare_escape()) is not None:
            return code
        self.at = start
        if self.take(r"\\[1-9k]"):
            raise self.error("a backreference is not supported", start)
        return super().member()

    def rare_escape(self) -> int | None:
        if self.ecma and (found := self.take(r"(?i)\\u(d[89ab][\da-f]{2})\\u(d[c-f][\da-f]{2})")):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if self.ecma and (found := self.take(r"\\c([A-Za-z])")):
            return ord(found[1]) % 32
        if self.ecma and (found := self.take(r"\\u\{([\dA-Fa-f]{1,6})\}")):
            return int(found[1], 16) if int(found[1], 16) <= 0x10FFFF else None
        if found := self.take(r"\\(0[0-7]{0,2}|[1-3][0-7]{2})"):
            return int(found[1], 8)
        if found := self.take(r"\\N\{([^}]+)\}"):
            try:
                return ord(unicodedata.lookup(found[1]))
            except (KeyError, TypeError):
                return None
        return ord("\b") if self.take(r"\\b") else None  # outside a class, `atom` took it for a boundary

    def as_set(self, member: int | Charset) -> Charset:
        symbols = super().as_set(member)
        if "i" not in self.flags:
            return symbols
        if "u" in self.flags:
            return with_other_cases(symbols)
        letters = "".join(chr(code) for code in range(65, 123) if charset.contains(symbols, code))
        disputed = charset.complement(ASCII) if self.approximation == Approximation.OVER else ()
        return charset.union(symbols, charset.of(letters.swapcase()), disputed)

    def shorthand(self, letter: str, approximation: int) -> Charset:
        is_over = approximation == Approximation.OVER
        if letter == "s":
            return charset.union(UNICODE_SPACE, charset.of("\ufeff\x1c\x1d\x1e\x1f\x85" if is_over else ""))
        if "u" in self.flags:  # a validator with a later Unicode may know characters that are unassigned here
            return charset.union(category("Nd") if letter == "d" else self.word(), category("Cn") if is_over else ())
        if is_over:
            return category("Nd") if letter == "d" else category("L", "M", "N", "Pc")
        return SHORTHANDS[letter]
