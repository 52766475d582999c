import itertools
import json
import random
import re

import pytest
import tiny

import minigen
from minigen.extract import merging, names
from minigen.extract.chunks import cut
from minigen.extract.extraction import extract
from minigen.extract.grounding import Grounder
from minigen.extract.nodes import Node, loads
from minigen.extract.reader import BATCHES_AHEAD
from minigen.extract.shapes import Shape
from tests.extract.readers import MAYBE, STRING, checked, listing, reading, record
from tests.generators import heavy

INTEGER = {"type": "integer"}
LINE = record(name=STRING, count=INTEGER)


def invoice_lines(chunk):
    return [{"name": name, "count": int(count)} for name, count in re.findall(r"\* (\w+) x(\d+);", chunk)]


@pytest.mark.parametrize("seed", range(40))
def test_pieces_cover_the_text_and_overlap(seed):
    rng = random.Random(seed)
    text = "".join(rng.choices(rng.sample(["word", " ", "\n", "end. ", "山", "。"], 3), k=rng.randrange(1, 2000)))
    most = rng.choice([60, 250])
    chunks = list(cut(text, (0, len(text)), 250, lambda chunk: len(chunk) <= most))
    assert (chunks[0][0], chunks[-1][1]) == (0, len(text))
    assert all(end - start <= most for start, end in chunks)
    assert all(one[0] < other[0] <= one[1] - (one[1] - one[0]) // 6 for one, other in itertools.pairwise(chunks))
    assert sum(end - start for start, end in chunks) <= 3 * len(text)


@pytest.mark.parametrize("gap", [" ", *heavy("\n", "\n\n", ". ", "山")])
def test_no_item_is_lost_or_cut_on_a_border(folder, gap):
    rng = random.Random(gap)
    listed = [f"N{number}{gap}M{number}{gap}Q" for number in range(40)]
    text = "".join(name + gap + f"word{gap}" * rng.randrange(9) for name in listed)
    whole_or_part = rf"N\d+{gap}M\d+{gap}Q|^[^Nw]*Q|N[^Q]*$"
    engine = reading(folder, lambda chunk: {"results": ["Nobody", *reversed(re.findall(whole_or_part, chunk))]})
    result = checked(engine, text, listing(STRING), chunk_size=250)
    assert (result.value, result.finish_reason) == (listed, "stop")
    assert len(engine.prompts) > 3


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("Prices: 5, 3.50, 7", [5, 3.5, 7]),
        ("59.9 N, −10.7 E", [59.9, -10.7]),
        ("Paid $30, then $45, then $2,000.", [30, 45, 2000]),
        ("We had 4, then a dozen, then 2, then zero.", [4, 12, 2, 0]),
    ],
)
def test_numbers_keep_their_order_however_they_are_spelled(folder, text, values):
    engine = reading(folder, lambda _: {"results": values})
    assert checked(engine, text, listing({"type": "number"})).value == values


def test_a_number_that_the_text_does_not_state_is_no_item(folder):
    engine = reading(folder, lambda _: {"results": [4, 99, 77, 2]})
    assert checked(engine, "We had 4, then 9, then 2.", listing({"type": "number"})).value == [4, 2]


def test_progress_ends_with_all_chunks_read(folder):
    calls = []
    engine = reading(folder, lambda _: {"results": [], "total": "1,234", "number": 1234})
    text, schema = "It is 1,234. " * 200, record(total={"type": "number"}, names=listing(STRING))
    checked(engine, text, schema, progress=lambda *counts: calls.append(counts))
    assert calls[-1][0] == calls[-1][1] > 3 and all(done <= total for done, total in calls)
    assert len(set(calls)) == len(calls)


def test_closing_the_engine_cancels_an_extraction(folder):
    engine = reading(folder, lambda _: {"results": []})
    text = "Nothing to see. " * 300
    result = engine.extract(text, listing(STRING), progress=lambda done, _: done and engine.close())
    assert (result.finish_reason, result.value) == ("cancelled", None)


def test_equal_amounts_and_labels_are_each_an_item(folder):
    rng = random.Random(0)
    text = "".join(f"A guest paid $1,200.00 and was {rng.choice(['glad', 'sad'])} about it.\n" for _ in range(40))
    for item, answer in [
        ({"type": "number"}, lambda chunk: [1200] * chunk.count("1,200.00")),
        ({"type": "boolean"}, lambda chunk: [word == "glad" for word in re.findall("glad|sad", chunk)]),
    ]:
        engine = reading(folder, lambda chunk, answer=answer: {"results": answer(chunk)})
        assert checked(engine, text, listing(item)).value == answer(text)


