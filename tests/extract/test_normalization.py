"""Dates and numbers, whole records, and results that fit the caller's own schema."""

import datetime
import json
import random
import re
from decimal import Decimal

import jsonschema
import pydantic
import pytest
import tiny

import minigen
from minigen.extract import mentions
from tests import generators
from tests.extract.readers import MAYBE, STRING, checked, listing, reading, record, scalars
from tests.scripted import scripted, writes

DATE, NUMBER = {"type": "string", "format": "date"}, {"type": "number"}


def largest(kind, words):
    return mentions.outermost(mentions.mentions_in((kind,), words))


def nullable(schema):
    return {"anyOf": [schema, {"type": "null"}]}


@pytest.mark.parametrize(
    ("words", "readings"),
    [
        ("3 March 2024", ["2024-03-03"]),
        ("June 17th, 2023", ["2023-06-17"]),
        ("the 1st of Sept. 1999", ["1999-09-01"]),
        ("12/25/2023", ["2023-12-25"]),
        ("03/04/2023", ["2023-04-03", "2023-03-04"]),
        ("03.04.2023", ["2023-04-03"]),
        ("2024-02-29T10:00", ["2024-02-29"]),
        ("Tue Mar 5 10:11:12 2024", ["2024-03-05"]),
        ("March 3-5, 2024", ["2024-03-03", "2024-03-05"]),
        ("3rd to 5th March 2024", ["2024-03-03", "2024-03-05"]),
        ("12 May 55", ["1955-05-12", "2055-05-12"]),
        ("May 12, '21", ["2021-05-12"]),
        ("5-Mar-98", ["1998-03-05"]),
        ("24-03-05", ["2005-03-24", "2024-03-05"]),
        ("On March 5, 20 people came", []),
        ("30 February 2024", []),
        ("1 2 3", []),
    ],
)
def test_the_readings_of_a_date(words, readings):
    assert [each for mention in largest("date", words) for each in mention.candidates] == readings


@pytest.mark.parametrize(
    ("words", "readings"),
    [
        ("1.249,50 EUR", {"1249.5"}),
        ("£3,514.20", {"3514.2"}),
        ("1,234", {"1234", "1.234"}),
        ("0,125", {"0.125"}),
        ("CHF 1'200.00", {"1200"}),
        ("1\u202f234\u202f567,8", {"1234567.8"}),
        ("12,34,567", {"1234567"}),
        ("−$40", {"-40"}),
        ("(75.50)", {"75.5", "-75.5"}),
        ("2.5 million", {"2500000"}),
        ("$5\nmillion", {"5000000"}),
        ("a 5-million loan", {"5000000"}),
        ("€1.2m", {"1200000"}),
        ("3万円", {"30000"}),
        ("250k users", {"250000"}),
        ("300K", {"300", "300000"}),
        ("12B", {"12", "12000000000"}),
        ("5 m high", {"5", "5000000"}),
        ("$-45.20", {"-45.2"}),
        ("-Rs. 450", {"-450"}),
        ("答えは-1です", {"-1"}),
        ("(1.200,50 €)", {"1200.5", "-1200.5"}),
        ("$5MM", {"5000000"}),
        ("7百円", {"700"}),
        ("269 Kč", {"269"}),
        ("two hundred and forty-one", {"241"}),
        ("one and a half million", {"1500000"}),
        ("5 ms", {"5"}),
        ("5 km", {"5"}),
        ("3½", {"3.5"}),
        ("75,00- EUR", {"-75"}),
        ("5- and", {"5"}),
        ("1 200 000", {"1200000"}),
    ],
)
def test_the_readings_of_a_number(words, readings):
    [mention] = largest("number", words)
    assert set(mention.candidates) == set(map(Decimal, readings))


@pytest.mark.parametrize(
    ("text", "words", "values"),
    [
        ("It pays $50,000.00-$60,000.00.", ["$50,000.00", "$60,000.00"], [50_000, 60_000]),
        ("Up by 10%-20%.", ["10", "20"], [10, 20]),
        ("Widget 2 150.00", ["2", "150.00"], [2, 150]),
        ("Widget 2 150.00", [2, 150], [2, 150]),
        ("Pen,3,1.50", ["3", "1.50"], [3, 1.5]),
        ("Cap,4,120", [4, 120], [4, 120]),
        ("4,120,Cap", ["4", "120"], [4, 120]),
        ("Pen;3;1,50", ["3", "1,50"], [3, 1.5]),
    ],
)
def test_numbers_side_by_side_stay_apart(folder, text, words, values):
    engine = reading(folder, lambda _: dict(zip("ab", words)))
    assert checked(engine, text, record(a=nullable(NUMBER), b=nullable(NUMBER))).value == dict(zip("ab", values))


