"""What an app uses: functions as tools, histories, typed options, scores, and the logits processor."""

import contextlib
import dataclasses
import datetime
import enum
import functools
import json
import math
import re
import sqlite3
import subprocess
import sys
import threading
import typing
from pathlib import Path

import mlx.core as mx
import pydantic
import pytest

import minigen
from minigen import Choice, Regex, Request, RequestError
from minigen.api.options import GenerateOptions
from minigen.chat.functions import FunctionTool
from tests.chat.templates import FAMILIES, tagged
from tests.scripted import scripted, writes


class Meal(enum.Enum):
    LUNCH = "lunch"
    DINNER = "dinner"


@dataclasses.dataclass
class Guest:
    name: str


BOOKING = ("book", {"day": "2024-03-03", "meal": "dinner", "guest": {"name": "Ada"}})


@pytest.fixture(scope="module")
def tagged_folder(tmp_path_factory):
    return FAMILIES["added"].folder(tmp_path_factory.mktemp("tagged"))


@pytest.fixture
def bookings():
    return []


@pytest.fixture
def book(bookings):
    def book(day: datetime.date, meal: Meal, guest: Guest, seats: int = 2) -> dict:
        """Book a table.

        Args:
            day: When they come.
            seats: How many,
                with children.
        """
        bookings.append((day, meal, guest, seats))
        return {"table": 7, "day": day}

    return book


def in_turns(folder, *turns):
    """A model that writes these turns, and then the last one again."""
    scripts = [writes(turn, after="assistant\n") for turn in turns]
    return scripted(folder, lambda text: scripts[min(text.count(b"assistant\n"), len(turns)) - 1](text))


def test_a_function_describes_itself(book):
    described = Request("Hi.", tools=[book]).tools[0]["function"]
    fields = described["parameters"]["properties"]
    assert (described["name"], described["description"]) == ("book", "Book a table.")
    assert described["parameters"]["required"] == ["day", "meal", "guest"]
    assert fields["day"] == {"type": "string", "format": "date", "description": "When they come."}
    assert fields["seats"]["description"] == "How many, with children."


def test_a_function_that_cannot_be_described_has_its_argument_named(monkeypatch, book):
    def untyped(city): ...
    def many(*cities: str): ...
    def locked(lock: threading.Thread): ...

    for function, name in [(untyped, "city"), (many, "cities"), (locked, "lock")]:
        with pytest.raises(RequestError, match=f"argument '{name}' of the tool '{function.__name__}'"):
            Request("Hi.", tools=[function])
    monkeypatch.setitem(sys.modules, "pydantic", None)
    with pytest.raises(RequestError, match="pip install pydantic"):
        Request("Hi.", tools=[book])


def test_act_runs_calls_with_typed_arguments_and_keeps_a_plain_history(tagged_folder, book, bookings):
    engine = in_turns(tagged_folder, tagged([BOOKING]), "done")
    result = engine.act("Book it.", [book], system="Be brief.", constraint=Choice(["done", "failed"]))
    assert (result.value, result.finish_reason) == ("done", "stop")
    assert bookings == [(datetime.date(2024, 3, 3), Meal.DINNER, Guest("Ada"), 2)]
    history = json.loads(json.dumps(result.history))
    assert history == result.history and history[-1] == result.message
    assert [message["role"] for message in history] == ["system", "user", "assistant", "tool", "assistant"]
    assert json.loads(history[3]["content"]) == {"table": 7, "day": "2024-03-03"}
    assert engine.act([*history, {"role": "user", "content": "Thanks."}], [book]).history[:5] == history


def test_an_exception_goes_back_to_the_model(tagged_folder):
    def divide(by: int) -> float:
        return 1 / by

    result = in_turns(tagged_folder, tagged([("divide", {"by": 0})]), "No.").act("Go.", [divide])
    assert (result.history[2]["content"], result.text) == ("ZeroDivisionError: division by zero", "No.")


def test_prose_after_the_arguments_still_describes_a_function():
    def add(a: int, b: int):
        """Add two numbers, unlike
        :func:`subtract`: which does not.

        Parameters
        ----------
        a, b : int
            A term.

        Never call this twice.
        """

    described = Request("Hi.", tools=[add]).tools[0]["function"]
    assert described["description"].endswith("which does not.\n\nNever call this twice.")
    assert [field["description"] for field in described["parameters"]["properties"].values()] == ["A term."] * 2


def test_an_omitted_argument_gets_the_functions_own_default(tagged_folder):
    seen = {}

    def note(key: str, store: dict = seen):
        store[key] = 1

    in_turns(tagged_folder, tagged([("note", {"key": "a"})]), "Done.").act("Go.", [note])
    assert seen == {"a": 1}


