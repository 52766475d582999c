"""Unicode's general categories, as `\\p{...}` names them, and its letter cases."""

import functools
import itertools
import re
import unicodedata

from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.memo import memo

BLOCK = 0x1000

# Each name in PropertyValueAliases.txt, with its short form. "L" stands for "Lu", "Ll" and so on.
ALIASES = """
    Letter=L Cased_Letter=Lu,Ll,Lt LC=Lu,Ll,Lt Uppercase_Letter=Lu Lowercase_Letter=Ll Titlecase_Letter=Lt
    Modifier_Letter=Lm Other_Letter=Lo Mark=M Combining_Mark=M Nonspacing_Mark=Mn Spacing_Mark=Mc Enclosing_Mark=Me
    Number=N Decimal_Number=Nd digit=Nd Letter_Number=Nl Other_Number=No Punctuation=P punct=P
    Connector_Punctuation=Pc Dash_Punctuation=Pd Open_Punctuation=Ps Close_Punctuation=Pe Initial_Punctuation=Pi
    Final_Punctuation=Pf Other_Punctuation=Po Symbol=S Math_Symbol=Sm Currency_Symbol=Sc Modifier_Symbol=Sk
    Other_Symbol=So Separator=Z Space_Separator=Zs Line_Separator=Zl Paragraph_Separator=Zp Other=C Control=Cc
    cntrl=Cc Format=Cf Surrogate=Cs Private_Use=Co Unassigned=Cn
"""


def _loosely(name: str) -> str:
    """Unicode compares names without their case, spaces, hyphens and underscores."""
    return re.sub("[ _-]", "", name).lower()


SHORT_NAMES = {_loosely(name): short.split(",") for name, short in re.findall(r"(\S+)=(\S+)", ALIASES)}


@memo
def category(*names: str) -> Charset:
    """The characters in these categories. A name that is no category has none."""
    prefixes = tuple(short for name in names for short in SHORT_NAMES.get(_loosely(name), [name]))
    return charset.union(*(symbols for name, symbols in _categories().items() if name.startswith(prefixes)))


@functools.cache
def rust_word() -> Charset:
    """The word characters of Unicode's standard for regular expressions, which has two joiners among them."""
    return charset.union(category("L", "M", "Nd", "Nl", "Pc"), charset.of("\u200c\u200d"))


@memo
def with_other_cases(symbols: Charset) -> Charset:
    groups = (group for group in _cases() if any(charset.contains(symbols, ord(letter)) for letter in group))
    return charset.union(symbols, charset.of("".join(groups)))


@functools.cache
def _cases() -> list[str]:
    """The letters that differ only in case, such as "Σςσ"."""
    letters = [chr(code) for start, stop in charset.ranges(category("LC")) for code in range(start, stop)]
    return ["".join(group) for _, group in itertools.groupby(sorted(letters, key=str.casefold), str.casefold)]


@functools.cache
def _categories() -> dict[str, Charset]:
    found: dict[str, list[int]] = {}
    for start in range(0, 0x110000, BLOCK):
        for name, run in itertools.groupby(map(unicodedata.category, map(chr, range(start, start + BLOCK)))):
            stop = start + len(list(run))
            found.setdefault(name, []).extend((start, stop))
            start = stop
    return {name: tuple(boundaries) for name, boundaries in found.items()}
