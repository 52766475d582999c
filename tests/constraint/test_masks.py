import gc
import json
import random
import weakref

import oracle
import pytest
import tiny

from minigen import ConstraintError, Grammar, JsonSchema, Regex, Vocabulary
from minigen.automata import columns, lexemes
from minigen.automata.endings import ANY_BYTES
from minigen.core import memo, terms
from minigen.core.guide import PlainGuide, regex_term
from tests import generators
from tests.constraint.test_core import plain_patterns

UNIQUE = {"type": "array", "uniqueItems": True}
SCHEMAS = [
    {},
    {"type": "string", "minLength": 7, "maxLength": 20},
    {"type": "string", "pattern": "^[a-z]+@b{9}$", "maxLength": 40},
    {"type": "object", "properties": {"a": {"type": "integer"}, "ab": {"type": "null"}}},
    {"type": "object", "propertyNames": {"enum": ["a", "", "ab"]}, "minProperties": 2},
    UNIQUE | {"items": {"type": "string", "maxLength": 1}},
    UNIQUE | {"items": {"type": "integer", "minimum": 0, "maximum": 12}, "minItems": 3},
    UNIQUE | {"items": {"enum": [".", "", "a", "ab", [], {}]}},
    UNIQUE | {"prefixItems": [{"type": "string", "maxLength": 1}, {"enum": ["."]}, {"const": "a"}]},
    UNIQUE | {"prefixItems": [{"type": "string", "maxLength": 1}, {"const": "a"}], "minItems": 2},
    UNIQUE | {"items": UNIQUE | {"items": {"type": "boolean"}}},
]


def vocabulary_of(tmp_path, **options):
    (tmp_path / "tokenizer.json").write_text(json.dumps(tiny.tokenizer_json(**options)))
    return Vocabulary.from_file(tmp_path / "tokenizer.json", eos_ids=[1])


def assert_masks_equal_a_plain_loop(constraint, vocabulary, rng, steps):
    guide = constraint.compile(vocabulary)
    state, written = guide.start, b""
    for _ in range(steps):
        expected = [bool(text and ANY_BYTES.of(terms.follow(state.term, text))) for text in vocabulary.tokens]
        expected[1] = constraint.matches(written.decode(errors="replace")) and state.term.nullable
        assert guide.mask(state).tolist() == expected, written
        allowed = [token for token, flag in enumerate(expected) if flag and token != 1]
        assert allowed or expected[1], written
        if not allowed:
            return
        closers = [token for token in allowed if set(vocabulary.tokens[token]) & set(b'",a.')]
        token = rng.choice(closers if closers and rng.random() < 0.7 else allowed)
        state, written = guide.advance(state, token), written + vocabulary.tokens[token]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_schema_masks_equal_a_plain_loop(schema, vocabulary):
    for seed in range(6):
        assert_masks_equal_a_plain_loop(JsonSchema(schema, extra_keys=True), vocabulary, random.Random(seed), 20)


@pytest.mark.parametrize("seed", range(3))
def test_random_masks_equal_a_plain_loop(seed, vocabulary):
    rng = random.Random(seed)
    for _ in range(10):
        _, regex = generators.satisfiable(lambda: generators.pattern(rng), Regex)
        assert_masks_equal_a_plain_loop(regex, vocabulary, rng, 5)
        _, schema = generators.satisfiable(lambda: generators.schema(rng), JsonSchema)
        assert_masks_equal_a_plain_loop(schema, vocabulary, rng, 15)


@pytest.mark.parametrize("short", [2, 12])
def test_masks_by_columns_equal_a_plain_loop(short, tmp_path, monkeypatch):
    """A tiny vocabulary is never wide enough for the columns, unless their thresholds are lowered."""
    for name, value in {"WIDE_TOKENS": 3, "WIDE_NODES": 5, "WIDE_BYTES": 4, "LARGE_BLOCK": 2}.items():
        monkeypatch.setattr(lexemes, name, value)
    monkeypatch.setattr(columns, "SHORT", short)
    vocabulary, rng = vocabulary_of(tmp_path), random.Random(short)
    constraints = [JsonSchema(schema, extra_keys=True) for schema in SCHEMAS[:7]]
    constraints += [JsonSchema({"type": "string", "pattern": "ab|é$", "maxLength": 4}), Regex(".*[aeiou].{4}")]
    for constraint in [*constraints, Grammar('root ::= [a-z]+ (" " root | "," [^a]* root ".")?')]:
        assert_masks_equal_a_plain_loop(constraint, vocabulary, rng, 12)


