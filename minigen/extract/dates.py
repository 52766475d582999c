"""Dates and times as people write them, in digits and English words. No part that they lack is filled in."""

import contextlib
import datetime
import itertools
import re
from collections.abc import Iterator

from minigen.extract.amounts import LETTER, ORDINALS, Mention, numbers
from minigen.extract.chunks import Span

MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
MONTH_NUMBERS = {name: number for number, month in enumerate(MONTHS, 1) for name in (month, month[:3])} | {"sept": 9}
SHORT_YEARS = range(1935, 2069)  # those that two digits may stand for. POSIX's rule ends at 2068.
ZONES = {"Z": 0, "UT": 0, "UTC": 0, "GMT": 0, "CET": 1, "CEST": 2, "EST": -5, "EDT": -4, "PST": -8, "PDT": -7}

_MONTH = rf"(?<![a-z])(?:{'|'.join(MONTH_NUMBERS)})(?!{LETTER})"
_SPELLED_DAY = rf"\b(?:twenty[- ]|thirty[- ])?(?:{ORDINALS.replace(' ', '|')}|thirtieth)\b"
PART = rf"(\d{{1,4}}(?!\d)|{_MONTH}|{_SPELLED_DAY})(?:st|nd|rd|th)?"
_BETWEEN = r"(\s?[-/.,]{1,2}\s{0,2}['’]?|\s{1,3}(?:day )?(?:of\s|the\s)?['’]?|(?<=[a-z])(?=\d)|(?<=\d)(?=[a-z]))"
_DAYS = r"(\d\d?)(?:st|nd|rd|th)?\s?(?:[-–]|to)\s?(\d\d?)(?:st|nd|rd|th)?"
# Times are blanked with "\0" first. `date` and git put one before the year.
DATE = re.compile(rf"(?<![\da-z])(?=({PART}{_BETWEEN}{PART}{_BETWEEN}(?:\0+ )?{PART}))", re.IGNORECASE)
DATE_RANGE = re.compile(rf"\b(?:({_MONTH})\.?\s)?{_DAYS}(?(1)|\s({_MONTH})\.?),?\s(\d{{4}})\b", re.IGNORECASE)
COMPACT_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)(\d\d)(\d\d)(?!\d)")
COUNTED_FROM = re.compile(
    r"(day|week|month|year)s? (before|after|from|since|following|prior to)( the)? \Z", re.IGNORECASE
)
TIME = re.compile(
    r"""(?:(?<![\d:])(?P<hour>\d\d?)(?:[:h](?P<minute>\d\d)(?::(?P<second>\d\d)(?P<fraction>\.\d{1,6}|,\d{3}\b)?\d*)?(?!:?\d)
    |(?:\.(?P<dotted>\d\d))?(?=\s?[AaPp]\.?[Mm]\b))|\b(?P<noon>[Nn]oon)\b)
    (?:\s?(?P<half>[AaPp])(?:[Mm]\b|\.[Mm]\b\.?)|\ (?:in\ the|at)\ (?P<when>morning|afternoon|evening|night)\b)?
    (?:\ ?(?P<zone>(?:Z|UTC?|GMT|[ECMP][SD]?T|[CEW]ES?T|MES?Z|MSK|(?:A[ECWK]?|N|NZ|H)[SD]T|(?:[BIJK]|SA)ST
      |[CEW]AT|(?:SG|HK|BR|PK|PH|IC|MY)T)\b|(?:[A-Z]\w+\ )+[Tt]ime\b))?
    (?P<offset>(?(zone)|(?(second)|(?=\+|\ [-+]\d{4})))\ ?[-+−]\d\d?(?::?\d\d)?(?!:?\d))?""",
    re.VERBOSE,
)
BESIDE_A_DATE = re.compile(r"[-–,@T\s]{0,3}(?:(?:at|on|from) )?(?:the )?(?:[A-Z][a-z]+day,? )?")


def dates(text: str, within: Span) -> Iterator[Mention]:
    first = within[0]
    blanked = _without_times(text[first : within[1]])
    for (start, end), candidates in _dates_in(blanked):
        is_counted_from = COUNTED_FROM.search(blanked, max(start - 30, 0), start)  # as in "two weeks before"
        if candidates:
            yield Mention((first + start, first + end), [] if is_counted_from else list(dict.fromkeys(candidates)))


def times(text: str, within: Span) -> Iterator[Mention]:
    return (Mention(found.span(), _time(found)) for found in TIME.finditer(text, *within))


def date_times(text: str, within: Span) -> Iterator[Mention]:
    clocks = list(times(text, within))
    for day, clock in itertools.product(dates(text, within), clocks):
        (start, first_end), (second_start, end) = sorted([day.span, clock.span])
        if second_start < first_end or BESIDE_A_DATE.fullmatch(text, first_end, second_start):
            candidates = [f"{one}T{other}" for one in day.candidates for other in clock.candidates]
            yield Mention((start, max(first_end, end)), candidates)