@pytest.mark.parametrize("wrap", [nullable, dict])
@pytest.mark.parametrize(
    ("schema", "words", "value"),
    [(DATE, "3 March 2024", "2024-03-03"), (DATE, "12/25/2023", "2023-12-25"), (NUMBER, "1.249,50", 1249.5)],
)
def test_the_model_points_and_code_converts(folder, schema, words, value, wrap):
    result = checked(reading(folder, lambda _: {"it": words}), f"Due: {words}, please.", record(it=wrap(schema)))
    assert (result.value, result.spans) == ({"it": value}, {"/it": (5, 5 + len(words))})


@pytest.mark.parametrize("chosen", ["2023-04-03", "2023-03-04"])
def test_the_model_chooses_among_the_readings(folder, chosen):
    engine = reading(folder, lambda _: {"it": "03/04/2023", "date": chosen})
    result = checked(engine, "Sent 03/04/2023.", record(it=DATE))
    assert (result.value, result.spans) == ({"it": chosen}, {"/it": (5, 15)})


@pytest.mark.parametrize(("words", "value"), [("four", 4), ("We hope that you will like all of the things", None)])
def test_the_model_rewrites_a_few_words_but_not_a_sentence(folder, words, value):
    engine = reading(folder, lambda _: {"it": words, "number": 4})
    assert checked(engine, f"{words} boxes.", record(it=nullable(NUMBER))).value == {"it": value}


def settled(folder, schema, text, words, **answers):
    """The value and its words, from a model that points at `words`, and gives `answers` to the later questions."""
    result = checked(reading(folder, lambda _: {"it": words} | answers), text, record(it=nullable(schema)))
    assert ("/it" in result.spans) == (result.value["it"] is not None)
    return result.value["it"], text[slice(*result.spans.get("/it", (0, 0)))]


@pytest.mark.parametrize(
    ("text", "words", "answers", "found"),
    [
        ("We need chairs for twelve.", "twelve", {}, (12, "twelve")),
        ("It fell to $-45.20.", "45.20", {}, (-45.2, "$-45.20")),
        ("It cost 2.5 million.", "2.5", {}, (2_500_000, "2.5 million")),
        ("Son 2 millones.", "2", {"english": "2 million"}, (2_000_000, "2 millones")),
        ("Es sind 1,2 Mio.", "1,2 Mio", {"english": "1,2 million"}, (1_200_000, "1,2 Mio")),
        ("Il y en a vingt.", "vingt", {"english": "twenty"}, (20, "vingt")),
        ("Stojí 269 Kč.", "269 Kč", {"english": "269 crowns", "number": 269}, (269, "269")),
        ("A loan of 30 MUSD.", "30", {}, (30_000_000, "30 M")),
        ("Son 2 millones.", "2", {"number": 2_000_000}, (2_000_000, "2 millones")),
        ("Stojí 6,00 Kč.", "6,00", {"english": "6.00 Kč", "number": 6000}, (None, "")),
        ("Son 2 millones.", "2 millones", {"english": "3 million", "number": 3_000_000}, (2_000_000, "2 millones")),
        ("It is still to be agreed.", "still to be agreed", {"english": "to be 5", "number": 12345}, (None, "")),
        ("It is still to be agreed.", 12345, {}, (None, "")),
        ("We have 250k users.", 250, {}, (250_000, "250k")),
        ("Add one third of it.", "one", {}, (None, "")),
        ("Add one third of it.", 3, {}, (None, "")),
        ("Add two-thirds.", 2, {}, (None, "")),
        ("Add three quarters of a cup.", 3, {}, (None, "")),
        ("It holds two point five litres.", 2, {}, (None, "")),
        ("It holds two point five litres.", "five", {}, (None, "")),
        ("It has 2 million 500 thousand people.", "2 million", {}, (None, "")),
        ("It has 2 million 500 thousand people.", "500 thousand", {}, (None, "")),
        ("We use one third-party tool.", 1, {}, (1, "one")),
        ("It grew for three quarters.", 3, {}, (3, "three")),
        ("At that point five people left.", 5, {}, (5, "five")),
        ("Version 1.2.3 is out.", "1.2.3", {"number": 1.2}, (None, "")),
    ],
)
def test_a_number_is_what_its_words_state_or_null(folder, text, words, answers, found):
    assert settled(folder, NUMBER, text, words, **answers) == found


