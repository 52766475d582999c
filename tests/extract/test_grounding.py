import json
import re
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import tiny

import minigen
from minigen.extract.grounding import Grounder
from minigen.extract.nodes import Node
from minigen.extract.shapes import Shape
from tests.extract.readers import MAYBE, STRING, checked, listing, reading, record, strings
from tests.scripted import scripted, writes

TEXT = 'Ada  Lovelace wrote "Notes" in Große\nStraße 12, just off 東京駅 with 4 pens. Cafe\u0301 C:\\tmp'


@pytest.mark.parametrize(
    ("written", "quote"),
    [
        ("Ada Lovelace", "Ada  Lovelace"),
        ("ada lovelace", "Ada  Lovelace"),
        ("AdaLovelace", "Ada  Lovelace"),
        (" pens ", "pens"),
        ('"Notes"', '"Notes"'),
        ("GROSSE STRASSE 12", "Große\nStraße 12"),
        ("Große, Straße 12", "Große\nStraße 12"),
        ("東京", "東京"),
        ("café", "Cafe\u0301"),
        ("C:\\tmp", "C:\\tmp"),
        (4, "4"),
        ("Love", None),
        ("US", None),
        ("unknown", None),
        ("Ada Byron", None),
        ("", None),
    ],
)
def test_a_value_takes_the_spelling_of_the_text_or_is_dropped(folder, written, quote):
    result = checked(reading(folder, lambda _: {"name": written}), TEXT, record(name=MAYBE))
    assert result.value == {"name": quote}
    assert result.spans == ({"/name": (TEXT.index(quote), TEXT.index(quote) + len(quote))} if quote else {})


@pytest.mark.parametrize(
    ("written", "quote"),
    [
        ("Macy's", "Macy’s"),
        ("ABC123", "ＡＢＣ１２３"),
        ("Bergwerk", "Berg\xadwerk"),
        ("1990-95", "1990–95"),
        ("fig", "ﬁg"),
    ],
)
def test_typography_makes_no_difference(folder, written, quote):
    engine = reading(folder, lambda _: {"name": written})
    assert checked(engine, f"It is {quote}.", record(name=MAYBE)).value == {"name": quote}


@pytest.mark.parametrize(
    ("text", "written", "quote", "start"),
    [
        ("Nora Quill told us that she now lives in the US.", "US", "US", 45),
        ("Marta dijo que su papá compró una papa.", "papa", "papa", 34),
        ("Marta dijo que su papá compró una.", "papa", None, None),
        ("It is **Ada**.", "**Ada**", "**Ada**", 6),
        ("Take 2.5 mg at night.", "5 mg", None, None),
        ("The rent is 1,500 a month, and the deposit is 500.", "500", "500", 46),
        ("The patient is female.", "male", None, None),
        ("Patients took para-\ncetamol or ibuprofen.", "paracetamol", "para-\ncetamol", 14),
    ],
)
def test_an_exact_match_comes_first_and_none_is_part_of_a_word_or_a_figure(folder, text, written, quote, start):
    result = checked(reading(folder, lambda _: {"name": written}), text, record(name=MAYBE))
    assert result.value == {"name": quote}
    assert result.spans == ({"/name": (start, start + len(quote))} if quote else {})


def test_a_repeated_field_stays_with_its_record(folder):
    text = "Aspirin was given at 8. Heparin followed. Aspirin was given again at 12, and Aspirin at 18."
    engine = reading(folder, lambda _: {"results": [{"drug": "Aspirin", "at": at} for at in ["8", "12", "18"]]})
    spans = checked(engine, text, listing(record(drug=STRING, at=STRING))).spans
    assert [spans[f"/{index}/drug"][0] for index in range(3)] == [0, 42, 77]


def test_a_name_takes_no_place_inside_another(folder):
    engine = reading(folder, lambda _: {"results": ["Washington", "George Washington"]})
    result = checked(engine, "George Washington lived in Washington.", listing(STRING))
    assert result.spans == {"/0": (0, 17), "/1": (27, 37)}


def test_an_empty_text_gives_no_number(folder):
    result = reading(folder, lambda _: {"count": 3}).extract(" \n", record(count={"type": "integer"}))
    assert (result.value, result.finish_reason) == (None, "error") and "#/count" in result.error


def test_what_is_invented_is_left_out_and_the_rest_stays(folder):
    answer = {"a/b~": "pens", "city": "Paris", "home": {"street": "Elm Row", "number": 7}, "count": 4}
    home = record(street=STRING, number={"type": "integer"})
    schema = record(["city", "home"], **{"a/b~": STRING}, city=STRING, home=home, count={"type": "integer"})
    result = checked(reading(folder, lambda _: answer), TEXT, schema)
    assert result.value == {"a/b~": "pens", "count": 4}
    assert list(result.spans) == ["/a~1b~0", "/count"]