def test_the_cells_of_a_row_may_be_equal(folder):
    rows = [["Ann", "Rome", "Rome"], ["Cy", "yes", "yes"]]
    engine = reading(folder, lambda _: {"results": rows})
    assert checked(engine, "\n".join(map("|".join, rows)), listing(listing(STRING))).value == rows


def test_equal_strings_are_one_item(folder):
    engine = reading(folder, lambda chunk: {"results": re.findall("kiwi|fig", chunk)})
    result = checked(engine, "kiwi and fig and kiwi. " * 30, record(fruit=listing(STRING)))
    assert (result.value, result.spans) == ({"fruit": ["kiwi", "fig"]}, {"/fruit/0": (0, 4), "/fruit/1": (9, 12)})


@pytest.mark.parametrize("quote", [True, False])
@pytest.mark.parametrize("gap", ["\n", " "])
def test_equal_lines_of_an_invoice_are_each_an_item(folder, gap, quote):
    rng = random.Random(1)
    text = "".join(
        f"* {rng.choice(['bolt', 'nut'])} x{rng.choice([2, 5])}; from our usual stock{gap}" for _ in range(30)
    )
    engine = reading(folder, lambda chunk: {"lines": invoice_lines(chunk)})
    result = checked(engine, text, record(lines=listing(LINE)), quote=quote, max_tokens=700)
    assert result.value == {"lines": invoice_lines(text)}
    places = [span for pointer, span in result.spans.items() if pointer.endswith("name")]
    assert places == [found.span() for found in re.finditer("bolt|nut", text) if quote]


def test_repeats_and_limits(folder):
    text = "* bolt x2;\n* nut x5;\n* bolt x2;\n* pin x1;"
    engine = reading(folder, lambda chunk: {"results": [*invoice_lines(chunk) * 2, {"name": "gear", "count": 1}]})
    bolt, nut, _, pin = invoice_lines(text)
    assert checked(engine, text, listing(LINE)).value == [bolt, nut, bolt, pin]
    assert checked(engine, text, listing(LINE, uniqueItems=True)).value == [bolt, nut, pin]
    assert checked(engine, text, listing(LINE, maxItems=2)).value == [bolt, nut]


def test_numbers_in_an_overlap_count_once(folder):
    numbers = [7, 7, 12.5, 300] * 15
    text = "".join(f"The meter was read, and showed {number}\n" for number in numbers)
    engine = reading(folder, lambda chunk: {"results": [json.loads(number) for number in re.findall(r"[\d.]+", chunk)]})
    assert checked(engine, text, listing({"type": "number"})).value == numbers


def test_min_items_holds_for_the_whole_text(folder):
    text = "".join(f"{name}. " + "Nothing to see. " * 30 for name in ("Ada", "Bob", "Cy"))
    engine = reading(folder, lambda chunk: {"results": re.findall("Ada|Bob|Cy", chunk)})
    assert checked(engine, text, listing(STRING, minItems=3)).value == ["Ada", "Bob", "Cy"]
    short = engine.extract(text, record(people=listing(STRING, minItems=4)))
    assert (short.finish_reason, short.value, short.text) == ("error", None, '{"people":["Ada","Bob","Cy"]}')
    assert "#/people" in short.error and "minItems" in short.error
    assert checked(engine, text, record(["names"], names=listing(STRING, minItems=1) | {"items": LINE})).value == {}


def test_a_bad_row_costs_only_itself_and_is_reported(folder):
    people = [{"name": "Ada", "town": "Paris"}, {"name": "Bob", "town": "York"}, {"name": "Cy", "town": "Rome"}]
    engine, text = reading(folder, lambda _: {"results": people}), "Ada lives in Leeds.\nBob lives in York."
    result = checked(engine, text, listing(record(name=STRING, town=STRING)))
    assert (result.value, result.finish_reason) == ([people[1]], "incomplete")
    assert {each.pointer: each.value for each in result.dropped} == {
        "/0/name": "Ada",
        "/0/town": "Paris",
        "/2/name": "Cy",
        "/2/town": "Rome",
    }
    result = checked(engine, text, listing(record(name=STRING, town=MAYBE)))
    assert (result.value, result.finish_reason) == ([{"name": "Ada", "town": None}, people[1]], "stop")