@pytest.mark.parametrize(
    ("text", "words", "answers", "value"),
    [
        ("Order date (YY/MM/DD): 24/03/05", "24/03/05", {"date": "2024-03-05"}, "2024-03-05"),
        ("Am 5. März 2024.", "5. März 2024", {"english": "5 March 2024"}, "2024-03-05"),
        ("Am 5. März 2024.", "5. März 2024", {"english": "6 March 2024", "date": "2024-03-06"}, None),
        ("2024年3月5日", "2024年3月5日", {"english": "March 5, 2024"}, "2024-03-05"),
        ("平成31年4月1日", "平成31年4月1日", {"english": "April 1, 2031", "date": "2031-04-01"}, None),
        ("2 weeks before May 13 1999", "May 13 1999", {"date": "1999-05-13"}, None),
        ("Second printing, July 2018.", "July 2018", {"english": "1 July 2018", "date": "2018-07-01"}, None),
        ("Second printing, July 2018.", "2018-07-01", {}, None),
        ("See you on May 25th.", "May 25th", {"date": "2023-05-25"}, None),
        ("In the spring of 1874.", "spring of 1874", {"english": "15 March 1874", "date": "1874-03-15"}, None),
    ],
)
def test_no_part_of_a_date_is_filled_in(folder, text, words, answers, value):
    assert settled(folder, DATE, text, words, **answers)[0] == value


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("3 March 2024 at 14:30", "2024-03-03T14:30:00"),
        ("4 May 2001 14:05:44 -0400", "2001-05-04T14:05:44-04:00"),
        ("2024-02-29T10:00:00+0530", "2024-02-29T10:00:00+05:30"),
        ("9:15 pm on June 17th, 2023", "2023-06-17T21:15:00"),
    ],
)
def test_a_datetime_has_a_zone_only_if_the_text_gives_one(folder, words, value):
    class Meeting(pydantic.BaseModel):
        start: datetime.datetime

    engine, text = reading(folder, lambda _: {"start": words}), f"It starts on {words}."
    result = engine.extract(text, Meeting)
    assert (result.value.start.isoformat(), text[slice(*result.spans["/start"])]) == (value, words)
    strict = engine.extract(text, record(start={"type": "string", "format": "date-time"}))
    assert strict.value == {"start": value} if result.value.start.tzinfo else "time zone" in strict.error


def test_a_required_figure_that_the_text_lacks_is_an_error(folder):
    guesses = {"total": 100, "day": "2023-01-01"}
    engine, text = reading(folder, lambda _: guesses | {"who": "Ada"}), "Thanks for your order, Ada."
    assert checked(engine, text, record(total=nullable(NUMBER), day=nullable(DATE))).value == dict.fromkeys(guesses)
    assert checked(engine, text, record(total=NUMBER, day=DATE), quote=False).value == guesses
    assert checked(engine, text, record(total=NUMBER | {"x-quote": False})).value == {"total": 100}
    result = engine.extract(text, record(who=STRING, total=NUMBER))
    assert (result.finish_reason, result.value, result.text) == ("error", None, '{"who":"Ada"}')
    assert all(words in result.error for words in ("#/total", "allow null", "x-quote"))


@pytest.mark.parametrize(("highest", "value"), [(11, 4), (12, None)])
def test_a_rating_is_a_judgement(folder, highest, value):
    stars = nullable({"type": "integer", "minimum": 1, "maximum": highest})
    assert checked(reading(folder, lambda _: {"stars": 4}), "Very good.", record(stars=stars)).value == {"stars": value}


