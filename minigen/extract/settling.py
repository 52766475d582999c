"""Give each figure of an answer the value that its words state, or none. The model helps, but never has the last word.

It translates words that code does not know, and code reads the English. If doubt remains it writes the value, which
counts only if the words could state it. Where they have several readings, it chooses among those.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from minigen.chat.schemas import with_schema
from minigen.constraint import JsonSchema
from minigen.extract import figures
from minigen.extract.amounts import LETTER, TERM, as_json
from minigen.extract.chunks import Span
from minigen.extract.nodes import Node, Number, dumps, loads
from minigen.extract.reader import Reader, Reading
from minigen.schema import spellings
from minigen.schema.formats import DATE

AROUND = 200  # characters on each side of a figure, which may show how the text writes its figures
FORMS = {"number": "a plain number", "date": "YYYY-MM-DD", "time": "HH:MM:SS", "date-time": "YYYY-MM-DDTHH:MM:SS"}
MOMENTS = {"date": f"^{DATE}$", "time": f"^{spellings.time(None)}$", "date-time": spellings.datetime(None, True)}
TRANSLATE = "Translate this into English."
TRANSLATIONS = {"3,2 miljoner kronor": "3,2 million kronor", "to be confirmed": "to be confirmed"}
TRANSLATIONS |= {"il 9 giugno 1987": "9 June 1987", "48 zł za": "48 zloty for", "sechzig Gäste": "sixty guests"}
VALUES = {"14 boxes of": 14, "€ 7,3 miljoen": 7_300_000, "R$ 62,50 por": 62.5}


class Query(NamedTuple):
    """A question on a few words. The model answers with an object that has one key."""

    key: str
    task: str
    examples: dict[str, Any]

    def messages(self, text: str) -> list[dict[str, Any]]:
        messages = []
        for words, answer in self.examples.items():
            messages.append({"role": "user", "content": f"{words}\n\n{self.task}"})
            messages.append({"role": "assistant", "content": json.dumps({self.key: answer}, ensure_ascii=False)})
        shown = {"type": "object", "properties": {self.key: {"type": "number" if self.key == "number" else "string"}}}
        return with_schema([*messages, {"role": "user", "content": f"{text}\n\n{self.task}"}], shown)


@dataclass(eq=False)
class OpenCase:
    """A figure that is being settled."""

    leaf: Node
    kind: str
    words: figures.Pointed
    text: str  # of those words
    readings: list[str]  # what it may still be
    is_in_doubt: bool  # whether it may be something else


def settle(reader: Reader, leaves: list[Node]) -> None:
    cases = [_case(leaf, reader.text) for leaf in leaves if leaf.words]
    doubted = [case for case in cases if case.is_in_doubt]
    for case, english in _ask(reader, doubted, _translation):
        is_copied = english is None or english in reader.text  # then it is English already, or beyond the model
        _read_translation(case, "" if is_copied else english)
    for case, value in _ask(reader, [case for case in doubted if case.is_in_doubt], _value):
        written = as_json(Decimal(value)) if isinstance(value, Number) else value
        if written is not None or not case.words.is_bare:  # or else the next words hold nothing that is a figure
            case.readings = [written] if written in case.readings else []
        else:
            case.readings = [reading for reading in case.words.figures[0].readings if reading in case.readings]
        case.is_in_doubt = False
    for case in cases:
        case.readings = [] if case.is_in_doubt else _fitting(case)
    for case, value in _ask(reader, [case for case in cases if len(case.readings) > 1], _choice):
        case.readings = [as_json(Decimal(value)) if isinstance(value, Number) else value]
    for case in cases:
        leaf, value = case.leaf, case.readings[0] if len(case.readings) == 1 else None
        spans = [figure.span for figure in case.words.figures if value in figure.readings]
        leaf.value, leaf.span = (_typed(case, value), [*spans, case.words.span][0]) if value else (None, None)


def _case(leaf: Node, text: str) -> OpenCase:
    assert leaf.words
    words, kind, written = leaf.words, leaf.figure, text[slice(*leaf.words.span)]
    readings = [reading for figure in words.figures for reading in figure.readings]
    if words.is_whole or (words.figures and not readings):
        return OpenCase(leaf, kind, words, written, readings, is_in_doubt=False)
    possible = figures.possible(kind, written)
    readings = [each for each in possible.union(readings) if each in (leaf.meant or [each])]
    if kind == "number" and words.figures and possible <= set(words.figures[0].readings):
        return OpenCase(leaf, kind, words, written, sorted(readings), is_in_doubt=False)  # it has its scale already
    may_be_spelled = kind == "number" and not TERM.search(written) and len(written.split()) <= figures.MAX_WORDS
    return OpenCase(leaf, kind, words, written, sorted(readings), is_in_doubt=bool(readings) or may_be_spelled)


def _read_translation(case: OpenCase, english: str) -> None:
    read = figures.readings_in(case.kind, english)
    if not case.readings:  # a word that stays as it is may be English, or beyond the model
        ours, theirs = (set(re.findall(f"{LETTER}+", each.casefold())) for each in (case.text, english))
        case.readings, case.is_in_doubt = read if ours.isdisjoint(theirs) else [], False
    elif read or any(not figure.readings for figure in figures.figures(case.kind, english)):
        case.readings = [reading for reading in read if reading in case.readings]
        # English that shows no scale may have lost one, so the value that the model writes must agree with it.
        case.is_in_doubt = not set(case.readings).isdisjoint(figures.readings_in(case.kind, case.text))


def _fitting(case: OpenCase) -> list[str]:
    """The readings that the schema allows, and that agree with the model if it wrote a value in place of the words."""
    agreed = [reading for reading in dict.fromkeys(case.readings) if reading in (case.leaf.meant or [reading])]
    return [reading for reading in agreed if case.leaf.shape.fits(dumps(_typed(case, reading)))]


def _typed(case: OpenCase, reading: str) -> str:
    return Number(reading) if case.kind == "number" else reading


def _translation(case: OpenCase) -> tuple[Query, Span, Any]:
    return Query("english", TRANSLATE, TRANSLATIONS), case.words.span, {"type": ["string", "null"]}


def _value(case: OpenCase) -> tuple[Query, Span, Any]:
    is_number = case.kind == "number"
    form = {"type": ["number", "null"]} if is_number else {"type": ["string", "null"], "pattern": MOMENTS[case.kind]}
    return Query(case.kind, f"Write this as {FORMS[case.kind]}.", VALUES if is_number else {}), case.words.span, form


def _choice(case: OpenCase) -> tuple[Query, Span, Any]:
    (start, end), (first, last) = case.words.span, case.leaf.chunk
    task = f"Write {case.text} as {FORMS[case.kind]}{', with no thousands separator' * (case.kind == 'number')}."
    allowed = {"enum": [json.loads(dumps(_typed(case, reading))) for reading in case.readings]}
    return Query(case.kind, task, {}), (max(start - AROUND, first), min(end + AROUND, last)), allowed


def _ask(reader: Reader, cases: list[OpenCase], question: Any) -> Iterator[tuple[OpenCase, Any]]:
    """A case has no answer if its request fails, or if the context or the budget is too small for the question."""
    asked = {}
    for case in cases:
        query, span, schema = question(case)
        constraint = JsonSchema({"type": "object", "properties": {query.key: schema}, "required": [query.key]})
        asked[id(constraint)] = case, query.key, Reading(query, span, constraint)
    for reading, result in reader.results_of([reading for _, _, reading in asked.values()]):
        case, key, _ = asked[id(reading.constraint)]
        if result.finish_reason == "stop":
            yield case, loads(result.text)[key]