def test_a_required_string_that_the_text_lacks_is_an_error(folder):
    engine = reading(folder, lambda _: {"name": "Ada", "phone": "Not provided"})
    result = engine.extract("Ada wrote to us.", record(name=STRING, phone=STRING))
    assert (result.finish_reason, result.value, len(engine.prompts)) == ("error", None, 1) and "#/phone" in result.error
    assert [(each.pointer, each.value) for each in result.dropped] == [("/phone", "Not provided")]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pydantic.EmailStr, "ada@example.org"),
        (pydantic.HttpUrl, "https://example.org/ada"),
        (Annotated[str, pydantic.Field(pattern=r"^[A-Z]{2}-\d+$")], "AB-12"),
    ],
)
def test_a_string_with_a_format_or_a_pattern_is_a_quote_too(folder, kind, value):
    engine, schema = reading(folder, lambda _: {"it": value}), pydantic.create_model("Found", it=(kind | None, ...))
    assert engine.extract("Ada wrote to us.", schema).value.it is None
    result = engine.extract(f"See {value}.", schema)
    assert (str(result.value.it), result.spans) == (value, {"/it": (4, 4 + len(value))})


@pytest.mark.parametrize(
    ("text", "written", "quote"),
    [
        ("The **left hinge** broke.", "The left hinge broke.", "The **left hinge** broke."),
        ("By Smith &amp; Sons, Leeds", "Smith & Sons", "Smith &amp; Sons"),
        ("> It came late\n> and wet", "It came late and wet.", "It came late\n> and wet"),
        ("DİYARBAKIR 2024", "Diyarbakır", "DİYARBAKIR"),
        ("ΑΘΗΝΑ 2024", "Αθήνα", "ΑΘΗΝΑ"),
        ("नाम कमला है", "कमल", None),
        ("The fare is non-refundable.", "refundable", None),
    ],
)
def test_markup_and_case_hide_no_quote_and_part_of_a_word_is_none(folder, text, written, quote):
    assert checked(reading(folder, lambda _: {"it": written}), text, record(it=MAYBE)).value == {"it": quote}


def test_the_callers_examples_are_shown(folder):
    engine = reading(folder, lambda _: {"name": "Ada"})
    assert checked(engine, TEXT, record(name=STRING), examples=[("Bo sang.", {"name": "Bo"})]).value == {"name": "Ada"}
    assert "Bo sang." in engine.prompts[0] and 'assistant: {"name": "Bo"}' in engine.prompts[0]


def test_only_free_strings_are_quotes(folder):
    answer = {"kind": "memo", "fixed": "v1", "day": "1843-07-10", "code": "ZZ", "gist": "short", "more": {"a": "b"}}
    schema = record(
        kind={"anyOf": [STRING, {"enum": ["memo"]}]},
        fixed={"const": "v1"},
        day={"type": "string", "format": "date", "x-quote": False},
        code={"type": "string", "pattern": "^[A-Z]+$", "x-quote": False},
        gist={"type": "string", "x-quote": False},
        more=record(a=STRING) | {"x-quote": False},
        name=MAYBE,
    )
    engine = reading(folder, lambda _: answer | {"name": "Bob"})
    result = checked(engine, TEXT, schema)
    assert (result.value, result.spans) == (answer | {"name": None}, {})
    assert checked(engine, TEXT, schema, quote=False).value == answer | {"name": "Bob"}


def test_the_model_is_shown_descriptions_and_instructions(folder):
    engine = reading(folder, lambda _: {"author": None, "results": [], "tools": []})
    schema = record(
        author=MAYBE | {"description": "Who wrote it"},
        street_names=listing(STRING | {"description": "No numbers"}, description="Where they lived"),
        tools=listing({"$ref": "#/$defs/tool"}),
    )
    schema |= {"description": "A diary", "$defs": {"tool": record(kind=STRING | {"description": "What it is"})}}
    checked(engine, TEXT, schema, instructions="Skip footnotes.")
    prompt = next(prompt for prompt in engine.prompts if TEXT in prompt)
    assert all(words in prompt for words in ("Who wrote it", "What it is", "No numbers", "Where they lived"))
    checked(engine, TEXT * 30, schema, instructions="Skip footnotes.")
    assert any("street names" in prompt and "Where they lived" in prompt for prompt in engine.prompts)
    assert all("Skip footnotes." in prompt and "A diary" in prompt for prompt in engine.prompts)


