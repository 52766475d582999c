import gc
import json
import random
import weakref

import mlx.core as mx
import oracle
import pytest
import tiny

from minigen import ConstraintError, Grammar, JsonSchema, Regex, Vocabulary
from minigen.automata.completions import ANY_BYTES
from minigen.core import memo, terms
from minigen.core.dfa import DFAGuide, compile_regex
from minigen.masks import lexemes, trie
from tests import generators
from tests.core.test_regex import plain_patterns

UNIQUE = {"type": "array", "uniqueItems": True}
SCHEMAS = [
    {},
    {"type": "string", "minLength": 7, "maxLength": 20},
    {"type": "string", "pattern": "^[a-z]+@b{9}$", "maxLength": 40},
    # Half an escape, or half a character, leads to several texts, and none of them has room.
    {"type": "string", "pattern": "^[ -Za-z]*(\\t[a-z]{3}|\\n[a-z]{4}|é[a-z]{3}|è[a-z]{4})?$", "maxLength": 3},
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


@pytest.fixture(params=["the trie", "the table", "a table that gives out"])
def walked(request, tmp_path, monkeypatch):
    """A vocabulary of its own, for which every state takes one walker."""
    monkeypatch.setattr(lexemes, "WIDE_BYTES", 257 if request.param == "the trie" else 1)
    monkeypatch.setattr(trie, "LARGE_SHARE", 0.01)
    if request.param == "a table that gives out":
        monkeypatch.setattr(lexemes, "MAX_TABLE_STATES", 4)
    return vocabulary_of(tmp_path)


def assert_masks_equal_a_plain_loop(constraint, vocabulary, rng, steps):
    guide = constraint.compile(vocabulary)
    state, written = guide.start, b""
    for _ in range(steps):
        expected = [bool(text and ANY_BYTES.of(terms.derive_all(state.term, text))) for text in vocabulary.tokens]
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
def test_schema_masks_equal_a_plain_loop(schema, walked):
    vocabulary = walked
    for seed in range(3):
        assert_masks_equal_a_plain_loop(JsonSchema(schema, extra_keys=True), vocabulary, random.Random(seed), 20)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.heavy
def test_random_masks_equal_a_plain_loop(seed, walked):
    vocabulary, rng = walked, random.Random(seed)
    for _ in range(5):
        _, regex = generators.satisfiable(lambda: generators.pattern(rng), Regex)
        assert_masks_equal_a_plain_loop(regex, vocabulary, rng, 5)
        _, schema = generators.satisfiable(lambda: generators.schema(rng), JsonSchema)
        assert_masks_equal_a_plain_loop(schema, vocabulary, rng, 15)


@pytest.mark.parametrize("seed", range(2))
def test_masks_of_short_patterned_strings_equal_a_plain_loop(seed, walked):
    rng = random.Random(seed)
    atoms = ["a", "[a-z]*", ".", ".*", "[^a]", r"\t", r"\n", '"', "é", "è", "🦀"]

    def string():
        options = ["".join([rng.choice(["^", ""]), *rng.choices(atoms, k=rng.randint(1, 5)), "$"]) for _ in range(3)]
        lengths = {"minLength": rng.choice([0, 0, 2]), "maxLength": rng.randint(2, 6)}
        return {"type": "string", "pattern": "|".join(options), **lengths}

    for _ in range(6):
        assert_masks_equal_a_plain_loop(generators.satisfiable(string, JsonSchema)[1], walked, rng, 8)


def test_wide_masks_equal_a_plain_loop(walked):
    constraints = [JsonSchema({"type": "string", "pattern": "ab|é$", "maxLength": 4}), Regex(".*[aeiou].{4}")]
    for constraint in [*constraints, Grammar('root ::= [a-z]+ (" " root | "," [^a]* root ".")?')]:
        assert_masks_equal_a_plain_loop(constraint, walked, random.Random(0), 12)


@pytest.mark.parametrize("source", plain_patterns(1, 15))
def test_the_guide_equals_the_core_s(source, vocabulary):
    whole, lazy, rng = DFAGuide(compile_regex(source), vocabulary), Regex(source).compile(vocabulary), random.Random(0)
    number, state = whole.start, lazy.start
    for _ in range(6):
        assert bytes(lazy.mask(state)) == whole.mask(number)
        token = rng.choice([token for token, flag in enumerate(whole.mask(number)) if flag])
        if token in vocabulary.eos_ids:
            return
        number, state = whole.advance(number, token), lazy.advance(state, token)


BUDGETED = [
    {"type": "string", "minLength": 30},
    {"type": "array", "items": {"type": "string", "minLength": 1}, "uniqueItems": True, "minItems": 4},
    {"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "minItems": 12},
    {"type": "object", "minProperties": 3},
    {"anyOf": [{"type": "string", "pattern": "^a.*the$"}, {"type": "string", "pattern": "^.b.*kiwi$"}]},
]


@pytest.mark.parametrize("schema", SCHEMAS + BUDGETED)
@pytest.mark.heavy
def test_the_budget_s_mask_equals_a_plain_loop(schema, walked):
    guide, rng = JsonSchema(schema, extra_keys=True).compile(walked)._guide, random.Random(0)
    for spare in (1, 6):
        state, room = guide.start, guide.cost(guide.start) + spare
        while room := room - 1:
            following = [guide.advance(state, token) for token in range(len(walked))]
            fitting = [after and guide.within(after, room) for after in following]
            assert guide.mask_within(state, room) == bytes(map(bool, fitting)), (state, room)
            if not (allowed := [after for token, after in enumerate(fitting) if after and token != 1]):
                assert state.term.nullable
                break
            closers = [
                after for token, after in enumerate(fitting) if after and set(walked.tokens[token]) & set(b'",[{0')
            ]
            state = rng.choice(closers if closers and rng.random() < 0.7 else allowed)


def test_masks_of_a_real_vocabulary_equal_a_plain_loop(smollm):
    for source in (r"[a-z ]{3,40}\.", " .*x", r"\d+ (cats|dogs)"):
        guide = Regex(source).compile(smollm.vocabulary)
        endings = guide._guide.index.completer
        expected = [
            bool(text and endings.of(terms.derive_all(guide.start.term, text))) for text in smollm.vocabulary.tokens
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


def test_a_run_of_the_table_waits_twice_on_a_stream_of_its_own(tmp_path, monkeypatch):
    guide, waits = Regex("[a-z]*").compile(vocabulary_of(tmp_path)), []
    monkeypatch.setattr(mx, "eval", waits.append)
    monkeypatch.setattr(
        mx, "take_along_axis", lambda *a, real=mx.take_along_axis, stream, **k: real(*a, stream=stream, **k)
    )
    assert 1 in bytes(guide.mask(guide.start)) and len(waits) == 2
