"""From the place of a value in the text to the number, date or time that the words there state.

A small model can copy "3 March 2024", but may well rewrite it as 3033-03-24. So code converts the words, if it
understands them whole. Otherwise it lists what they could state, and `normalization.py` asks the model.
"""

import re
from typing import Any, NamedTuple

from minigen.extract import amounts, dates
from minigen.extract.amounts import CURRENCY, LETTER, Mention
from minigen.extract.chunks import Span, overlap

Kinds = tuple[str, ...]  # those that a field may hold; a union of types has several

FINDERS = {"number": amounts.numbers, "date": dates.dates, "time": dates.times, "date-time": dates.date_times}
MAX_WORDS = 12  # more than these are a passage, of which a model would make up a value
MAX_CHARACTERS = 40  # of a date and its time
HALF_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # from ４５，０００ to 45,000

_WEEKDAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?"
FILLER = re.compile(rf"\b(?i:a|the|on|at|of|t|{_WEEKDAY})\b|[-–\s.,;:*()\[\]\"']")  # beside a date or a time
NEXT_WORDS = re.compile(rf"(?: ?{CURRENCY})?(?:\s?{LETTER}{{1,20}}){{1,2}}")
# What may change the number before it: a word for a scale or a half that means different things in different
# languages, or any word in letters outside ASCII. Chinese and Japanese are exempt, as their scales are numerals.
_DOUBTFUL = (
    "mil|mila|mille|mii|bil+[ijy]?[oó]\\w*|tril\\w+|bin|ribu|juta|t[uy]s\\w*|tuhat\\w*|tis[iu]c\\w*|duizend|ezer"
)
_DOUBTFUL += (
    "|lacs?|cr|grand|(?:doc|douz|dozz|dozi|dutz)\\w+|cientos|hundert|honderd|y medi[oa]|et demie?|e me[iz]+[oa]"
)
MAY_SCALE = re.compile(
    rf"(?: ?{CURRENCY})?\s?(?:(?i:{_DOUBTFUL})\b|ダース|[A-Za-z]*(?![\0-\x7f\u3000-\u9fff]){LETTER})"
)
_NUMBER, _SHARES = "|".join(amounts.WORDS), "third|fourth|fifth|sixth|seventh|eighth|ninth|tenth"
# Code does not convert these, and no part of one is a number by itself.
COMPOUND = re.compile(
    rf"""-?[\d.]+(?:[\^:]-?\d+)+                                      # 2^10, or 3:45
    | \bone[- ](?:{_SHARES})\b(?!-|[ ]party)                          # one third
    | \b(?:{_NUMBER})[- ](?:(?:{_SHARES})s|quarters[ ]of[ ]an?)\b     # two thirds
    | \b(?:{_NUMBER})[ ]point(?:[ ](?:{_NUMBER})\b)+                  # two point five
    | \d[ ](?:billion[ ]\d+[ ]million|[bm]illion[ ]\d+[ ]thousand)    # 2 million 500 thousand
    """,
    re.VERBOSE | re.IGNORECASE,
)


class Phrase(NamedTuple):
    """The words at a value's place, with those beside them that may change their meaning."""

    span: Span
    mentions: list[Mention]  # each is a way to read them
    is_understood: bool  # whether the mentions account for all of them


def mentions_in(kinds: Kinds, text: str, within: Span | None = None) -> list[Mention]:
    first, last = within or (0, len(text))
    plain = text[first:last].translate(HALF_WIDTH)
    found = (mention for kind in kinds for mention in FINDERS[kind](plain, (0, len(plain))))
    return [Mention((first + start, first + end), candidates) for (start, end), candidates in found]


def outermost(found: list[Mention]) -> list[Mention]:
    return [one for one in found if not any(_holds(other.span, one.span) and other.span != one.span for other in found)]


def candidates_in(kinds: Kinds, english: str) -> list[Any]:
    """Those of the one mention in an English text, whose other words are then known to be no part of it."""
    found = outermost(mentions_in(kinds, english))
    return found[0].candidates if len(found) == 1 and possible(kinds, english) else []


def possible(kinds: Kinds, words: str) -> set[Any]:
    """All that the words could state, whatever those that code does not know may mean."""
    if "number" in kinds:
        return amounts.possible_numbers(outermost(mentions_in(kinds, words)))
    return set().union(*[dates.possible_moments(kind, words.translate(HALF_WIDTH)) for kind in kinds])


def places_that_may_state(kinds: Kinds, text: str, within: Span, values: set[Any]) -> list[Span]:
    """For a date that the model wrote in place of words of another language: runs of up to six numbers."""
    parts = list(re.compile(r"\d+").finditer(text, *within))
    spans = [(first.start(), last.end()) for at, first in enumerate(parts) for last in parts[at + 1 : at + 6][::-1]]
    short = (span for span in spans if span[1] - span[0] <= MAX_CHARACTERS)
    return [span for span in short if values & possible(kinds, text[slice(*span)])]


def phrase_at(kinds: Kinds, text: str, place: Span, found: list[Mention]) -> Phrase:
    """`found` has the mentions in that part of the text. The place "2" in "Son 2 millones" gives "2 millones"."""
    touched = [mention for mention in found if overlap(mention.span, place)]
    meant = outermost([mention for mention in touched if _holds(place, mention.span)] or touched)
    if len(meant) != 1:
        return Phrase(_around([place, *(mention.span for mention in meant)]), [], False)
    [mention] = meant
    mentions = [mention, *[other for other in touched if other is not mention and _holds(other.span, mention.span)]]
    start, end = mention.span
    next_words = NEXT_WORDS.match(text, end)
    with_next_words = (start, next_words.end() if next_words else end)
    is_passage = len(text[slice(*place)].split()) > MAX_WORDS
    if "number" in kinds:
        if any(overlap(each.span(), mention.span) for each in COMPOUND.finditer(text, max(start - 30, 0), end + 30)):
            return Phrase(mention.span, [], True)
        if not is_passage and re.search(f"{LETTER}{{4}}|[a-z] [a-z]", text[place[0] : start]):  # "uno sobre 20"
            return Phrase(_around([place, with_next_words]), mentions, False)
        return Phrase(with_next_words, mentions, not MAY_SCALE.match(text, end))
    spans = [mention.span if kinds == ("date",) else with_next_words]  # "8:00 du soir" is 20:00
    if not is_passage:
        spans.append(place)
    first, last = _around(spans)
    rest = dates.TIME.sub("", f"{text[first:start]} {text[end:last]}")
    adds_nothing = not FILLER.sub("", rest) or possible(kinds, text[first:last]) == set(mention.candidates)
    return Phrase((first, last), mentions, adds_nothing or not mention.candidates)


def _holds(outer: Span, inner: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _around(spans: list[Span]) -> Span:
    return min(start for start, _ in spans), max(end for _, end in spans)
