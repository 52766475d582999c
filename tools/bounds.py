"""What hard constraints cost, and what they cost a neighbour.

    python tools/bounds.py [--tokenizer tokenizer.json] [NAME...]

Each constraint is compiled, and then answered by a tiny random model with that vocabulary, in one batch with a plain
request. An independent checker judges the answer. The exit status is 1 if a case breaks a bound.
"""

import argparse
import gc
import json
import random
import re
import resource
import string
import sys
import tempfile
import time

import minigen

# isort: split
import conformance
import oracle
import tiny

from minigen.masks.token_guide import TokenGuide

MAX_COMPILE_SECONDS, MAX_DELAY_SECONDS = 2, 1
BOOLEAN, INTEGER, STRING = ({"type": kind} for kind in ("boolean", "integer", "string"))


def record(properties, required=(), **more):
    return {"type": "object", "properties": properties, "required": list(required), **more}


def conditional(n):
    return {"if": {"properties": {f"a{n}": {"const": True}}, "required": [f"a{n}"]}, "then": {"required": [f"b{n}"]}}


def either_way(n):
    return conditional(n) | {key: {"properties": {f"b{n}": {"maxLength": 3 + len(key)}}} for key in ("then", "else")}


def implication(n):
    return {"anyOf": [{"properties": {f"a{n}": {"const": False}}}, {"required": [f"b{n}"]}]}


def form(size, rule=conditional, required=False):
    flags = {f"a{n}": BOOLEAN for n in range(size)}
    fields = flags | {f"b{n}": STRING for n in range(size)}
    return record(fields, flags if required else (), allOf=[rule(n) for n in range(size)])


def words(count):
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 9))) for _ in range(count)]


def wide(size):
    return record({f"p{n}": INTEGER for n in range(size)}, [f"p{n}" for n in range(size)])


def tagged(count):
    return {"oneOf": [record({"kind": {"const": f"k{n}"}, f"v{n}": INTEGER}, ["kind", f"v{n}"]) for n in range(count)]}


def distinct(items, count):
    return {"type": "array", "items": items, "uniqueItems": True, "minItems": count}


def schema(source, max_tokens=60):
    return minigen.JsonSchema, source, max_tokens


def regex(source):
    return minigen.Regex, source, 60


def grammar(source):
    return minigen.Grammar, source, 20


CASES = {
    "form of 12": schema(form(12)),
    "form of 40": schema(form(40), 200),
    "form of 50, flags required": schema(form(50, required=True), 500),
    "form of 50 with else": schema(form(50, either_way, required=True), 500),
    "form of 50 as anyOf": schema(form(50, implication, required=True), 500),
    "100 dependentRequired": schema(
        form(100) | {"allOf": [{"dependentRequired": {f"a{n}": [f"b{n}"]}} for n in range(100)]}
    ),
    "oneOf of 500 tagged": schema(tagged(500)),
    "200 words, maxLength": schema(STRING | {"pattern": "|".join(words(200)), "maxLength": 100}),
    "5,000 words, maxLength": schema(STRING | {"pattern": "|".join(words(5000)), "maxLength": 100}),
    "200 distinct integers": schema(distinct(INTEGER, 200), 700),
    "200 distinct strings": schema(distinct(STRING, 200), 700),
    "200 free keys": schema({"type": "object", "minProperties": 200}, 1100),
    "200 required": schema(wide(200), 1100),
    "2,000 required": schema(wide(2000), 11_500),
    "large multipleOf": schema(INTEGER | {"multipleOf": 86_400, "minimum": 1}),
    "vowel, then 30": regex(".*[aeiou].{30}"),
    "30 words": regex(r"(\S+\s+){0,29}\S+"),
    "ambiguous grammar": grammar('root ::= [a-z ] root root | "(" root ")" | ""'),
}

REFUSED = {
    "a million items": schema({"type": "array", "contains": INTEGER, "minContains": 10**6}),
    "1,000 distinct": schema(distinct(INTEGER, 1000)),
    "oneOf of 1,000 untagged": schema({"oneOf": [record({f"p{n}": INTEGER}, [f"p{n}"]) for n in range(1000)]}),
    "12 pigeons in 11 holes": schema(
        record(
            {f"p{n}": {"enum": list(range(11))} for n in range(12)},
            [f"p{n}" for n in range(12)],
            allOf=[
                {"not": {"properties": {f"p{first}": {"const": hole}, f"p{second}": {"const": hole}}}}
                for second in range(12)
                for first in range(second)
                for hole in range(11)
            ],
        )
    ),
    "a hard intersection": regex("(?=[ab]*a[ab]{20}$)[ab]*b[ab]{20}"),
}


def is_valid(kind, source, text):
    if kind is minigen.JsonSchema:
        return oracle.checker(source)(text) is None
    return bool(
        re.fullmatch(source, text, re.ASCII) if kind is minigen.Regex else oracle.Reference(source).matches(text)
    )


def timed(function, *arguments):
    started = time.process_time()
    return function(*arguments), time.process_time() - started


