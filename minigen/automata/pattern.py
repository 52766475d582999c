"""The regular expression parser: recursive descent, straight to terms over characters, in linear time.

It reads two dialects. `Regex` means Python's `re` with `re.ASCII`. A schema's `pattern` means ECMA-262, but the
validators that will check the answer differ from it on the edges (is "é" a word character?). So a schema's
pattern can be read with a lean: to the texts that match under every reading, or under any.
"""

import enum
import itertools
import math
import re
import unicodedata

from minigen.automata import assertions, charset
from minigen.automata.assertions import Piece
from minigen.automata.cache import memo
from minigen.automata.charset import Charset
from minigen.automata.terms import EPSILON, Term, all_of, any_of, chars, negate, repeat, sequence
from minigen.errors import ConstraintError

MAX_PATTERN_LENGTH = 100_000
MAX_GROUP_DEPTH = 50
MAX_COUNT = 2**32
MAX_COPIES = 32
MAX_OPTIONAL_RUN = 256  # of parts in a row that may each be empty, whose derivatives cost its square

ASCII = charset.span(0, 127)
ASCII_SPACE = charset.of(" \t\n\r\f\v")
UNICODE_SPACE = charset.union(
    ASCII_SPACE, charset.of("\xa0\u1680\u2028\u2029\u202f\u205f\u3000"), charset.span(0x2000, 0x200A)
)
CONTROL_ESCAPES = dict(zip("afnrtvb", "\a\f\n\r\t\v\b"))
CATEGORY_NAMES = {"Letter": "L", "Mark": "M", "Number": "N", "Punctuation": "P", "Symbol": "S", "Separator": "Z"}
CATEGORY_NAMES |= {"Uppercase_Letter": "Lu", "Lowercase_Letter": "Ll", "Decimal_Number": "Nd", "digit": "Nd"}
UNSUPPORTED_GROUPS = {"<=": "lookbehind", "<!": "lookbehind", "P=": "a backreference", ">": "an atomic group"}
UNSUPPORTED_GROUPS |= {"(": "a conditional group"}


class Lean(enum.IntEnum):
    SURELY = -1
    EXACTLY = 0  # for a Python pattern, which has one reading
    POSSIBLY = 1


def parse_python(source: str) -> Term:
    """The texts for which `re.fullmatch(source, text, re.ASCII)` succeeds."""
    return assertions.whole_text(_Parser(source, ecma=False, lean=Lean.EXACTLY).parse())


@memo
def parse_ecma(source: str, lean: Lean) -> Term:
    """The texts in which the pattern is found."""
    parser = _Parser(source, ecma=True, lean=lean)
    term = assertions.anywhere(parser.parse())
    if parser.has_boundary:  # the readings agree on word boundaries only in ASCII
        plain = repeat(chars(ASCII))
        return all_of(term, plain) if lean is Lean.SURELY else any_of(term, negate(plain))
    return term