def test_act_refuses_what_it_cannot_run(engine):
    async def fetch(): ...
    async def pages():
        yield

    class Client:
        async def __call__(self): ...

    for tool in [fetch, pages, Client(), functools.wraps(fetch)(lambda: fetch())]:
        with pytest.raises(RequestError, match="is async"):
            engine.act("Go.", [tool])
    with pytest.raises(RequestError, match="tools must be a list"):
        engine.act("Go.", None)


def test_the_last_calls_are_not_run(tagged_folder, book, bookings):
    result = in_turns(tagged_folder, tagged([BOOKING])).act("Book it.", [book], max_rounds=3)
    assert (len(bookings), result.finish_reason, len(result.tool_calls)) == (2, "tool_calls", 1)


def test_a_call_that_the_budget_shaped_is_not_run(tagged_folder):
    said = []

    def say(words: str) -> None:
        said.append(words)

    engine = in_turns(tagged_folder, tagged([("say", {"words": "the quick brown fox jumps over a very lazy dog"})]))
    result = engine.act("Go.", [say], max_tokens=60)
    assert (result.finish_reason, len(result.tool_calls), said) == ("length", 1, [])


def test_the_typed_options_are_those_of_a_request():
    fields = {field.name for field in dataclasses.fields(Request)}
    assert set(GenerateOptions.__annotations__) == fields - {"prompt", "constraint"}
    with pytest.raises(RequestError, match="max_token"):
        Request("x", max_token=3)


