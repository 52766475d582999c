"""Numbers as people write them: in digits, in English words, and in Unicode's numerals, such as ½ and 万.

A text is cut into parts, and parts that belong together form a group: "two", "hundred" and "five", or "2.5" and
"million". A group, with the sign and the currency around it, is one mention. The cost is linear in the text.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from minigen.extract.chunks import Span

UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
UNITS += " seventeen eighteen nineteen"
ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth"
ORDINALS += " fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
SCALES = {"dozen": 12, "hundred": 100, "thousand": 1e3, "lakh": 1e5, "million": 1e6, "crore": 1e7, "billion": 1e9}
SCALES |= {"trillion": 1e12}
WORDS: dict[str, float] = {word: value for value, word in enumerate(UNITS.split())}
WORDS |= {word: value for value, word in enumerate(ORDINALS.split(), 1)}
WORDS |= {word: 10 * value for value, word in enumerate(TENS.split(), 2)}
WORDS |= {"thirtieth": 30, "half": 0.5, "quarter": 0.25} | SCALES
# Scales that count only right after digits. Most European languages share the stems of "million" and "milliard".
SUFFIXES = {
    "k|tausend|тыс\\w*": 10**3,
    "mm?|mn|mio|mln|млн|миллион\\w*|mill(?:[oó]n\\w*|ionen)|mil[hijy]+[ãõo]\\w+": 10**6,
    "bn?|mrd|mld|млрд|миллиард\\w*|mill?[ijy]ar\\w*|bilh[ãõ]\\w+": 10**9,
    "tn": 10**12,
}
SURE_SUFFIX = 3  # letters. A shorter one may also be metres or a seat's letter, unless the number is money.
MAX_PARTS = 32  # of one number. The longest below a trillion has 19 words.
WHOLE_FRACTIONS = (2, 3, 4, 8, 16)  # denominators. With another, as in 4/5 or 120/80, each side may be a number too.

_CHARACTERS = list(map(chr, range(0x10000)))
_NUMERALS = "".join(each for each in _CHARACTERS if each.isnumeric() and not each.isdigit())
_CODES = "USD|EUR|GBP|JPY|CHF|CAD|AUD|CNY|INR|SEK|NOK|DKK|PLN|Rs"
_SYMBOLS = "".join(each for each in _CHARACTERS if unicodedata.category(each) == "Sc")
LETTER = rf"[^\W\d_{_NUMERALS}]"
CURRENCY = rf"(?:[A-Za-z]{{0,3}}[{_SYMBOLS}]|(?<![A-Z]{{2}})(?:{_CODES})(?![A-Za-z])\.?)"
PART = re.compile(
    rf"""(?P<digits>
        (?<![/\d])(?:(?P<whole>\d{{1,3}})[-\ ](?=\d/))?(?P<above>\d{{1,3}})[/⁄](?P<below>[1-9]\d{{0,2}})(?![.,/]?\d)
      | \d{{1,3}}(?:[ '’\u00a0\u202f\u2009]\d{{3}}(?!\d))+(?:[.,]\d+)?     # 1 200 000
      | (?<![\w.])\.\d+(?![.,]?\d)                                        # .5
      | \d+(?:[.,]\d+)*                                                   # 1,249.50
    )(?P<exponent>[eE][-+]?\d\d?\b)?(?:(?:st|nd|rd|th)\b)?
    (?:\s?(?P<suffix>(?i:{"|".join(SUFFIXES)}))(?=(?:{_CODES})?(?!{LETTER}|\d)))?
    | (?<!{LETTER})(?P<word>(?ai:{"|".join(WORDS)}))(?P<plural>s)?(?!{LETTER})
    | (?P<numeral>[{_NUMERALS}])""",
    re.VERBOSE,
)
BETWEEN_PARTS = re.compile(r"[-\s]{0,3}(?P<and>and\s)?(?:an?\s|of\sa\s)?", re.IGNORECASE)
BETWEEN_ENDS = re.compile(rf" ?(?:[-–]|to|and) ?{CURRENCY}?")  # of a range
# A dash after a letter or a digit is a hyphen. One with a space after it may be a minus or a bullet. The currency
# before a range, as in "$150-250k", is that of both ends.
BEFORE = re.compile(
    rf"(?:(?P<bracket>\()|(?P<minus>(?<![A-Za-zÀ-ž\d)%°.-])[-−–](?P<gap> )?|\b(?i:minus|negative) |[負负]|マイナス)"
    rf"|\b(?P<less>menos?|moins) )?"
    rf"(?P<money>{CURRENCY} ?(?:(?P<inner_minus>[-−–])|[\d.,]+[A-Za-z]? ?(?:[-–]|to) ?)?)?\Z"
)
AFTER = re.compile(rf"(?P<trailing>-(?![\w-]| ?[a-z\d{_SYMBOLS}]))?(?P<money> ?{CURRENCY})?(?P<bracket>\))?")
IN_A_ROW_OF_CELLS = re.compile(r"(?<=[^\s\d],)|[\d.,]+,[^\W\d]")  # a comma beside it has no space after it


class Mention(NamedTuple):
    """Words that state a number, a date or a time."""

    span: Span
    candidates: list[Any]  # what they may mean: Decimals, or texts in ISO's form. "1.2.3" has none.


class Part(NamedTuple):
    form: Literal["digits", "word", "numeral"]
    span: Span
    values: list[Decimal]  # what it may mean by itself. "1,234" has two values, and "hundreds" none.
    scale: int = 0  # if it multiplies what stands before it, as "hundred" and 万 do
    suffix: str = ""
    inner: str = ""  # a pattern for the numbers that it may also consist of, as "2 150" may be two columns


def numbers(text: str, within: Span) -> Iterator[Mention]:
    groups: list[list[Part]] = []
    for part in (part for found in PART.finditer(text, *within) for part in _parts(found)):
        if groups and _continues(text, groups[-1], part):
            groups[-1].append(part)
        else:
            groups.append([part])
    for group, following in itertools.zip_longest(groups, groups[1:]):
        for inner in re.compile(group[0].inner).finditer(text, *group[0].span) if group[0].inner else ():
            yield from numbers(text, inner.span())
        yield _mention(text, _with_shared_scale(text, group, following), within)


def possible_numbers(mentions: list[Mention]) -> set[Decimal]:
    """What words that code does not know could make of one number, by a scale, or of two, as a price or a fraction."""
    match [mention.candidates for mention in mentions]:
        case [values]:
            return {value.scaleb(power) for value in values for power in (0, 2, 3, 4, 5, 6, 7, 8, 9, 12)}
        case [firsts, seconds]:
            pairs = [(first, second) for first in firsts for second in seconds if first and second]
            return {value for a, b in pairs for value in (a + b / 10, a + b / 100, a / b, b / a)}
    return set()


def _parts(found: re.Match[str]) -> list[Part]:
    """One, unless the digits turn out to be the cells of a CSV row."""
    span, digits, suffix = found.span(), found["digits"], found["suffix"] or ""
    if word := (found["word"] or "").lower():
        return [Part("word", span, [] if found["plural"] else [Decimal(WORDS[word])], int(SCALES.get(word, 0)))]
    if not digits:
        value = Decimal(str(unicodedata.numeric(found["numeral"])))
        return [Part("numeral", span, [value], int(value) if value in (10, 100, 1000) or value >= 10_000 else 0)]
    if found["below"]:
        fraction = Decimal(found["above"]) / Decimal(found["below"])
        is_one_number = found["whole"] or (fraction < 1 and int(found["below"]) in WHOLE_FRACTIONS)
        return [Part("digits", span, [int(found["whole"] or 0) + fraction], 0, suffix, "" if is_one_number else r"\d+")]
    values = [Decimal(plain + (found["exponent"] or "")) for plain in _without_grouping(digits)]
    if "," in digits and (not values or IN_A_ROW_OF_CELLS.match(found.string, span[0])):
        cells = re.compile("[^,]+").finditer(found.string, *span)
        return [part for cell in cells for each in PART.finditer(cell.string, *cell.span()) for part in _parts(each)]
    return [Part("digits", span, values, 0, suffix, r"\S+" if " " in digits and " 0" not in digits else "")]


def _without_grouping(written: str) -> Iterator[str]:
    """Either mark may be the decimal one, if the other then groups thousands, as in 1,234,567 or India's 12,34,567."""
    for point, grouping in (".,", ",."):
        whole, _, fraction = re.sub(r"[^\d.,]", "", written).partition(point)
        is_grouped = re.fullmatch(rf"[^\D0]\d{{0,2}}([{grouping}]\d{{2,3}})*[{grouping}]\d{{3}}", whole)
        if (is_grouped or grouping not in whole) and (fraction.isdigit() or not fraction):
            yield f"0{whole.replace(grouping, '')}.{fraction}"


def _continues(text: str, group: list[Part], part: Part) -> bool:
    between = BETWEEN_PARTS.fullmatch(text, group[-1].span[1], part.span[0])
    if not between or len(group) == MAX_PARTS:
        return False
    if part.form == "digits":  # only as in 2千222
        return group[-1].form == "numeral" and not between[0]
    if part.scale:
        return not between["and"]
    if any(value < 1 for value in part.values) and (part.form == "numeral" or between["and"]):  # 3½, or two and a half
        return True
    neighbour = group[0] if part.form == "word" else group[-1]
    return neighbour.form != "digits" and bool(_sizes([*group, part]))  # twenty-one, but not "2 one-way tickets"


def _sizes(group: list[Part]) -> list[Decimal]:
    """What stands before the largest scale multiplies it, and what stands after it is added."""
    if len(group) == 1:
        return group[0].values
    largest = max(group, key=lambda part: part.scale)
    if not largest.scale:
        return [size + more for size in _sizes(group[:-1]) for more in group[-1].values if _may_add(size, more)]
    before, after = group[: group.index(largest)], group[group.index(largest) + 1 :]
    products = [factor * largest.scale for factor in _sizes(before)] if before else largest.values
    if not after:
        return products
    return [product + rest for product in products for rest in _sizes(after) if 1 <= rest < largest.scale]


def _may_add(size: Decimal, more: Decimal) -> bool:
    """A fraction may follow a whole number, and a unit one of the tens."""
    return size == size.to_integral() if 0 < more < 1 else size in range(20, 100, 10) and 0 < more < 10


def _with_shared_scale(text: str, group: list[Part], following: list[Part] | None) -> list[Part]:
    """In "$150-250k" and "2 to 3 million", the scale is the first number's too. In "500-2k" it is not."""
    [first, *rest] = group
    if not following or rest or first.suffix or not BETWEEN_ENDS.fullmatch(text, first.span[1], following[0].span[0]):
        return group
    if not any(low < high for low in first.values for high in following[0].values):
        return group
    scales = [part._replace(span=first.span) for part in following[1:2] if part.scale]
    return [first._replace(suffix=following[0].suffix), *scales]


def _mention(text: str, group: list[Part], within: Span) -> Mention:
    start, end = group[0].span[0], group[-1].span[1]
    before = next(BEFORE.finditer(text, max(start - 20, within[0]), start))
    after = next(AFTER.finditer(text, end, within[1]))
    sizes, suffix, is_money = _sizes(group), group[0].suffix, before["money"] or after["money"]
    for pattern, scale in SUFFIXES.items():
        if re.fullmatch(pattern, suffix, re.IGNORECASE):
            scaled = [size * scale for size in sizes]
            is_thousands = suffix == "k" and " " not in text[start:end]  # 250k, unlike 250K, which may be kelvins
            sizes = scaled if is_money or is_thousands or len(suffix) >= SURE_SUFFIX else sizes + scaled
    negatives = [size.copy_negate() for size in sizes]
    if (before["bracket"] and after["bracket"]) or before["gap"]:  # an accountant's minus, or an aside or a bullet
        is_amount = is_money or not text[start:end].isalnum()  # unlike the year in "Smith (2006)"
        sizes = negatives + sizes if is_amount or before["gap"] else sizes
    elif before["less"]:  # "menos 5" is -5, and "al menos 5" is at least 5
        sizes += negatives
    elif before["minus"] or before["inner_minus"] or after["trailing"]:
        sizes, start, end = negatives, before.start(), max(end, after.end("trailing"))
    return Mention((start, end), list(dict.fromkeys(sizes)))
