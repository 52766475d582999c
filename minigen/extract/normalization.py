"""Give each number, date and time the value that its words state, or none. The model never has the last word.

Words that code understands, and that have one meaning, cost no request. The others go through up to three questions:

1. Translate them. Code reads the English, and keeps what agrees with the original's digits.
2. If that gave nothing, write their value. It counts only if the words could state it.
3. If several candidates are left, as of 03/04/2023, choose one, given the text around them.

Without the first, Granite 4.0 350M got 3 fewer of 120 public cases right, and 2 more wrong.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from minigen.constraint import JsonSchema
from minigen.extract import mentions
from minigen.extract.amounts import LETTER, PART
from minigen.extract.chunks import Span
from minigen.extract.nodes import Node, Number, dumps, loads
from minigen.extract.questions import Query, object_with
from minigen.extract.reader import ChunkRequest, Reader
from minigen.schema import spellings
from minigen.schema.formats import DATE

AROUND = 200  # characters on each side of the words, which may show how the text writes its dates and numbers
FORMS = {"number": "a plain number", "date": "YYYY-MM-DD", "time": "HH:MM:SS", "date-time": "YYYY-MM-DDTHH:MM:SS"}
PATTERNS = {"date": f"^{DATE}$", "time": f"^{spellings.time(None)}$", "date-time": spellings.datetime(None, True)}
TRANSLATIONS = {"3,2 miljoner kronor": "3,2 million kronor", "to be confirmed": "to be confirmed"}
TRANSLATIONS |= {"il 9 giugno 1987": "9 June 1987", "48 zł za": "48 zloty for", "sechzig Gäste": "sixty guests"}
VALUES = {"14 boxes of": 14, "€ 7,3 miljoen": 7_300_000, "R$ 62,50 por": 62.5}


@dataclass(eq=False)
class Pending:
    leaf: Node
    phrase: mentions.Phrase
    words: str
    candidates: list[Any]  # the values that are still in the running

    @property
    def kind(self) -> str:
        return self.leaf.kinds[0]


def normalize(reader: Reader, leaves: list[Node]) -> None:
    cases = []
    for leaf in leaves:
        if phrase := leaf.phrase:
            known = [candidate for mention in phrase.mentions for candidate in mention.candidates]
            cases.append(Pending(leaf, phrase, reader.text[slice(*phrase.span)], known))
    _read_unknown_words(reader, [case for case in cases if not case.phrase.is_understood])

    for case in cases:
        leaf = case.leaf
        agreed = [each for each in dict.fromkeys(case.candidates) if not leaf.meant or each in leaf.meant]
        case.candidates = [each for each in agreed if leaf.shape.fits(dumps(_as_value(leaf, each)))]
    for case, value in _ask(reader, [case for case in cases if len(case.candidates) > 1], _choice):
        case.candidates = [each for each in case.candidates if dumps(_as_json(each)) == dumps(_as_json(value))]

    for case in cases:
        if len(case.candidates) != 1:
            case.leaf.drop(f"the words {case.words!r:.60} state no {case.kind} that fits the schema")
            continue
        [chosen] = case.candidates
        spans = (mention.span for mention in case.phrase.mentions if chosen in mention.candidates)
        case.leaf.value, case.leaf.span = _as_value(case.leaf, chosen), next(spans, case.phrase.span)


def _read_unknown_words(reader: Reader, cases: list[Pending]) -> None:
    known = {case: case.candidates for case in cases}
    possible = {case: mentions.possible(case.leaf.kinds, case.words).union(known[case]) for case in cases}
    for case in cases:
        case.candidates = []
    worth_translating = [case for case in cases if possible[case] or _may_be_spelled_out(case)]
    for case, english in _ask(reader, worth_translating, _translation):
        if not english or english in reader.text[slice(*case.leaf.chunk)]:  # English already, or beyond the model
            continue
        read = mentions.candidates_in(case.leaf.kinds, english)
        if possible[case]:
            # English that shows nothing new may have lost a scale, so the next question must agree with it.
            agreed = possible[case].intersection(read)
            case.candidates, possible[case] = sorted(agreed.difference(known[case])), agreed or possible[case]
        elif _words_of(case.words).isdisjoint(_words_of(english)):  # a word that stayed was not understood
            case.candidates = read
    for case, value in _ask(reader, [case for case in cases if possible[case] and not case.candidates], _value):
        # Null says that the next words add nothing.
        case.candidates = known[case] if value is None else [each for each in possible[case] if each == value]


def _may_be_spelled_out(case: Pending) -> bool:
    return case.kind == "number" and not PART.search(case.words) and len(case.words.split()) <= mentions.MAX_WORDS


def _words_of(text: str) -> set[str]:
    return set(re.findall(f"{LETTER}+", text.casefold()))


def _as_json(candidate: Any) -> str:
    """A number takes its shortest form, so that 12.00 fits an integer and equal numbers are equal texts."""
    if not isinstance(candidate, Decimal):
        return candidate
    whole, _, fraction = f"{candidate or 0:f}".partition(".")
    return Number(f"{whole}.{fraction.rstrip('0')}".removesuffix("."))


def _as_value(leaf: Node, candidate: Any) -> str:
    """Pydantic keeps a Decimal's digits only if it gets them as a string."""
    return f"{candidate:f}" if leaf.shape.is_decimal else _as_json(candidate)


def _translation(case: Pending) -> ChunkRequest:
    query = Query("english", "Translate this into English.", TRANSLATIONS)
    return _request(query, case.phrase.span, {"type": ["string", "null"]})


def _value(case: Pending) -> ChunkRequest:
    task = f"Write this as {FORMS[case.kind]}."
    if case.kind == "number":
        return _request(Query("number", task, VALUES), case.phrase.span, {"type": ["number", "null"]})
    allowed = {"type": ["string", "null"], "pattern": PATTERNS[case.kind]}
    return _request(Query(case.kind, task, {}), case.phrase.span, allowed)


def _choice(case: Pending) -> ChunkRequest:
    (start, end), (first, last) = case.phrase.span, case.leaf.chunk
    form = "a plain number, with no thousands separator" if case.kind == "number" else FORMS[case.kind]
    allowed = {"enum": [json.loads(dumps(_as_json(each))) for each in case.candidates]}
    around = max(start - AROUND, first), min(end + AROUND, last)
    return _request(Query(case.kind, f"Write {case.words} as {form}.", {}), around, allowed)


def _request(query: Query, span: Span, allowed: Any) -> ChunkRequest:
    return ChunkRequest(query, span, JsonSchema(object_with(query.key, allowed)))


def _ask(
    reader: Reader, cases: list[Pending], request_for: Callable[[Pending], ChunkRequest]
) -> Iterator[tuple[Pending, Any]]:
    """A case has no answer if its request fails, or if the context or the budget is too small for the question."""
    requests = {request_for(case): case for case in cases}
    for request, result in reader.results_of(list(requests)):
        if result.finish_reason == "stop":
            [value] = loads(result.text).values()
            yield requests[request], Decimal(value) if isinstance(value, Number) else value
