import itertools
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from minigen.core.dfa import DEAD, DFAGuide, compile_regex
from minigen.core.errors import ConstraintError
from minigen.core.regex import Parser
from minigen.core.terms import EMPTY, Term, derive_all
from minigen.core.utf8 import to_bytes
from tests import generators

TEXTS = ["".join(text) for size in range(4) for text in itertools.product("abA1 \né🦀", repeat=size)]


def regex_term(source):
    return to_bytes(Parser(source).parse())


def plain_patterns(seed, count):
    rng = random.Random(seed)
    return [re.sub(r"\(\?[ism]:", "(", generators.pattern(rng, assertions=False)) for _ in range(count)]


@pytest.mark.parametrize("source", plain_patterns(0, 60))
def test_a_term_and_its_printed_form_agree_with_re(source):
    term = regex_term(source)
    printed = str(term).replace("ε", "(?:)").encode()
    for text in TEXTS:
        expected = bool(re.fullmatch(source, text, re.ASCII))
        assert derive_all(term, text.encode()).nullable == expected, text
        assert bool(re.fullmatch(printed, text.encode())) == expected, (printed, text)


def test_a_state_prints_as_what_remains():
    states = [str(derive_all(regex_term("a(ha)+!"), text)) for text in (b"", b"a", b"ah", b"aha!", b"x")]
    assert states == ["a(ha)+!", "(ha)+!", "a(ha)*!", "ε", "∅"]


@pytest.mark.parametrize("source", plain_patterns(2, 30))
def test_the_table_agrees_with_re(source):
    dfa = compile_regex(source)
    table, accepting = dfa.table.tolist(), dfa.accepting.tolist()
    assert dfa.table.shape == (len(accepting), 256) and set(table[DEAD]) == {DEAD} and not accepting[DEAD]
    for text in TEXTS:
        state = dfa.start
        for byte in text.encode():
            state = table[state][byte]
        assert accepting[state] == bool(re.fullmatch(source, text, re.ASCII)), text


def test_a_table_has_a_limit_and_may_be_empty():
    with pytest.raises(ConstraintError, match="10000 states"):
        compile_regex("[ab]*a[ab]{20}")
    assert compile_regex(r"[^\s\S]").start == DEAD


def test_the_core_s_guide_allows_the_tokens_that_start_a_match(vocabulary):
    guide, matches = DFAGuide(compile_regex("the( é)?"), vocabulary), "the é".encode()
    state = guide.start
    for size in range(len(matches) + 1):
        expected = [bool(text) and matches[size:].startswith(text) for text in vocabulary.tokens]
        expected[1] = size in (3, len(matches))
        assert guide.mask(state) == bytes(expected)
        assert guide.is_finished(state) == (size == len(matches))
        if size < len(matches):
            state = guide.advance(state, vocabulary.tokens.index(matches[size : size + 1]))


@pytest.mark.parametrize("source", ["^a", "(?=a)", r"(a)\1", "a++", r"\bx", "[a"])
def test_the_core_refuses_what_it_does_not_read(source):
    with pytest.raises(ConstraintError, match="column"):
        regex_term(source)


class Numbered(Term):
    def __init__(self, number):
        self.number = number


def test_terms_whose_hashes_collide_stay_themselves():
    first, second = Numbered(-1), Numbered(-2)
    assert hash(-1) == hash(-2) and first is not second is not EMPTY
    assert Numbered(-1) is first and Numbered(-2) is second


def test_threads_that_race_get_the_same_terms():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            made = list(pool.map(lambda _: [Numbered(number) for number in range(20_000)], range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert all(terms == made[0] for terms in made)