@pytest.mark.parametrize(
    ("kind", "text", "written", "value"),
    [
        (float, "Add 1 1/2 cups.", 1.5, 1.5),
        (float, "Add 1/2 cup.", "1/2", 0.5),
        (int, "合計 ４５，０００円", 45_000, 45_000),
        (float, "Add 1/2 cup.", 1.5, 0.5),
        (int, "It pays $150-250k.", 250, 250_000),
        (int, "値引 －５００円", -500, -500),
        (Decimal, "Total 102.40", 102.4, Decimal("102.40")),
        (int, "It pays $150-250k.", "150", 150_000),
        (int | float, "It is 2.5 wide.", 2.5, 2.5),
        (datetime.date | datetime.datetime, "On 3 March 2024.", "3 March 2024", datetime.date(2024, 3, 3)),
        (float, "Tea 12.95 S", 12.95, 12.95),
        (datetime.date, "2015-07-29T17:41:44.747Z INFO up", "2015-07-29T17:41:44.747Z", datetime.date(2015, 7, 29)),
        (list[int], "Backport the fix for CVE-2024-45491 (closes: #1080150).", [1080150], [1080150]),
    ],
)
def test_a_number_or_date_that_code_understands_costs_one_request(folder, kind, text, written, value):
    engine = reading(folder, lambda _: {"it": written})
    result = engine.extract(text, pydantic.create_model("Found", it=(kind, ...)))
    assert (repr(result.value.it), len(engine.prompts)) == (repr(value), 1)


def test_a_late_statement_beats_an_early_guess(folder):
    text = "Nothing to see here.\n" * 40 + "The total is 17.50, due on 3 March 2024."
    stated, guessed = {"total": "17.50", "day": "3 March 2024"}, {"total": 100, "day": "2023-01-01"}
    engine = reading(folder, lambda chunk: stated if "due on 3" in chunk else guessed)
    value = checked(engine, text, record(total=NUMBER, day=DATE), chunk_size=300).value
    assert value == {"total": 17.5, "day": "2024-03-03"}


@pytest.mark.parametrize("written", [12.75, "12,75"])
def test_equal_prices_with_a_decimal_comma_are_each_an_item(folder, written):
    text = "Eine Tageskarte für das ganze Stadtgebiet, gekauft am Automaten im Bahnhof: 12,75 Euro\n" * 10
    engine = reading(folder, lambda chunk: {"prices": [written] * chunk.count("12,75")})
    assert checked(engine, text, record(prices=listing(NUMBER)), chunk_size=250).value == {"prices": [12.75] * 10}


@pytest.mark.parametrize("chunk_size", [130, 300, 5000])
def test_chunks_end_between_records(folder, chunk_size):
    def releases(text):
        found = re.findall(r"tool \((\S+)\).*?-- Ada, (\d+) May", text, re.DOTALL)
        return [{"version": version, "date": f"2024-05-{int(day):02}"} for version, day in found]

    def answer(chunk):
        assert chunk.startswith("tool (") and chunk.rstrip().endswith("2024")
        return {"results": releases(chunk)}

    text = "".join(f"tool (1.{n})\n\n  * A change{' and more' * n}.\n\n -- Ada, {n} May 2024\n\n" for n in range(1, 8))
    engine = reading(folder, answer)
    result = checked(engine, text, listing(record(version=STRING, date=DATE)), chunk_size=chunk_size, max_tokens=500)
    assert result.value == releases(text)
    assert (len(engine.prompts) == 1) == (chunk_size > len(text))


@pytest.mark.parametrize(
    "schema",
    [
        record(["ok"], id=STRING, ok={"type": "boolean"}) | {"dependentRequired": {"id": ["ok"]}},
        record(id=STRING) | {"example": {"$ref": "other.json"}},
        record(id=STRING) | {"patternProperties": {r"^\p{L}x$": STRING}},
    ],
)
def test_a_schema_is_read_as_the_constraint_reads_it(folder, schema):
    result = reading(folder, lambda _: {"id": "A7"}).extract("Order A7.", schema)
    assert result.value["id"] == "A7" and minigen.JsonSchema(schema).matches(result.text)


def test_a_value_never_fits_two_branches_of_a_one_of(folder):
    """Without its note, it would."""
    schema = {"oneOf": [record(["note"], id=STRING, note=kind) for kind in (STRING, NUMBER)]}
    engine = reading(folder, lambda _: {"id": "A7", "note": "urgent"})
    assert checked(engine, "Order A7, urgent.", schema).value == {"id": "A7", "note": "urgent"}
    assert "nothing that fits" in engine.extract("Order A7.", schema).error