def beside_a_neighbour(engine, requests):
    """The results, and the longest step. A step is timed by the clock, as it may wait for a worker."""
    jobs, neighbour, longest = [engine.submit(request) for request in requests], None, 0
    while not all(job.result for job in jobs):
        if not neighbour or neighbour.result:
            neighbour = engine.submit(minigen.Request([5], max_tokens=200, stop_loops=False))
        started = time.perf_counter()
        engine.step()
        longest = max(longest, time.perf_counter() - started)
    engine.cancel(neighbour)
    return [job.result for job in jobs], longest


def answer(engine, name, cases):
    built = [timed(kind, source) for kind, source, _ in cases]
    requests = [  # sampling takes most of a tiny model's step, so long answers are greedy
        minigen.Request(
            [5], constraint=constraint, max_tokens=max_tokens, temperature=3 if max_tokens < 500 else 0, seed=1
        )
        for (constraint, _), (_, _, max_tokens) in zip(built, cases)
    ]
    (results, longest), total = timed(beside_a_neighbour, engine, requests)
    valid = all(not got.error and is_valid(kind, source, got.text) for got, (kind, source, _) in zip(results, cases))
    compiling, tokens = max(seconds for _, seconds in built), sum(len(result.tokens) for result in results)
    print(
        f"| {name} | {compiling:.2f} | {longest:.2f} | {total:.1f} | {tokens} | {'yes' if valid else 'NO'} |",
        flush=True,
    )
    return valid and compiling < MAX_COMPILE_SECONDS and longest < MAX_DELAY_SECONDS


def refuse(name, kind, source, _):
    started = time.process_time()
    try:
        message = f"ACCEPTED {kind(source)!r:.40}"
    except minigen.ConstraintError as error:
        message = str(error)
    seconds = time.process_time() - started
    print(f"| {name} | {seconds:.2f} | {message:.150} |", flush=True)
    return seconds < MAX_COMPILE_SECONDS and "limit" in message


def follow(vocabulary, constraint, tokens):
    """Make the calls that the engine makes for each token, under a budget that is tight enough to be counted."""
    guide = TokenGuide(constraint._term, vocabulary)
    states = [guide.start]
    for written, token in enumerate(tokens):
        guide.mask(states[-1], with_duplicates=True)
        guide.fits(states[-1], len(tokens) - written + 1)
        states.append(guide.advance(states[-1], token))
    return states


def long_answers(vocabulary, encoder):
    print("\n| Long answer | Items | Milliseconds a token | Peak memory so far, MB |\n|---|---|---|---|")
    for size in (800, 2000):  # a few thousand distinct items outgrow the cache of states
        numbers = json.dumps([n % 100 for n in range(size)], separators=(",", ":"))
        for name, constraint, text in [
            ("Integers", minigen.JsonSchema({"items": INTEGER}), numbers),
            ("Integers, all demanded", minigen.JsonSchema({"items": INTEGER, "minItems": size}), numbers),
            ("Distinct integers", minigen.JsonSchema(distinct(INTEGER, 0)), json.dumps(list(range(1000, 1000 + size)))),
            ("Nested brackets", minigen.Grammar('root ::= "<" root ">" | "."'), "<" * size + "." + ">" * size),
        ]:
            tokens = encoder.encode(text, add_special_tokens=False).ids
            states, seconds = timed(follow, vocabulary, constraint, tokens)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
            print(f"| {name} | {size} | {1000 * seconds / len(states):.2f} | {peak} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run the cases whose names hold one of these; also 'together', 'long'")
    parser.add_argument("--tokenizer", help="a byte-level tokenizer.json (default: SmolLM2's)")
    arguments = parser.parse_args()
    gc.freeze()  # the checker has loaded 100,000 objects, which would add to each pause of the cycle collector

    def chosen(name):
        return not arguments.names or any(part in name for part in arguments.names)

    path, encoder, eos = conformance.open_tokenizer(arguments)
    with tempfile.TemporaryDirectory() as folder, open(path, "rb") as file:
        settings = {"vocab_size": encoder.get_vocab_size(), "eos_token_id": eos, "max_position_embeddings": 16_384}
        settings |= {"hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
        engine = minigen.load(tiny.write_model(folder, json.load(file), **settings))
    engine.generate([5], constraint=minigen.JsonSchema({}), max_tokens=5)  # builds the vocabulary's tables
    print("| Constraint | Compile, s | Longest step, s | Answer, s | Tokens | Valid |\n|---|---|---|---|---|---|")
    passed = [answer(engine, name, [case]) for name, case in CASES.items() if chosen(name)]
    if chosen("together"):
        patterns = [regex(f".*[{letters}].{{30}}|{'|'.join(words(300))}") for letters in ("ab", "cd", "ef", "gh")]
        passed.append(answer(engine, "8 slow rows together", patterns + [schema(form(30 + n)) for n in range(4)]))
    print("\n| Too large | Refused in, s | Message |\n|---|---|---|")
    passed += [refuse(name, *case) for name, case in REFUSED.items() if chosen(name)]
    if chosen("long"):
        long_answers(engine.vocabulary, encoder)
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