def possible_moments(kind: str, words: str) -> set[str]:
    """What words that code does not know could make of the parts that it does. Such a word may be the month."""
    blanked, found = _without_times(words), list(TIME.finditer(words))
    parts = re.findall(rf"(?<!\d){PART}", blanked, re.IGNORECASE)
    days = [day for mention in dates(words, (0, len(words))) for day in mention.candidates if len(parts) <= 3]
    if any(re.fullmatch(r"\d{4}", part) for part in parts) and not COUNTED_FROM.search(re.split(r"\d", words)[0]):
        has_word = len(parts) == 2 and all(map(str.isdigit, parts)) and re.search(f"{LETTER}{{3}}", blanked)
        if has_word:
            days += [day for month in MONTHS for day in _in_any_order(parts[0], parts[1], month)]
        elif len(parts) == 3:
            days += _in_any_order(*parts)
    clocks = _time(found[0]) if len(found) == 1 else []
    if clocks and not found[0]["second"] and not found[0][0].startswith("0"):  # "8:00", but not a log's "08:00:00"
        clocks += _time(found[0], "p")
    return {"date": set(days), "time": set(clocks)}.get(kind, {f"{day}T{clock}" for day in days for clock in clocks})


def _without_times(text: str) -> str:
    return TIME.sub(lambda found: "\0" * len(found[0]), text)


def _dates_in(text: str) -> Iterator[tuple[Span, list[str]]]:
    for found in COMPACT_DATE.finditer(text):
        yield found.span(), _date(*found.groups())
    for found in DATE_RANGE.finditer(text):
        month, first, last, month_after, year = found.groups()
        yield found.span(), _date(year, month or month_after, first) + _date(year, month or month_after, last)
    for found in DATE.finditer(text):
        _, first, separator, second, other_separator, third = found.groups()
        is_even = separator.strip() == other_separator.strip()
        if (first + second + third).isdigit():
            if not is_even or separator.strip() not in ("-", "/", "."):
                continue
        elif len(first) != 4 and len(third) <= 2 and not (is_even or other_separator.endswith(("'", "’"))):
            continue  # as in "On March 5, 20 people came"
        elif len(second) == 4 and second.isdigit() and separator not in "-/":
            continue  # as in "March 2024, 5 people"
        candidates = _in_any_order(first, second, third)
        is_dotted = separator == "." and len(third) == 4  # whoever writes dots puts the day before the month
        yield found.span(1), candidates[:1] if is_dotted else candidates


def _in_any_order(first: str, second: str, third: str) -> list[str]:
    """The usual orders, or if none gives a date and the year is written in full, the others."""
    usual = _date(third, second, first) + _date(third, first, second)
    if len(first) == 4 or (first + second + third).isdigit():
        usual += _date(first, second, third)
    others = [
        day for order in itertools.permutations([first, second, third]) if len(order[0]) == 4 for day in _date(*order)
    ]
    return usual or others


def _date(year: str, month: str, day: str) -> list[str]:
    """None if there is no such day, and two if the century is in doubt."""
    with contextlib.suppress(ValueError, IndexError):
        day = day if day.isdigit() else [str(mention.candidates[0]) for mention in numbers(day, (0, len(day)))][0]
        if len(year) in (2, 4) and len(day) <= 2:
            years = [int(year)]
            if len(year) == 2:
                years = [century + int(year) for century in (1900, 2000) if century + int(year) in SHORT_YEARS]
            number = MONTH_NUMBERS.get(month.lower()) or int(month)
            return [datetime.date(each, number, int(day)).isoformat() for each in years]
    return []


def _time(found: re.Match[str], half: str = "") -> list[str]:
    """None if there is no such time, or if its zone is one that code does not know."""
    hour, minute = int(found["hour"] or 12), int(found["minute"] or found["dotted"] or 0)
    half = (found["half"] or {None: half, "morning": "a"}.get(found["when"], "p")).lower()
    if half and hour <= 12:
        hour = hour % 12 + 12 * (half == "p" and not (found["when"] == "night" and hour % 12 < 5))
    with contextlib.suppress(ValueError, KeyError):
        fraction = (found["fraction"] or "").replace(",", ".")
        clock = datetime.time(hour, minute, int(found["second"] or 0)).isoformat() + fraction
        offset = datetime.timedelta(hours=ZONES[found["zone"] or "Z"])
        if shift := re.search(r"(\D)(\d\d??):?(\d\d)?$", found["offset"] or ""):
            size = datetime.timedelta(hours=int(shift[2]), minutes=int(shift[3] or 0))
            offset += size if shift[1] == "+" else -size
        zone = datetime.time(tzinfo=datetime.timezone(offset)).isoformat()[8:].replace("+00:00", "Z")
        return [clock + zone if found["zone"] or found["offset"] else clock]
    return []
