import itertools
import re

import pytest

TEXTS = ["".join(letters) for size in range(6) for letters in itertools.product("abé", repeat=size)]
HINTS = {
    "a": "Bytes derives to EPSILON or EMPTY, and is never nullable",
    "ab": "Cat derives its head, and keeps its tail",
    "a|ab|é": "Or derives every option, and is nullable if any is",
    "(ab)+": "Repeat derives one copy of its body, and one copy fewer follows. The lower count stops at 0",
    "a{2,3}": "both counts of a Repeat go down by one. Build it with repeat(), which gives ε when no copies are left",
    "a?b": "if the head of a Cat is nullable, the byte may also belong to the tail",
    "a*b*": "a Cat is nullable only if both parts are",
    "(a?){2}b": "a Repeat is nullable if its body is, whatever its lower count",
    "([ab]{1,2}|é)*b": "combine the rules",
}


@pytest.mark.parametrize("pattern", HINTS)
def test_derivatives_match_what_re_does(mine, pattern):
    start = mine.parse(pattern)
    for text in TEXTS:
        term = start
        for byte in text.encode():
            term = mine.derive(term, byte)
        expected = bool(re.fullmatch(pattern, text))
        verdict = "should match" if expected else "should not match"
        assert bool(mine.nullable(term)) == expected, f"{pattern} {verdict} {text!r}. Hint: {HINTS[pattern]}"


@pytest.mark.parametrize("pattern", ["(ha)+!", "(a|aa)*b", "a*a*"])
def test_the_derivatives_come_to_an_end(mine, pattern):
    found = {mine.parse(pattern)}
    for _ in range(12):
        found |= {mine.derive(term, byte) for term in found for byte in b"ha!b"}
        assert len(found) < 10, f"{pattern} has ever more derivatives. Hint: build terms with cat, any_of and repeat"
    assert mine.EMPTY in found, (
        "Hint: a dead end must be EMPTY itself. Build terms with cat and any_of, not with classes"
    )