class _Parser:
    """One method for each level of the grammar. `re` serves only to cut the source into lexemes."""

    def __init__(self, source: str, ecma: bool, lean: int) -> None:
        self.source, self.ecma, self.lean = source, ecma, lean
        self.at = 0
        self.depth = 0
        self.copies = 1.0
        self.flags: set[str] = set()
        self.has_boundary = False

    def parse(self) -> Piece:
        if len(self.source) > MAX_PATTERN_LENGTH:
            raise ConstraintError(f"the pattern has {len(self.source)} characters; the limit is {MAX_PATTERN_LENGTH}")
        while found := self.take(r"\(\?([aimsx]+)\)"):
            self.flags |= set(found[1])
        piece = self.alternation()
        if self.at < len(self.source):
            raise self.error("unmatched ')'", self.at)
        return piece

    def take(self, lexeme: str) -> re.Match[str] | None:
        found = re.compile(lexeme, re.ASCII).match(self.source, self.at)
        if found:
            self.at = found.end()
        return found

    def next_is(self, characters: str) -> bool:
        return self.at < len(self.source) and self.source[self.at] in characters

    def error(self, problem: str, at: int) -> ConstraintError:
        shown = self.source if len(self.source) <= 80 else self.source[:77] + "..."
        return ConstraintError(f"{problem} at column {at + 1} of pattern {shown!r}")

    def skip_comments(self) -> None:
        self.take(r"(?:[ \t\n\r\f\v]|#[^\n]*|\(\?#[^)]*\))*" if "x" in self.flags else r"(?:\(\?#[^)]*\))*")

    def alternation(self) -> Piece:
        options = [self.sequence()]
        while self.take(r"\|"):
            options.append(self.sequence())
        return assertions.either(options)

    def sequence(self) -> Piece:
        start, pieces = self.at, []
        self.skip_comments()
        while self.at < len(self.source) and not self.next_is("|)"):
            pieces.append(self.repeated())
        optional = (part.nullable for piece in pieces if isinstance(piece, Term) for part in sequence(piece))
        if any(sum(run) > MAX_OPTIONAL_RUN for _, run in itertools.groupby(optional)):
            raise self.error(f"more than {MAX_OPTIONAL_RUN} optional parts in a row; use a count instead", start)
        return assertions.in_sequence(pieces)

    def repeated(self) -> Piece:
        start = self.at
        if self.counts():
            raise self.error("nothing to repeat", start)
        piece = self.atom()
        self.skip_comments()
        start = self.at
        if not (counts := self.counts()):
            return piece
        if self.take(r"\+"):
            raise self.error("a possessive repeat is not supported", start)
        self.take(r"\?")  # a lazy repeat matches the same texts
        self.skip_comments()
        low, high = counts
        if isinstance(piece, Term):
            return repeat(piece, low, high)
        self.copies *= max(high, 1)  # such a piece is written out, and nested repeats multiply
        if self.copies > MAX_COPIES:
            raise self.error("an anchor or lookahead inside a long repeat is not supported", start)
        optional = assertions.either([piece, EPSILON])
        return assertions.in_sequence([piece if copy < low else optional for copy in range(int(high))])

    def counts(self) -> tuple[int, float] | None:
        start = self.at
        if not self.next_is("*+?{") or not (found := self.take(r"[*+?]|\{(?=[\d,])(\d*)(,?)(\d*)\}")):
            return None
        if len(found[0]) == 1:
            return {"*": (0, math.inf), "+": (1, math.inf), "?": (0, 1)}[found[0]]
        if self.ecma and not found[1]:
            raise self.error("a repeat needs its lower count in ECMA-262", start)
        if max(float(found[1] or 0), float(found[3] or 0)) >= MAX_COUNT:
            raise self.error("a repeat's count is too large", start)
        low = int(found[1] or 0)
        high = int(found[3]) if found[3] else math.inf if found[2] else low
        if low > high:
            raise self.error("a repeat's lower count exceeds its upper count", start)
        return low, high

    def atom(self) -> Piece:
        if self.next_is("("):
            return self.group()
        if self.next_is("["):
            return chars(self.bracket_class())
        if self.next_is("."):
            self.at += 1
            breaks = "\n\r\u2028\u2029" if self.ecma and self.lean != Lean.POSSIBLY else "\n"
            return chars(charset.complement(charset.of("" if "s" in self.flags else breaks)))
        if found := self.take(r"[$^]|\\[AZzbB]"):
            return assertions.require(self.anchor(found[0]))
        member = self.member()
        return chars(self.fold_case(charset.span(member, member)) if isinstance(member, int) else member)

    def anchor(self, lexeme: str) -> assertions.Rest:
        if lexeme in (r"\b", r"\B"):
            self.has_boundary = True
            return assertions.BOUNDARY if lexeme == r"\b" else assertions.NO_BOUNDARY
        if lexeme in "^$" and "m" in self.flags:
            return assertions.LINE_START if lexeme == "^" else assertions.LINE_END
        if lexeme == "$" and (not self.ecma or self.lean == Lean.POSSIBLY):
            return assertions.LAST_LINE_END
        return assertions.TEXT_START if lexeme in ("^", r"\A") else assertions.TEXT_END

    def group(self) -> Piece:
        start, flags, lean = self.at, self.flags, self.lean
        if refused := self.take(r"\(\?(<=|<!|P=|>|\()"):
            raise self.error(f"{UNSUPPORTED_GROUPS[refused[1]]} is not supported", start)
        opener = self.take(r"\((?!\?)|\(\?(?:([=!])|P?<[^>=!]+>|([aimsx]*)(?:-([imsx]+))?:)")
        if not opener:
            raise self.error("unknown group or flag (flags for the whole pattern go at its start)", start)
        if self.depth == MAX_GROUP_DEPTH:
            raise self.error(f"groups nest more than {MAX_GROUP_DEPTH} deep", start)
        self.flags = (flags | set(opener[2] or "")) - set(opener[3] or "")
        self.lean = -lean if opener[1] == "!" else lean
        self.depth += 1
        body = self.alternation()
        self.flags, self.lean, self.depth = flags, lean, self.depth - 1
        if not self.take(r"\)"):
            raise self.error("unclosed '('", start)
        return assertions.lookahead(body, opener[1] == "=") if opener[1] else body

    def bracket_class(self) -> Charset:
        start, lean = self.at, self.lean
        self.at += 1
        negated = self.take(r"\^")
        self.lean = -lean if negated else lean
        members: list[Charset] = []
        while not ((members or self.ecma) and self.take(r"\]")):  # in Python, a first "]" is a member
            if self.at == len(self.source):
                raise self.error("unclosed '['", start)
            members.append(self.class_range())
        symbols = self.fold_case(charset.union(*members))
        self.lean = lean
        return charset.complement(symbols) if negated else symbols

    def class_range(self) -> Charset:
        start = self.at
        ends = [self.member()]
        if self.take(r"-(?=[^\]])"):
            first, last = ends[0], self.member()
            if isinstance(first, int) and isinstance(last, int) and first <= last:
                return charset.span(first, last)
            if not self.ecma or (isinstance(first, int) and isinstance(last, int)):
                raise self.error("bad character range", start)
            ends += [ord("-"), last]  # ECMA-262 reads [\w-.] as three members
        return charset.union(*(charset.span(end, end) if isinstance(end, int) else end for end in ends))

    def member(self) -> int | Charset:
        """One character, or the set that an escape such as \\d names."""
        start = self.at
        if not self.next_is("\\"):
            self.at += 1
            return ord(self.source[start])
        if found := self.take(r"\\([dswDSW])"):
            if found[1].islower():
                return self.shorthand(found[1], self.lean)
            return charset.complement(self.shorthand(found[1].lower(), -self.lean))
        if found := self.take(r"\\([pP])(?:\{(?:gc=|General_Category=)?([^}]+)\}|([A-Z]))"):
            name = found[2] or found[3]
            if not (symbols := charset.category(CATEGORY_NAMES.get(name, name))):
                raise self.error(f"{name!r} is not a Unicode general category", start)
            return symbols if found[1] == "p" else charset.complement(symbols)
        code = self.escaped_character()
        if code is None or code > 0x10FFFF:
            backreference = self.take(r"\\[1-9k]")
            raise self.error("a backreference is not supported" if backreference else "bad escape", start)
        return code

    def escaped_character(self) -> int | None:
        if self.ecma and (found := self.take(r"(?i)\\u(d[89ab][\da-f]{2})\\u(d[c-f][\da-f]{2})")):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if self.ecma and (found := self.take(r"\\c([A-Za-z])|\\u\{([\dA-Fa-f]{1,6})\}")):
            return ord(found[1]) % 32 if found[1] else int(found[2], 16)
        if found := self.take(r"\\(?:x[\dA-Fa-f]{2}|u[\dA-Fa-f]{4}|U[\dA-Fa-f]{8})"):
            return int(found[0][2:], 16)
        if found := self.take(r"\\(0[0-7]{0,2}|[1-3][0-7]{2})"):
            return int(found[1], 8)
        if found := self.take(r"\\N\{([^}]+)\}"):
            try:
                return ord(unicodedata.lookup(found[1]))
            except (KeyError, TypeError):
                return None
        found = self.take(r"\\([afnrtvb]|[^A-Za-z0-9])")
        return ord(CONTROL_ESCAPES.get(found[1], found[1])) if found else None

    def shorthand(self, letter: str, lean: int) -> Charset:
        if letter == "s":
            disputed = "\ufeff\x1c\x1d\x1e\x1f\x85" if lean == Lean.POSSIBLY else ""
            return charset.union(UNICODE_SPACE, charset.of(disputed)) if self.ecma else ASCII_SPACE
        if lean == Lean.POSSIBLY:
            return charset.category("Nd") if letter == "d" else charset.category("L", "M", "N", "Pc")
        return charset.span(48, 57) if letter == "d" else assertions.WORD

    def fold_case(self, symbols: Charset) -> Charset:
        if "i" in self.flags:
            letters = "".join(chr(code) for code in range(65, 123) if charset.contains(symbols, code))
            disputed = charset.complement(ASCII) if self.lean == Lean.POSSIBLY else ()
            symbols = charset.union(symbols, charset.of(letters.swapcase()), disputed)
        return charset.intersection(symbols, charset.ANY) if symbols and symbols[-1] > 0xD800 else symbols
