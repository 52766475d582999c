"""Score minigen beside llguidance on a folder of MaskBench or JSON Schema Test Suite files.

    python tools/conformance.py FOLDER [--tokenizer tokenizer.json] [--verbose]
    python tools/conformance.py FOLDER --walks 3          random paths through the masks, checked by jsonschema
    python tools/conformance.py FOLDER --budgets 24 48    answers of a random model, checked by jsonschema
    python tools/conformance.py FOLDER --grammars         the same for GBNF files, checked by tools/oracle.py

A schema passes if each valid example can be written token by token under the masks, and no invalid one can.
Refusing a schema that has only invalid examples passes too.

MaskBench is the folder maskbench/data of github.com/guidance-ai/jsonschemabench at ba103c73 (Geng et al., 2025). The
suite is the folder tests/draft2020-12 of github.com/json-schema-org/JSON-Schema-Test-Suite at 44401e0c.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import minigen

# isort: split
import oracle
import tiny
import tokenizers

from minigen.models import hub

DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_groups(folder):
    for path in sorted(Path(folder).rglob("*.json")):
        content = json.loads(path.read_bytes())
        for index, group in enumerate(content if isinstance(content, list) else [content]):
            yield f"{path.name}#{index}", group["schema"], group.get("tests", [])


class Minigen:
    def __init__(self, tokenizer, eos):
        self.vocabulary = minigen.Vocabulary.from_file(tokenizer, eos_ids=[eos])

    def compile(self, schema):
        self.guide = minigen.JsonSchema(schema, extra_keys=True).compile(self.vocabulary)

    def restart(self):
        self.state = self.guide.start

    def try_token(self, token):
        if allowed := memoryview(self.guide.mask(self.state))[token]:
            self.state = self.guide.advance(self.state, token)
        return allowed


class Llguidance:
    def __init__(self, tokenizer, eos):
        import llguidance.numpy

        self.library = llguidance
        self.tokenizer = llguidance.LLTokenizer(Path(tokenizer).read_text(), eos_token=eos)
        self.bits = llguidance.numpy.allocate_token_bitmask(1, self.tokenizer.vocab_size)

    def compile(self, schema):
        grammar = self.library.LLMatcher.grammar_from_json_schema(json.dumps(schema))
        self.start = self.library.LLMatcher(self.tokenizer, grammar, log_level=0)
        if self.start.is_error():
            raise ValueError(self.start.get_error())

    def restart(self):
        self.matcher = self.start.deep_copy()

    def try_token(self, token):
        self.library.numpy.fill_next_token_bitmask(self.matcher, self.bits, 0)
        return int(self.bits[0, token // 32]) >> token % 32 & 1 and self.matcher.consume_token(token)


def judge(engine, schema, examples, times):
    started = time.perf_counter()
    try:
        engine.compile(schema)
    except (ValueError, minigen.ConstraintError):
        return "pass" if examples and not any(valid for _, valid in examples) else "refused"
    engine.restart()
    engine.try_token(0)
    times["first mask"].append(time.perf_counter() - started)

    def accepts(tokens, measure):
        engine.restart()
        started = time.perf_counter()
        passed = next((count for count, token in enumerate(tokens) if not engine.try_token(token)), len(tokens))
        times[measure] += [(time.perf_counter() - started) / max(passed, 1)] * passed
        return passed == len(tokens)

    valid = [tokens for tokens, is_valid in examples if is_valid]
    accepted = [[accepts(tokens, measure) for tokens in valid] for measure in ("first use", "second walk")]
    if any(accepts(tokens, "invalid") for tokens, is_valid in examples if not is_valid):
        return "accepts invalid"
    return "pass" if all(accepted[0]) else "rejects valid"


def open_tokenizer(arguments):
    """Its path, its encoder and its end token."""
    path = arguments.tokenizer or hub.locate(DEFAULT_TOKENIZER, None) / "tokenizer.json"
    encoder = tokenizers.Tokenizer.from_file(str(path))
    encoder.encode_special_tokens = True
    eos = next(token for token in map(encoder.token_to_id, ["<|eot_id|>", "<|im_end|>", "</s>"]) if token is not None)
    return path, encoder, eos


def score(arguments):
    path, encoder, eos = open_tokenizer(arguments)
    sides = [
        (kind(path, eos), Counter(), {m: [] for m in ("first mask", "first use", "second walk", "invalid")})
        for kind in (Minigen, Llguidance)
    ]
    for name, schema, tests in read_groups(arguments.folder):
        texts = [(json.dumps(test["data"], ensure_ascii=False), test["valid"]) for test in tests]
        texts = [(text, valid) for text, valid in texts if not any("\ud800" <= char <= "\udfff" for char in text)]
        examples = [([*encoder.encode(text, add_special_tokens=False).ids, eos], valid) for text, valid in texts]
        for engine, counts, times in sides:
            outcome = judge(engine, schema, examples, times)
            counts[outcome] += 1
            if arguments.verbose and outcome != "pass":
                print(type(engine).__name__, outcome, name)
    for engine, counts, times in sides:
        print(
            f"{type(engine).__name__}: {counts['pass'] / counts.total():.1%} of {counts.total()} pass, {dict(counts)}"
        )
        print(f"  first mask {1000 * statistics.median(times['first mask'] or [0]):.2f} ms (median)", end="")
        print(
            *(f", {m} {1000 * statistics.fmean(times[m] or [0]):.3f} ms a token" for m in ("first use", "second walk")),
            sep="",
        )
    return sides[0][1]["accepts invalid"]


def generate(arguments):
    """Budgets are counted in a real vocabulary. Walks use a tiny one, in which chance reaches more of a schema."""
    path, encoder, eos = open_tokenizer(arguments)
    real = {"tokenizer": json.loads(Path(path).read_bytes()), "vocab_size": encoder.get_vocab_size()}
    with tempfile.TemporaryDirectory() as folder:
        vocabulary = minigen.load(tiny.write_model(folder)).vocabulary
        engine = minigen.load(tiny.write_model(folder, **real, eos_token_id=eos))
    rng, counts = random.Random(0), Counter()
    for name, schema, _ in read_groups(arguments.folder):
        texts = []
        for extra_keys in (False, True) if arguments.walks else (False,):
            try:
                constraint = minigen.JsonSchema(schema, extra_keys=extra_keys)
            except minigen.ConstraintError:
                counts["all", "schema refused"] += 1
                continue
            guide = constraint.compile(vocabulary)
            texts += [("walks", oracle.random_walk(guide, vocabulary, rng, 150)) for _ in range(arguments.walks)]
            for budget in arguments.budgets:
                try:
                    result = engine.generate("?", constraint=constraint, max_tokens=budget, temperature=3, seed=budget)
                    assert len(result.tokens) <= budget
                    texts.append((f"budget {budget}", result.text))
                except minigen.RequestError:
                    counts[f"budget {budget}", "refused"] += 1
        check = oracle.checker(schema)
        for group, text in texts:
            try:
                problem = check(text)
                counts[group, "invalid" if problem else "valid"] += 1
            except Exception as error:  # such as a pattern that Python's `re` cannot read
                problem = repr(error)
                counts[group, "the oracle failed"] += 1
            if problem:
                print(name, problem[:200], repr(text[:300]))
    for (group, outcome), count in sorted(counts.items()):
        print(f"{group}: {count} {outcome}")
    return any(outcome == "invalid" for _, outcome in counts)


def grammars(arguments):
    path, encoder, eos = open_tokenizer(arguments)
    with tempfile.TemporaryDirectory() as folder:
        real = {"tokenizer": json.loads(Path(path).read_bytes()), "vocab_size": encoder.get_vocab_size()}
        engine = minigen.load(tiny.write_model(folder, **real, eos_token_id=eos))
    rng, failures = random.Random(0), 0
    for file in sorted(Path(arguments.folder).rglob("*.gbnf")):
        source = file.read_text(encoding="utf-8")
        grammar, reference, counts = minigen.Grammar(source), oracle.Reference(source), Counter()
        counts.update("matched" if grammar.matches(reference.derive(rng)) else "MISSED" for _ in range(200))
        for budget in arguments.budgets or range(1, 41, 3):
            try:
                result = engine.generate("?", constraint=grammar, max_tokens=budget, temperature=3, seed=budget)
                counts["valid" if len(result.tokens) <= budget and reference.matches(result.text) else "INVALID"] += 1
            except minigen.RequestError:
                counts["budgets too small"] += 1
        print(file.name, dict(counts), flush=True)
        failures += counts["MISSED"] + counts["INVALID"]
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--tokenizer", help="a byte-level tokenizer.json (default: SmolLM2's)")
    parser.add_argument("--walks", type=int, default=0)
    parser.add_argument("--budgets", type=int, nargs="+", default=[])
    parser.add_argument("--verbose", action="store_true", help="name each schema that does not pass")
    parser.add_argument("--grammars", action="store_true")
    parsed = parser.parse_args()
    run = generate if parsed.walks or parsed.budgets else score
    sys.exit(bool(grammars(parsed) if parsed.grammars else run(parsed)))