def test_without_a_template_a_document_is_still_text(tmp_path):
    engine, prompts = minigen.load(tiny.write_model(tmp_path, template=None)), []
    stream = engine.stream
    engine.stream = lambda prompt, **options: prompts.append(prompt) or stream(prompt, **options)
    engine.extract("Was <s>20</s>, now 15.", record(price=MAYBE), system="Be exact.", max_tokens=20)
    spelled = b"".join(engine.vocabulary.tokens[token] for token in prompts[0])
    assert b"<s>20</s>" in spelled and spelled.startswith(b"Be exact.")


@pytest.mark.parametrize("seed", range(30))
def test_any_schema_and_any_model_give_a_valid_value_or_an_error(tmp_path, seed):
    engine, rng = minigen.load(tiny.write_model(tmp_path, max_position_embeddings=20_000)), random.Random(seed)
    schema, _ = generators.satisfiable(lambda: generators.schema(rng, 2), minigen.JsonSchema)
    schema = record(it=schema, day=nullable(DATE)) if rng.random() < 0.5 and "$ref" not in str(schema) else schema
    text = "a b ab: 2,5 or 10 on 03/04/2023.\n\né 255"
    result = engine.extract(text, schema, temperature=1, seed=seed, max_tokens=60)
    if result.error:
        assert "the text has nothing that fits the schema at #" in result.error
    else:
        jsonschema.Draft202012Validator(schema).validate(result.value)
    free = engine.extract(text, schema, quote=False, temperature=1, seed=seed, max_tokens=60)  # nothing can be lacking
    assert free.error is None or "minItems" in str(schema) or "contains" in str(schema), free.error


STATED = {"1,250.75": 1250.75, "-$40": -40, "twelve": 12, "3 million": 3_000_000, "7": 7}
STATED |= {"3 March 2024": "2024-03-03", "1999-12-31": "1999-12-31"}
NOT_STATED = ["to be agreed", "July 2018", "many", 12345, "2023-01-01", None]


@pytest.mark.parametrize("seed", range(20))
def test_each_figure_is_what_its_span_states(folder, seed):
    """The model points at random words, which the text may lack, and answers later questions at random."""
    rng = random.Random(seed)
    text = "".join(f"It was: {words}. " for words in rng.sample([*STATED, *NOT_STATED[:3]], 7))
    stated = STATED | {digits: int(digits) for digits in re.findall(r"\b\d+\b", text)}
    fields = {key: rng.choice([nullable, nullable, dict, listing])(rng.choice([NUMBER, DATE])) for key in "abc"}

    def answer(_):
        def one(kind):
            fitting = [words for words, value in STATED.items() if isinstance(value, str) == (kind == "date")]
            return rng.choice(fitting * 3 + NOT_STATED)

        kinds = {key: "date" if "date" in str(field) else "number" for key, field in fields.items()}
        found = {key: [one(kind), one(kind)] if "items" in fields[key] else one(kind) for key, kind in kinds.items()}
        return found | {"english": rng.choice(["many to be 5", None]), "number": 12345, "date": "2023-01-01"}

    result = reading(folder, answer).extract(text, record(**fields))
    assert result.finish_reason in ("stop", "incomplete") or "allow null" in result.error
    if result.error is None:
        jsonschema.validate(result.value, record(**fields))
    for pointer, value in scalars(json.loads(result.text)):
        if value is not None:
            assert stated[text[slice(*result.spans[pointer])]] == value


def test_the_model_is_shown_full_width_digits_in_ascii_and_a_quote_keeps_its_own(folder):
    engine = reading(folder, lambda chunk: {"room": re.search(r"[0-9]+号室", chunk)[0]})
    assert checked(engine, "場所は１２号室です。", record(room=STRING)).value == {"room": "１２号室"}


def test_a_list_of_numbers_is_never_offered_null(folder):
    wishes = writes('{"bugs": [null, null]}', after="\nassistant:")
    engine = scripted(folder, wishes)
    result = engine.extract("Closes #42.", record(bugs=listing({"type": "integer"})), max_tokens=20)
    assert b"[null" not in b"".join(engine.vocabulary.tokens[token] for token in result.tokens)


def test_words_that_the_model_cannot_translate_may_still_have_a_scale(folder):
    answers = {"it": "2 mil millones", "english": "2 mil millones", "number": 2_000_000_000}
    result = reading(folder, lambda _: answers).extract("Son 2 mil millones.", record(it={"type": "integer"}))
    assert result.value == {"it": 2_000_000_000}