def test_the_default_budget_does_not_cut_a_long_table(tmp_path):
    engine = reading(
        tiny.write_model(tmp_path, max_position_embeddings=4096), lambda chunk: {"lines": invoice_lines(chunk)}
    )
    text = "".join(f"* part{number} x{number}; from our usual stock\n" for number in range(30))
    result = checked(engine, text, record(lines=listing(LINE)))
    assert (result.value, result.finish_reason) == ({"lines": invoice_lines(text)}, "stop") and len(result.tokens) > 512


def test_a_nested_list_goes_on_across_pieces(folder):
    teams = [{"team": f"T{team}", "people": [f"P{team}x{one}" for one in range(14)]} for team in range(3)]
    text = ""
    for team in teams:
        text += f"# {team['team']}\n" + "".join(
            f"{name} has worked here for many years, and likes it a lot.\n" for name in team["people"]
        )

    def answer(chunk):
        parts = [(re.match(r"(T\d|)", part)[0], re.findall(r"P\dx\d+", part)) for part in chunk.split("# ")]
        return {"teams": [{"team": team or "unknown", "people": people} for team, people in parts if team or people]}

    schema = record(teams=listing(record(team=STRING, people=listing(STRING))))
    assert checked(reading(folder, answer), text, schema).value == {"teams": teams}


def test_single_fields_beside_a_list_in_a_text_beyond_the_context(folder):
    filler = "Nothing to see here at all.\n" * 70
    text = f"* bolt x2;\n{filler}Buyer Ada\n{filler}Buyer Bob\n* nut x5;\nTotal 77"

    def answer(chunk):
        buyer, total = re.search(r"Buyer (\w+)", chunk), re.search(r"Total (\d+)", chunk)
        found = {"buyer": buyer[1] if buyer else "unknown", "total": int(total[1]) if total else 0}
        return found | {"lines": invoice_lines(chunk), "paid": True if total else None}

    engine = reading(folder, answer)
    assert len(engine.tokenize(text)) > engine.context
    schema = record(buyer=STRING, lines=listing(LINE), total=INTEGER, paid={"type": "boolean"}, seller=MAYBE)
    value = {"buyer": "Ada", "lines": invoice_lines(text), "total": 77, "paid": True, "seller": None}
    assert checked(engine, text, schema).value == value


def test_a_small_cache_makes_small_pieces(folder):
    engine = reading(folder, lambda chunk: {"results": re.findall(r"N\d+Q", chunk)}, kv_cache_bytes=400 * 512)
    listed = [f"N{number}Q" for number in range(30)]
    assert engine.context == 400
    assert checked(engine, " and then we met with ".join(listed), listing(STRING)).value == listed


def test_examples_are_shown_where_the_context_has_room(folder, tmp_path):
    roomy = tiny.write_model(tmp_path, max_position_embeddings=4096)
    for model, has_examples in [(roomy, True), (folder, False)]:
        engine = reading(model, lambda _: {"results": ["brass", "Ada"]})
        assert checked(engine, "We met Ada.", record(people=listing(STRING))).value == {"people": ["Ada"]}
        assert ("brass" in engine.prompts[-1]) == has_examples


def test_a_piece_that_is_cut_short_is_reported(folder):
    engine = reading(folder, lambda chunk: {"results": re.findall(r"N\d+Q", chunk)})
    text = "N1Q. " + "Nothing to see. " * 40 + " ".join(f"N{number}Q" for number in range(2, 20)) + " Nothing." * 60
    assert checked(engine, text, listing(STRING), max_tokens=40).finish_reason == "length"
    assert checked(engine, text, listing(STRING), max_tokens=300).finish_reason == "stop"


def test_pieces_share_a_batch_and_leave_nothing_behind(folder):
    engine, seen, running = reading(folder, lambda _: {"results": []}, max_batch=4), [], []
    engine._batch.before_accept = lambda _: running.append(engine.running)

    def progress(done, total):
        seen.append((done, engine.running + engine.waiting))
        if done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        extract(engine, "Nothing to see. " * 300, listing(STRING), progress=progress)
    done, alive = zip(*seen)
    assert list(done) == sorted(done) and max(running) == 4 and max(alive) <= 4 * BATCHES_AHEAD
    assert engine.running == engine.waiting == 0


def test_a_piece_that_fails_is_an_error_that_keeps_the_rest(folder, expects_fallback):
    def answer(chunk):
        if "boom" in chunk:
            raise ValueError("boom")
        return {"results": re.findall("Ada", chunk)}

    result = extract(reading(folder, answer), "Ada. " + "Nothing to see. " * 40 + "boom", listing(STRING))
    assert (result.finish_reason, result.value, result.text) == ("error", None, '["Ada"]')
    assert "boom" in result.error


CLUBS = ["Chess Club", "Golf Club", "Book Club"]


