"""The trace page, in a real browser."""

import json
import math
import os
import shutil

import mlx.core as mx
import pytest
from selenium import webdriver
from selenium.webdriver.common.keys import Keys

import minigen
from minigen.cli import trace
from tests.chat.templates import FAMILIES
from tests.chat.test_stages import CALLS, TOOLS
from tests.scripted import scripted, writes

HOSTILE = "</script><img src=x onerror=alert(1)><!-- TRACE_AS_JSON & \u2028é"


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("there is no Chromium")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for argument in ["--headless", "--disable-dev-shm-usage", "--disable-background-networking"]:
        options.add_argument(argument)
    if os.geteuid() == 0:  # Chromium refuses to start its sandbox as root
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def find(browser):
    yield lambda selector: browser.find_elements("css selector", selector)
    assert browser.get_log("browser") == []


def finished(engine, prompt, **options):
    job = engine.submit(minigen.Request(prompt, logprobs=10, **options))
    engine._wait_for(job)
    return job


def percent(text):
    return 0 if text == "–" else float(text.strip("<%")) / 100


def content(element):
    return element.get_attribute("textContent")


@pytest.fixture
def opened(browser, find, tmp_path, request):
    """Open a job's page, check it against the result, and give its summary. Screenshots go to $MINIGEN_SCREENSHOTS."""

    def open_page(job):
        trace.write(tmp_path / "page.html", job)
        for width in (390, 1000):
            metrics = {"width": width, "height": 1100, "deviceScaleFactor": 1, "mobile": False}
            browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
            browser.get((tmp_path / "page.html").as_uri())
            assert browser.execute_script("return document.documentElement.scrollWidth") <= width
            assert all(cell.size["height"] < 30 for cell in find("td.token"))
            assert find("#table")[0].location["y"] - find("#slider")[0].location["y"] < 250
            if folder := os.environ.get("MINIGEN_SCREENSHOTS"):
                browser.save_screenshot(f"{folder}/{request.node.name}-{width}.png")
        result, shown = job.result, dict(zip(map(content, find("#request dt")), map(content, find("#request dd"))))
        assert (shown.get("Answer", ""), shown.get("Thought")) == (result.text, result.reasoning)
        assert len(find("#tokens button")) == len(result.tokens) and "\\x" not in content(find("#tokens")[0])
        assert bool(find("del")) == (result.finish_reason == "repetition")
        summary = content(find("#summary")[0])
        assert f"The answer has {len(result.tokens)} token" in summary
        return summary

    return open_page


def answering(folder, *texts, **options):
    return finished(scripted(folder, writes(*texts, after="assistant:")), "Go.", **options)


@pytest.mark.heavy
def test_the_figures_are_those_of_the_engine(command, engine, browser, find, tmp_path):
    pattern, page = r"[a-z]{4} \d{3}", tmp_path / "page.html"
    plain = command("generate", "Hello.", "--regex", pattern, "--system", "Be brief.")[1]
    assert command("generate", "Hello.", "--regex", pattern, "--system", "Be brief.", "--trace", page)[1] == plain
    browser.get(page.as_uri())
    assert list(map(content, find("#request dd"))) == ["Be brief.", "Hello.", pattern, plain.strip()]
    chips, guide = find("#tokens button"), minigen.Regex(pattern).compile(engine.vocabulary)
    assert "".join(map(content, chips)) == plain.strip().replace(" ", "␣")

    result = engine.generate("Hello.", constraint=minigen.Regex(pattern), system="Be brief.")
    tokens, state, kept = engine.tokenize("Hello.", system="Be brief."), guide.start, []
    opening = content(find("#title")[0])
    for chip, token in zip(chips, result.tokens, strict=True):
        chip.click()
        chances, mask = mx.softmax(engine.logits(tokens)[-1]), guide.mask(state)
        kept.append((chances * mask).sum().item())
        shown = [percent(content(cell)) for cell in find("#rows td:nth-child(3)")]
        assert shown[:10] == pytest.approx(sorted(chances.tolist(), reverse=True)[:10], abs=2e-4)
        assert sum(shown) == pytest.approx(1, abs=2e-3)
        after = percent(content(find(".chosen td:nth-child(4)")[0]))
        assert after == pytest.approx(chances[token].item() / kept[-1], abs=2e-3)
        assert f"allowed {mask.sum().item()} token" in content(find("#facts dd")[0])
        assert (find("#rows tr")[0].get_attribute("class") == "forbidden") == (not mask[chances.argmax()])
        tokens, state = [*tokens, token], guide.advance(state, token)
    assert opening.startswith(f"Step {kept.index(min(kept)) + 1} of {len(kept)}")

    chips[0].click()
    browser.switch_to.active_element.send_keys(Keys.RIGHT, Keys.RIGHT, Keys.LEFT)
    assert browser.switch_to.active_element == chips[1] and find("#slider")[0].get_attribute("value") == "2"
    find("#slider")[0].send_keys(Keys.END)
    assert chips[-1].get_attribute("aria-current")


