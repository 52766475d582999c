"""Counted repeats: masks that are exact near and far from each count, and states that stay small."""

import json
import random
import re

import pytest

from minigen import ConstraintError, Grammar, JsonSchema, Regex, Vocabulary
from minigen.automata.completions import ANY_BYTES
from minigen.core import terms
from minigen.masks import lexemes

SEEDS = range(24)
LETTERS = "ab -é🦀"
LONG = [letter * count for letter in "a é" for count in (2, 5, 15, 16, 17, 18, 24, 40)]
LONG += ["ab " * 3, "a b " * 9, "aé🦀" * 7, "a-" * 12, "b" * 9 + "-" + "a" * 12, "\\n" * 9, "\\n" * 18, "\\u00e9" * 3]
LONG += [word + end for word in ("", "a", "a" * 16, "a" * 17, "é" * 20, "a b " * 6) for end in ('"', '",', '"]', ";")]
TOKENS = [b"", *(bytes([byte]) for byte in range(256)), *(word.encode() for word in LONG), b"a" * 17 + b"\xc3"]
SINGLE = [".", "[ab]", "[^b]", "[a -]", "a", r"\S", r"\w"]
GROUPS = [r"(\S+\s*)", r"(\w+\s?)", "(a|é+)", "([^-]{1,20}-)", "(a{2,18} ?)", "(ab?)"]


@pytest.fixture
def long_tokens(monkeypatch):
    monkeypatch.setattr(lexemes, "WIDE_BYTES", 1)
    return Vocabulary(tuple(TOKENS), frozenset([0]))


def counted(rng):
    def piece():
        low = rng.choice([0, 0, 1, 3, 17, 18, 25, 45])
        high = rng.choice(["", *[low + more for more in (0, 1, 5, 17, 20, 40, 70)]])
        return f"{rng.choice(SINGLE * 2 + GROUPS)}{{{low},{high}}}"

    shapes = ["{}", "{}", "{}-{}", "b{}a", "({}|{})", "{}{}", "(?={}$){}", "(?=.*b){}", "(?!{}-){}"]
    return rng.choice(shapes).format(piece(), piece())


def constraint_of(rng):
    pattern, lengths = counted(rng), rng.choice([{}, {}, {"maxLength": 50}, {"minLength": 20, "maxLength": 60}])
    string = {"type": "string", "pattern": rng.choice([f"^{pattern}$", f"^{pattern}$", pattern])} | lengths
    kinds = [
        lambda: Regex(pattern),
        lambda: JsonSchema({"type": "array", "items": string, "minItems": 1}, whitespace="compact"),
        lambda: JsonSchema({"type": "string", "minLength": rng.choice([0, 5, 45]), "maxLength": rng.choice([45, 90])}),
        lambda: Grammar(f'root ::= word (";" root)?\nword ::= [^;]{{{rng.choice([1, 20])},{rng.choice([20, 60])}}}'),
    ]
    try:
        return rng.choices(kinds, [3, 4, 1, 1])[0]()
    except ConstraintError:  # nothing matches
        return constraint_of(rng)


@pytest.mark.parametrize("seed", SEEDS)
def test_masks_equal_trying_each_token(long_tokens, seed):
    rng = random.Random(seed)
    constraint = constraint_of(rng)
    guide = constraint.compile(long_tokens)._guide
    state, written = guide.start, b""
    for _ in range(12):
        rests = [ANY_BYTES.of(terms.derive_all(state.term, text)) for text in TOKENS[1:]]
        assert guide.mask(state)[1:] == bytes(rest is not None for rest in rests), (constraint, written)
        if not (allowed := [token for token, rest in enumerate(rests, 1) if rest]):
            return
        longest_completion = guide.index.walker.walk(state.term, guide.index.root, True).longest_completion
        assert max(rest.size for rest in rests if rest) <= longest_completion, (constraint, written)
        token = rng.choice([token for token in allowed if token > 256 or chr(token - 1) in LETTERS] or allowed)
        state, written = guide.advance(state, token), written + TOKENS[token]


@pytest.mark.parametrize("seed", range(40))
def test_merged_counts_match_what_re_does(seed):
    rng = random.Random(seed)

    def piece():
        low = rng.randrange(4)
        return f"{rng.choice(['a', '.', '(a+b?)', '(a{1,2}b?)', '(a|aa)'])}{{{low},{low + rng.randrange(3)}}}"

    pattern = "|".join(piece() + rng.choice(["", "b", piece()]) for _ in range(3))
    regex = Regex(pattern)
    for text in ("".join(rng.choices("aab", k=rng.randrange(11))) for _ in range(60)):
        assert regex.matches(text) == bool(re.fullmatch(pattern, text)), (pattern, text)


@pytest.mark.parametrize(
    "pattern", [r"^(\S+\s*){1,100}$", r"^(\w+\s?){5,90}\.$", ".{10,200}", r"^((\S+\s*){1,100}|none)!$"]
)
@pytest.mark.parametrize("lengths", [{}, {"maxLength": 900}])
def test_a_union_of_counts_does_not_grow(pattern, lengths):
    start = JsonSchema({"type": "string", "pattern": pattern} | lengths)._term
    early, late = (len(str(terms.derive_all(start, b'"' + b"some words " * count + b"so"))) for count in (3, 30))
    assert late <= early


def test_far_counts_share_one_run_of_the_table(long_tokens):
    guide = JsonSchema({"type": "string", "pattern": "^.{1,500}$"}).compile(long_tokens)._guide
    state = guide.start
    for byte in json.dumps("ab" * 249).encode()[:-1]:
        state = guide.advance(state, byte + 1)
        guide.mask(state)
    assert len(guide.index.walker.lexemes._runs._entries) <= 2