def spread(sentences):
    return "".join(f"{words}. " + "Nothing to see. " * 50 for words in sentences)


def test_in_a_long_text_a_name_must_be_listed_alone_too(folder):
    """Where a chunk has no club, the model lists something else."""
    engine = reading(folder, lambda chunk: {"results": re.findall(r"\w+ Club|(?<=Take a )\w+", chunk)})
    result = checked(engine, spread([f"We like the {club}" for club in CLUBS] + ["Take a chair"]), listing(STRING))
    assert result.value == CLUBS and {each.value for each in result.dropped} == {"chair"}


def test_names_that_need_their_sentence_are_kept(folder):
    films = ["Up", "Heat", "Jaws", "Cars"]
    engine = reading(folder, lambda chunk: {"results": re.findall(r"(?<=We saw )\w+", chunk)})
    assert checked(engine, spread(f"We saw {film}" for film in films), listing(STRING)).value == films


def test_what_both_answers_list_needs_no_check(folder):
    protocols = ["FTP", "HTTP", "HTTPS", "IMAP", "LDAP", "MQTT", "POP3", "SFTP", "SMTP", "TELNET"]
    engine = reading(
        folder, lambda chunk: {"results": re.findall(r"\b(?:FTP|HTTPS?)" if len(chunk) < 9 else "[A-Z3]{3,}", chunk)}
    )
    result = checked(engine, f"It supports {', '.join(protocols)} and more.", listing(STRING))
    assert (result.value, result.dropped) == (protocols, [])


@pytest.mark.parametrize("gap", ["\n", "\n- ", " "])
def test_a_list_of_sentences_is_read_once(folder, gap, monkeypatch):
    monkeypatch.setattr(names, "surely_asks_for_names", lambda *_: False)
    steps = ["Mix the flour and the salt.", "Bake for an hour."]
    engine = reading(folder, lambda _: {"steps": steps, "results": ["flour", "salt"]})
    assert checked(engine, gap.join(["Procedure:", *steps]), record(steps=listing(STRING))).value == {"steps": steps}
    assert len(engine.prompts) == 1


def test_lines_that_were_copied_for_names_give_way_to_the_names(folder, monkeypatch):
    monkeypatch.setattr(names, "surely_asks_for_names", lambda *_: True)
    lines = ["Is it warm in Rome?", "Will it rain in Oslo?"]
    engine = reading(folder, lambda _: {"cities": lines, "results": ["Rome", "Oslo"]})
    assert checked(engine, "\n".join(lines), record(cities=listing(STRING))).value == {"cities": ["Rome", "Oslo"]}


def test_a_paragraph_is_searched_for_names_apart_from_the_subject_before_it(folder):
    wanted = "The orchard by the old mill sells kiwi from the first of May, and its owner gives tours on Sundays."
    engine = reading(folder, lambda chunk: {"results": ["kiwi"] if chunk.startswith(wanted) else []})
    for length in range(420, 520, 33):
        for ending in ["\n\n", ".\n\n", ".\r\n \r\n"]:
            other = " ".join(["word"] * length) + ending
            assert checked(engine, f"{other}{wanted}\n\n{other[-99:]}", listing(STRING)).value == ["kiwi"]


@pytest.mark.parametrize("later", [[500, 700], [700], [700, 500]])
def test_rows_that_share_a_quote_across_a_border_are_all_kept(later):
    text, row = (
        "Some news first. Acme paid 500 in May. It paid 700 in June.",
        record(who=STRING, paid={"type": "number"}),
    )
    shape = Shape.of(minigen.JsonSchema(listing(row)), True)
    merged = Node(shape, [], (0, len(text)))
    for chunk, amounts in [((0, 39), [500]), ((17, len(text)), later)]:
        answer = Node.of(shape, loads(json.dumps([{"who": "Acme", "paid": paid} for paid in amounts])), chunk)
        Grounder(text, chunk).place(answer)
        merging.absorb(merged, answer, text)
    merging.tidy(merged, text)
    assert sorted(item["paid"] for item in json.loads(merged.json())) == [500, 700]


@pytest.mark.parametrize(
    "noise", ["1e30 and a half", "万" * 1200, "hundred " * 1200], ids=["large", "numerals", "words"]
)
def test_absurd_numbers_do_not_hide_the_others(folder, noise):
    engine = reading(folder, lambda chunk: {"seats": 42 if "42" in chunk else None})
    assert checked(engine, f"42 seats. {noise}", record(seats={"type": ["integer", "null"]})).value == {"seats": 42}