@pytest.mark.parametrize(
    ("text", "likelihood", "required", "kept"),
    [("in Paris", 0.4, [], False), ("in Paris", 0.9, [], True), ("in Paris", 0.4, ["b"], True)]
    + [("from Paris to Paris", 0.4, [], True)],
)
def test_an_unsure_field_gives_up_the_words_of_another(text, likelihood, required, kept):
    shape = Shape.of(minigen.JsonSchema(record(a=STRING, b=STRING) | {"required": required}), quote=True)
    node = Node.of(shape, {"a": "Paris", "b": "Paris"}, (0, len(text)))
    node.value["b"].likelihood = likelihood
    Grounder(text, node.chunk).place(node)
    assert node.plain() == ({"a": "Paris", "b": "Paris"} if kept else {"a": "Paris"})


def test_an_unsure_figure_gives_up_the_words_of_another():
    number = {"type": ["number", "null"]}
    shape = Shape.of(minigen.JsonSchema(record(total=number, tax=number)), quote=True)
    node = Node.of(shape, {"total": "49.50", "tax": "49.50"}, (0, 12))
    node.value["tax"].likelihood = 0.4
    Grounder("Total: 49.50", node.chunk).place(node)
    assert node.plain() == {"total": "49.50", "tax": None}


def test_likelihoods_come_from_each_values_own_tokens(folder):
    engine = reading(folder, lambda _: {"a": "pens", "b": "4 pens"})
    scores = engine._batch.launch.scores

    def unsure_of_one_token(context):
        logits = scores(context)
        written = b"".join(engine.vocabulary.tokens[token] for token in context)
        return [logit / 900 for logit in logits] if written.endswith(doubted) else logits

    engine._batch.launch.scores = unsure_of_one_token
    for doubted, value in [(b'"a": "p', {"a": None, "b": "4 pens"}), (b'"b": "4', {"a": "pens", "b": None})]:  # noqa: B007
        assert checked(engine, TEXT, record(a=MAYBE, b=MAYBE)).value == value


class Line(pydantic.BaseModel):
    name: str
    price: Decimal


class Card(pydantic.BaseModel):
    kind: Literal["card"]
    holder: str


class Cash(pydantic.BaseModel):
    kind: Literal["cash"]


class Invoice(pydantic.BaseModel):
    lines: list[Line]
    day: date
    note: str | None = None
    paid: Card | Cash = pydantic.Field(discriminator="kind")


def test_a_pydantic_class(folder):
    paid = {"kind": "card", "holder": "ada lovelace"}
    answer = {"lines": [{"name": "PENS", "price": 4}], "day": "10 July 1843", "note": "none", "paid": paid}
    result = reading(folder, lambda _: answer).extract(f"{TEXT} 10 July 1843", Invoice)
    paid = Card(kind="card", holder="Ada  Lovelace")
    assert result.value == Invoice(lines=[Line(name="pens", price=4)], day=date(1843, 7, 10), paid=paid)
    assert list(result.spans) == ["/lines/0/name", "/lines/0/price", "/day", "/paid/holder"]


def test_a_validators_objection_is_an_error_that_keeps_the_text(folder):
    class Picky(pydantic.BaseModel):
        name: str

        @pydantic.field_validator("name")
        def refuse(cls, name):
            raise ValueError("not this one")

    result = reading(folder, lambda _: {"name": "pens"}).extract(TEXT, Picky)
    assert (result.finish_reason, result.value, result.text) == ("error", None, '{"name":"pens"}')
    assert "not this one" in result.error