@pytest.mark.parametrize("source", plain_patterns(1, 15))
def test_the_fast_guide_equals_the_core_s(source, vocabulary):
    plain, fast, rng = PlainGuide(regex_term(source), vocabulary), Regex(source).compile(vocabulary), random.Random(0)
    term, state = plain.start, fast.start
    for _ in range(6):
        assert bytes(fast.mask(state)) == plain.mask(term)
        token = rng.choice([token for token, flag in enumerate(plain.mask(term)) if flag])
        term, state = plain.advance(term, token), fast.advance(state, token)


def test_masks_of_a_real_vocabulary_equal_a_plain_loop(smollm):
    for source in (r"[a-z ]{3,40}\.", " .*x", r"\d+ (cats|dogs)"):
        guide = Regex(source).compile(smollm.vocabulary)
        endings = guide._masker.endings
        expected = [
            bool(text and endings.of(terms.follow(guide.start.term, text))) for text in smollm.vocabulary.tokens
        ]
        assert guide.mask(guide.start).tolist() == expected


def test_a_byte_without_a_token_is_no_way_to_finish(tmp_path):
    vocabulary = vocabulary_of(tmp_path, missing=b"\x04q")
    guide = Regex("x\x04|yq|z").compile(vocabulary)
    assert [text for text, flag in zip(vocabulary.tokens, guide.mask(guide.start).tolist()) if flag] == [b"z"]
    with pytest.raises(ConstraintError, match="no token"):
        Regex("a\x04").compile(vocabulary)
    guide = JsonSchema({"properties": {"aq": {}, "b": {}}, "type": "object"}).compile(vocabulary)
    assert all("a" not in json.loads(oracle.random_walk(guide, vocabulary, random.Random(n), 9)) for n in range(20))


def test_the_space_that_sentencepiece_drops(tmp_path):
    vocabulary = vocabulary_of(tmp_path, kind="sentencepiece")
    for source, texts in {"the": {"the"}, " ?a": {"a", " a"}, " b": {" b"}}.items():
        guide = Regex(source).compile(vocabulary)
        assert {oracle.random_walk(guide, vocabulary, random.Random(n), 9) for n in range(30)} == texts
    guide = Regex("the").compile(vocabulary)
    assert guide.mask(guide.start)[vocabulary.tokens.index(b" the")]


def test_writing_to_a_mask_changes_no_later_one(vocabulary):
    guide = Regex("a+").compile(vocabulary)
    mask = guide.mask(guide.start)
    before = mask.tolist()
    mask[vocabulary.tokens.index(b"z")] = True
    assert guide.mask(guide.start).tolist() == before != mask.tolist()


def test_advancing_by_a_masked_token_raises(vocabulary):
    guide, a = Regex("a").compile(vocabulary), vocabulary.tokens.index(b"a")
    for token in (0, 1, a + 1, -1, len(vocabulary)):
        with pytest.raises(ConstraintError, match="not allowed"):
            guide.advance(guide.start, token)
    assert guide.advance(guide.start, a) == guide.advance(guide.start, a) != guide.start


def test_memory_is_bounded_and_forgetting_changes_nothing(vocabulary, monkeypatch):
    schema = {"type": "object", "additionalProperties": {"anyOf": [{"$ref": "#"}, {"type": "string"}]}}

    def walks():
        guide = JsonSchema(schema).compile(vocabulary)
        return [oracle.random_walk(guide, vocabulary, random.Random(seed), 60) for seed in range(20)]

    remembered = walks()
    monkeypatch.setattr(memo, "LIMIT_BYTES", 300_000)
    dropped = weakref.ref(JsonSchema(schema)._term)
    assert walks() == remembered
    gc.collect()
    assert dropped() is None
    assert len(terms.first_sets.__self__) <= 300_000 // memo.ENTRY_BYTES