@pytest.mark.heavy
def test_mypy_checks_options_and_knows_values(tmp_path):
    pytest.importorskip("mypy")
    lines = ["import minigen", "class City: name: str", "engine = minigen.load('m')"]
    lines += [f"engine.{method}('x', max_token=3)" for method in ("generate", "stream")]
    lines += ["engine.act('x', [], seed='a')", "engine.extract('x', City, quotes=False)"]
    lines += ["reveal_type(engine.extract('x', City, system='s').value)", "engine.generate('x', system='s', top_k=3)"]
    (tmp_path / "app.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "app.py"]
    output = subprocess.run(command, cwd=Path(minigen.__file__).parents[1], capture_output=True, text=True).stdout
    assert set(re.findall(r"app.py:(\d+): error", output)) == {"4", "5", "6", "7"}
    assert 'Revealed type is "app.City' in output


def test_a_type_or_a_dict_stands_for_its_schema(folder):
    engine = scripted(folder, writes('{"name": "Ada"}', after="assistant:"))
    assert engine.generate("Who?", constraint=Guest).value == Guest("Ada")
    assert engine.generate("Who?", constraint={"required": ["name"]}).value == {"name": "Ada"}
    with pytest.raises(RequestError, match=re.escape("Regex('a+')")):
        Request("x", constraint="a+")


@pytest.mark.parametrize(
    ("field", "prompt", "options", "is_shown"),
    [
        ({"description": "The author"}, "Who?", {}, True),
        ({"description": "The author"}, "Who?", {"show_schema": False}, False),
        ({"description": "The author"}, "Who?", {"raw": True}, False),
        ({"description": "The author"}, [5, 6], {}, False),
        ({"const": {"description": "a value"}}, "Who?", {}, False),
        ({}, "Who?", {"show_schema": True}, True),
    ],
)
def test_a_schema_with_a_description_is_shown(field, prompt, options, is_shown, engine):
    tokens = engine.tokenize(prompt, constraint={"properties": {"description": field}}, **options)
    assert (b"properties" in b"".join(engine.vocabulary.tokens[token] for token in tokens)) == is_shown


def test_a_system_text_is_left_out_only_where_the_history_starts_with_it(engine):
    def copies(content):
        tokens = engine.tokenize([{"role": "system", "content": content}], system="use French.")
        return b"".join(engine.vocabulary.tokens[token] for token in tokens).count(b"use French.")

    contents = ["Never use French.", "use French. Or not.", "use French.", "use French.\n\nBe brief."]
    assert list(map(copies, contents)) == [2, 2, 1, 1]


def test_classify_scores_each_label_with_its_end(engine):
    labels, prompt, odds = ["ab", "abc", "", "kiwi and"], engine.tokenize("Which?"), {}
    for label in labels:
        tokens = [*engine._prompter.tokenizer.canonical(label.encode()), 1]
        logits = engine.logits([*prompt, *tokens])[len(prompt) - 1 :]
        odds[label] = math.exp(sum((row[token] - mx.logsumexp(row)).item() for row, token in zip(logits, tokens)))
    found = engine.classify("Which?", labels)
    assert list(found) == sorted(labels, key=odds.get, reverse=True)
    assert found == pytest.approx({label: odds[label] / sum(odds.values()) for label in labels}, rel=1e-2)
    for labels, options in [([], {}), ("ab", {}), (["a"], {"temperature": 2})]:
        with pytest.raises(RequestError, match="labels|temperature"):
            engine.classify("Which?", labels, **options)


def tide(key: str, port: str) -> str:
    """The next high tide."""
    return f"{key} {port}"


class Tide:
    def __call__(self, port: str) -> str:
        """The next high tide."""
        return f"k {port}"


def renamed(function, name):
    function.__name__ = name
    return function


@pytest.mark.parametrize(
    ("tool", "name"),
    [
        (functools.update_wrapper(functools.partial(tide, "k"), tide), "tide"),
        (renamed(functools.partial(tide, key="k"), "north"), "north"),
        (Tide(), "Tide"),
    ],
)
def test_a_callable_has_its_own_signature_name_and_words(tool, name):
    spec = FunctionTool(tool).spec["function"]
    assert (spec["name"], spec["description"]) == (name, "The next high tide.")
    assert list(spec["parameters"]["properties"]) == ["port"] and FunctionTool(tool).run({"port": "Oslo"}) == "k Oslo"


@pytest.mark.parametrize("is_dataclass", [False, True])
def test_a_class_with_fields_is_described_by_them(is_dataclass):
    class Order(*[] if is_dataclass else [pydantic.BaseModel]):
        dish: typing.Annotated[str, pydantic.Field(description="What to cook")]
        sides: list[str] = (dataclasses.field if is_dataclass else pydantic.Field)(default_factory=list)

    tool = FunctionTool(dataclasses.dataclass(Order) if is_dataclass else Order)
    spec = tool.spec["function"]
    assert spec["description"] == "" and spec["parameters"]["properties"]["dish"]["description"] == "What to cook"
    assert json.loads(tool.run({"dish": "soup"})) == {"dish": "soup", "sides": []}


def test_a_tool_s_value_is_told_as_data_or_fails_aloud(caplog):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        values = {"rows": database.execute("select 1 as n").fetchall(), "object": Tide()}

    def look(name: str):
        return values[name]

    assert json.loads(FunctionTool(look).run({"name": "rows"})) == [{"n": 1}]
    assert "returned a Tide" in FunctionTool(look).run({"name": "object"})
    assert FunctionTool(look).run({"name": "x"}) == "KeyError: 'x'" and "return values[name]" in caplog.text


def test_a_callback_may_cancel_or_raise(engine):
    first, second = (
        engine.submit(Request("a", max_tokens=count, constraint=Regex(f"a{{{count}}}"))) for count in (2, 900)
    )
    done = threading.Event()
    engine.follow(second, lambda: second.result and done.set())
    engine.follow(first, lambda: first.result and (engine.cancel(second), 1 / 0))
    assert done.wait(60) and second.result.finish_reason == "cancelled"
    assert engine.generate("a", max_tokens=2).error is None


def test_the_spelling_of_an_escape_stays_in_a_message(engine):
    text = r"\ufdd0\ufdd1\ufdd2"
    assert text.encode() in b"".join(engine.vocabulary.tokens[token] for token in engine.tokenize(text))


def test_scores_share_one_pass_and_the_cached_prefix(engine, monkeypatch):
    instructions, labels = "Say how the writer feels about the thing. " * 3, ["good", "not good", "bad"]
    expected = []
    for label in labels:
        prompt, tokens = engine.tokenize(instructions + "Two."), engine._prompter.tokenizer.canonical(label.encode())
        logits = engine.logits([*prompt, *tokens])[len(prompt) - 1 :]
        expected.append(sum((row[token] - mx.logsumexp(row)).item() for row, token in zip(logits, tokens)))
    engine.score(instructions + "One.", labels)
    fed, model = [], type(engine._batch.model)
    call = model.__call__
    monkeypatch.setattr(model, "__call__", lambda self, ids, *rest: fed.append(len(ids)) or call(self, ids, *rest))
    assert engine.score(instructions + "Two.", labels) == pytest.approx(expected, abs=1e-3)
    assert len(fed) == 1 and fed[0] < len(prompt) / 2


def test_the_last_space_of_a_prompt_belongs_to_the_label(smollm):
    apart = smollm.score("The largest planet is", [" Jupiter", " Mars"], raw=True)
    assert smollm.score("The largest planet is ", ["Jupiter", "Mars"], raw=True) == pytest.approx(apart, abs=1e-3)