TREE = {"$ref": "#/definitions/t", "definitions": {"t": record(name=STRING, kids=listing({"$ref": "#/definitions/t"}))}}
SCHEMAS = [
    STRING,
    True,
    TREE,
    {"type": "object"},
    {"type": "object", "additionalProperties": STRING, "minProperties": 1},
    {"type": "object", "patternProperties": {"^k[0-9]$": STRING}, "minProperties": 1},
    listing(STRING, minItems=3, uniqueItems=True),
    listing(listing(STRING, minItems=1), minItems=2, maxItems=2),
    listing(record(a=STRING, b=MAYBE), minItems=2),
    listing(STRING, contains={"minLength": 9}),
    {"type": "array", "prefixItems": [STRING, {"type": "integer"}, MAYBE], "minItems": 3, "maxItems": 3},
    record(a={"type": "string", "minLength": 30}, b={"type": "string", "minLength": 3, "maxLength": 3}),
    record(a=record(b=STRING, c=listing(STRING, minItems=1)), d={"type": "number", "minimum": 0, "maximum": 0.00001}),
    record(a=STRING, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    record(["a", "b"], a=STRING, b=listing(STRING, minItems=1)) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    record(["b"], a={"type": "boolean"}, b=STRING) | {"if": {"required": ["a"]}, "then": {"required": ["b"]}},
    {"allOf": [record(b=STRING), record(a=listing(STRING), b={"maxLength": 9})], "properties": {"c": STRING}},
    {"oneOf": [record(a=STRING), record(b=listing(STRING, minItems=1))]},
    record(["never"], never=False, either={"type": ["string", "integer"]}),
    {"$schema": "http://json-schema.org/draft-07/schema#", **listing({"$ref": "#/$defs/s"}, minItems=2)}
    | {"$defs": {"s": STRING}},
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: json.dumps(schema)[:70])
@pytest.mark.parametrize("text", [TEXT, pytest.param((TEXT + " ") * 7, marks=pytest.mark.heavy)], ids=["short", "long"])
def test_a_random_model_gives_a_valid_value_of_quotes_or_names_what_is_lacking(folder, schema, text):
    engine = minigen.load(folder, kv_cache_bytes=None if text == TEXT else 700 * 512)  # a context of 700
    result = engine.extract(text, schema, max_tokens=80, temperature=1, seed=len(text))
    assert jsonschema.validate(result.value, schema) is None if result.error is None else " at #" in result.error
    quotes = dict(strings(json.loads(result.text)))
    assert {pointer: text[slice(*result.spans[pointer])] for pointer in quotes} == quotes


KIDS = {"name": "Ada", "kids": [{"name": "pens", "kids": []}]}
RIGHT_ANSWERS = {0: "Ada", 1: [4], 2: KIDS, 4: {"by": "Ada"}, 5: {"k1": "Ada"}, 10: ["Ada", 4, None]}
RIGHT_ANSWERS |= {13: {"a": "Ada", "next": {"a": "pens", "next": None}}, 14: {"b": ["Ada"]}, 17: {"a": "Ada"}}


@pytest.mark.parametrize(("number", "value"), RIGHT_ANSWERS.items())
def test_a_right_answer_gets_through_whatever_the_schemas_shape(folder, number, value):
    engine = scripted(folder, writes(json.dumps(value), after="\nassistant:"))
    assert checked(engine, TEXT, SCHEMAS[number]).value == value


def test_other_tokenizers_and_no_chat_template(piece_folder, tmp_path):
    bare = tiny.write_model(tmp_path)
    config = bare / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": None}))
    schema = record(name={"type": "string", "pattern": "^Ada$"}, names=listing(STRING))
    for model in (piece_folder, bare):
        engine = minigen.load(model)
        no_null = {token: -100 for token, text in enumerate(engine.vocabulary.tokens) if b"l" in text or text == b"u"}
        digits = {token: -100 for token, text in enumerate(engine.vocabulary.tokens) if re.search(rb"[-\d]", text)}
        bias = no_null | digits | {engine.vocabulary.tokens.index(b'"'): 100}
        assert checked(engine, TEXT, schema, max_tokens=60, logit_bias=bias).spans["/name"] == (0, 3)


@pytest.mark.parametrize("text", ["", " \n"])
def test_an_empty_text(engine, text):
    result = checked(engine, text, record(["age"], name=MAYBE, age={"type": "integer"}, names=listing(STRING)))
    assert (result.value, result.steps) == ({"name": None, "names": []}, 0)


@pytest.mark.parametrize(
    ("text", "schema", "place"),
    [
        ("", record(name=STRING), "#/name"),
        ("Ada", record(name={"type": "string", "minLength": 9}), "#/name"),
        ("Ada", record(names=listing(STRING, minItems=2, uniqueItems=True)), "#/names"),
    ],
)
def test_a_value_that_cannot_fit_says_why(engine, text, schema, place):
    result = engine.extract(text, schema, max_tokens=40)
    assert (result.finish_reason, result.value) == ("error", None)
    assert f"nothing that fits the schema at {place}" in result.error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"text": b"Ada"}, "text must be a string"),
        ({"text": "\ud800"}, "not a Unicode character"),
        ({"instructions": 3}, "instructions must be"),
        ({"examples": [("Bo", {"name": 3})]}, r"examples\[0\] does not fit"),
        ({"examples": ["Bo"]}, "list of pairs"),
        ({"quote": "no"}, "quote must be"),
        ({"constraint": None}, "takes no constraint"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"instructions": "long " * 900}, "leave no room"),
        ({"schema": {"type": "text"}}, "not a JSON type"),
    ],
)
def test_bad_arguments(engine, arguments, message):
    with pytest.raises(minigen.MinigenError, match=message):
        engine.extract(**{"text": "Ada", "schema": record(name=STRING)} | arguments)