@pytest.mark.parametrize(
    "flags", [[], ["--choice", HOSTILE], ["--regex", ""], ["--grammar", 'root ::= "(" root? ")"'], ["--schema", "true"]]
)
def test_any_constraint_and_any_text(command, browser, find, tmp_path, flags):
    status, out, _ = command("generate", HOSTILE, "--max-tokens", 70, "--trace", tmp_path / "page.html", *flags)
    browser.get((tmp_path / "page.html").as_uri())
    assert status == 0 and content(find("#request dd")[0]) == HOSTILE
    assert not find("img") and bool(find("#rows tr")) == (out != "\n")


def test_the_summary_says_why_the_model_was_overruled(folder, opened, find):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    summary = opened(answering(folder, "Sure", '{"city":"大阪"}', constraint=schema))
    assert "step 1: the model wanted S (100.00%), but the answer must start with {" in summary
    assert "大··阪" in content(find("#tokens")[0])


def test_a_comma_cannot_follow_the_last_value(folder):
    schema = {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a"]}
    last = list(trace.Trace(answering(folder, '{"a":null, ', constraint=schema)).steps())[-1]
    assert last["next"] == {"options": ["\n", " ", "}"], "may_end": False} and last["rows"][0]["why"]


def test_a_cut_loop(folder, opened, find):
    job = answering(folder, '["abc",' + '"kiwi",' * 99, constraint=list[str], max_tokens=60)
    summary, [dropped] = opened(job), map(content, find("del"))
    assert job.result.value == ["abc", "kiwi"] and f"dropped {len(dropped)} characters in 1 place" in summary
    assert content(find("#drops .text")[0]) == f'["abc","kiwi"{dropped}]' and dropped.startswith(',"kiwi","kiwi"')
    assert "repeating itself" in content(find("#story")[0]) and "the limit is 60 tokens" in summary


def test_a_repeat_among_unique_items(folder, opened, find):
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    job = answering(folder, '["kiwi","abc","kiwi","name"]', constraint=schema)
    assert job.result.value == ["kiwi", "abc", "name"] and "must be unique, so minigen dropped 7" in opened(job)
    assert content(find("#drops .text")[0]) == '["kiwi","abc","kiwi","name"]' and content(find("del")[0]) == ',"kiwi"'
    assert "".join(map(content, find("#tokens button"))) == job.result.text
    assert {step["cause"] for step in trace.Trace(job).steps()} == {"", "joining"}


def test_repeats_at_one_place_are_one_drop_and_the_counts_add_up(folder, opened, find):
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    job = answering(folder, '["kiwi",' + '"kiwi",' * 6 + '"abc"]', constraint=schema)
    summary, spent = opened(job), job.last.position - len(job.result.tokens)
    assert len(find("del")) == len(find(".dropped")) == 1 and f"the model spent {spent} more on repeats" in summary


def test_a_sampled_answer(engine, opened, find):
    job = finished(engine, "Hello.", temperature=1.5, top_k=40, presence_penalty=0.5, seed=1, max_tokens=12)
    assert "chosen with temperature 1.5, top-k 40, presence penalty 0.5" in opened(job)
    assert "probabilities before temperature 1.5" in content(find("#settings")[0])
    for chip, entry in zip(find("#tokens button"), job.result.logprobs):
        chip.click()
        _, _, chance, _, why = map(content, find(".chosen td"))
        assert percent(chance) == pytest.approx(math.exp(entry.logprob), abs=2e-4) and why == "Written"


def test_a_budget(folder, opened, find):
    job = answering(folder, '{"a":"one two three four five"}', constraint=dict[str, str], max_tokens=12)
    assert "The limit of 12 tokens was too small, so from step 12" in opened(job)
    assert "the string must close here: the answer must finish within" in content(find("#story")[0])
    assert "What may follow" not in content(find("#facts")[0])


def test_the_other_tokens_are_drawn_as_what_they_are(engine, opened, find):
    opened(finished(engine, "Hello.", constraint=minigen.Choice(["x"])))
    name, _, probability, *_ = map(content, find("#rows tr.faint.forbidden td"))
    assert name == "Other forbidden tokens" and percent(probability) > 0.1 and not find("tr.faint:not(.forbidden)")


@pytest.mark.parametrize(("stop", "text"), [("!", "go the end"), ("he", "go t")])
def test_a_stop_string(folder, opened, find, stop, text):
    job = answering(folder, "go the end! More", stop=["zzz", stop])
    assert job.result.text == text and f"It ended at the stop string {stop}." in opened(job)
    assert find("#tokens button")[-1].get_attribute("aria-current")


def test_a_long_text_is_shown_whole_or_with_a_sign(folder, opened, find):
    opened(finished(scripted(folder, writes("a\n" * 20, after="assistant:")), "Go.\n" * 20))
    prompt, _, answer = find("#request dd")
    assert "Scroll for more" in content(prompt) and answer.size["height"] > 20 * 20


def test_a_call_that_would_not_fit_is_not_called_a_cut_at_the_limit(opened, tmp_path):
    family = FAMILIES["listed"]
    script = writes(f"Hi.{family.write(CALLS[:1])}", after="assistant\n")
    job = finished(scripted(family.folder(tmp_path), script), "Save.", tools=TOOLS, max_tokens=12)
    assert job.result.text == "Hi." and f"{12 - len(job.result.tokens)} tokens short of the limit of 12" in opened(job)


def test_a_thought_and_a_call(opened, find, tmp_path):
    family = FAMILIES["added"]
    script = writes(f"<think>Hm.</think>{family.write(CALLS[:1])}", after="assistant\n")
    job = finished(scripted(family.folder(tmp_path), script), [{"role": "user", "content": "Save."}], tools=TOOLS)
    assert "It ended with a call" in opened(job)
    find("#tokens button")[2].click()
    assert "in the thought" in content(find("#title")[0]) and "free text" in content(find("#facts")[0])
    name, _, arguments = content(find("#request dd")[-1]).partition(" ")
    assert (name, json.loads(arguments)) == job.result.tool_calls[0][1:]
    assert all(marker in content(find("#tokens")[0]) for marker in ["<think>", "</think>", "<tool_call>"])
    steps = list(trace.Trace(job).steps())
    assert {"thought", "arguments"} < {step["stage"] for step in steps}
    assert ["in the JSON at ", "$.name, in a string"] in [step["place"] for step in steps]
    assert "\\\\xf" not in json.dumps([(step["next"], step["finish"], step["place"]) for step in steps])


@pytest.mark.parametrize(
    ("wanted", "constraint", "max_tokens", "why"),
    [
        ("abc", minigen.Regex("ab[w-z]+|c"), 9, "the answer must go on with w, x, y or z"),
        ("the", minigen.Regex("[0-9]+|x"), 9, "the answer must start with 0 to 9 or x"),
        ("the", minigen.Regex("大阪"), 9, "the answer must start with 大阪"),
        ("the", minigen.Choice(["yes", "no"]), 9, "the answer must start with no or yes"),
        ("the", minigen.Regex("[^t]+"), 9, "the answer may not have t here"),
        ("255", {"type": "integer", "maximum": 99}, 9, "after 25 the schema allows no number that has 5 here"),
        ('"a",', {"type": "string"}, 9, 'after " the answer must end'),
        ("", minigen.Regex("x|y"), 9, "the answer is not complete yet"),
        ("ZZZ", minigen.Regex("ZZZ|x|y"), 1, "the answer must finish within the token limit"),
    ],
)
@pytest.mark.heavy
def test_why_a_token_is_forbidden(folder, opened, wanted, constraint, max_tokens, why):
    assert f"{why}. So" in opened(answering(folder, wanted, constraint=constraint, max_tokens=max_tokens))


def test_a_path_that_cannot_be_written_is_refused_before_the_model_loads(command, tmp_path):
    status, _, err = command("generate", "a", "--model", "./nowhere", "--trace", tmp_path / "no" / "page.html")
    assert status == 1 and "cannot write" in err
    assert command("generate", "a", "--model", "./nowhere", "--trace", tmp_path / "page.html")[0] == 1
    assert list(tmp_path.iterdir()) == []


def test_a_state_and_an_automaton_can_be_read(command, vocabulary):
    assert repr(minigen.Regex("a(ha)+!").compile(vocabulary).start) == "<State a(ha)+!>"
    assert command("dfa", "a+", "--format", "table")[1] == "  0  a+\n       a -> 1\n  1  a*  (accepts)\n       a -> 1\n"
