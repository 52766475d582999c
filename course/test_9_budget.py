import math
import re

import mlx.core as mx
import pytest


def tables(mine, model, pattern):
    dfa = mine.compile_dfa([mine.parse(pattern)])
    next_state = mine.token_table(dfa, model.vocabulary, model.end_tokens)
    return dfa, next_state, mine.distances(next_state, dfa.accepting)


@pytest.mark.parametrize(
    ("pattern", "expected", "hint"),
    [
        ("a*", 0, "an accepting state is at distance 0"),
        ("x", 1, "a state is one token further than the nearest that it leads to"),
        ("true", 1, "count tokens, not bytes: true is one token"),
        ("xyz|hahaha", 2, "take the least over all tokens: hah and aha"),
        ("x{20}", 20, "go on until nothing changes"),
    ],
)
def test_distances(mine, model, pattern, expected, hint):
    dfa, _, distance = tables(mine, model, pattern)
    found = distance[dfa.starts[0]].item()
    assert found == expected, f"{pattern} starts at distance {expected}, not {found}. Hint: {hint}"
    assert distance[mine.DEAD].item() == math.inf, (
        "Hint: no tokens lead from DEAD to a match, so its distance is infinity"
    )


@pytest.mark.parametrize(
    ("max_tokens", "written", "expected"), [(2, 0, [b"ha"]), (3, 0, [b"h", b"ha", b"hah"]), (5, 3, [b"ha"])]
)
def test_a_token_must_leave_room_to_finish(mine, model, max_tokens, written, expected):
    dfa, next_state, distance = tables(mine, model, "(ha)+!")
    requests = [mine.Request([0], dfa.starts[0], max_tokens, answer=[5] * written), mine.Request([0], max_tokens=1)]
    tight, free = mine.masks_in_budget(next_state, distance, requests)
    found = [text for text, is_allowed in zip(model.vocabulary, tight.tolist()) if is_allowed]
    hint = "the token itself takes one of those that are left, and a completion may take all the rest"
    assert found == expected, (
        f"with {max_tokens - written} tokens left, (ha)+! allows {expected}, not {found}. Hint: {hint}"
    )
    assert mx.all(free), "Hint: a request in state FREE may take any token, even as its last"


@pytest.mark.parametrize("pattern", [r"[a-z ]+\. End", r'\["\w+"(, "\w+")*\]', r"\d+(é|山){2}"])
def test_a_random_model_always_finishes_in_time(mine, model, pattern):
    dfa = mine.compile_dfa([mine.parse(pattern)])
    requests = [mine.Request([0, 74], dfa.starts[0], budget, temperature=1, seed=budget) for budget in range(6, 12)]
    for request, answer in zip(requests, mine.generate(model, dfa, requests)):
        assert re.fullmatch(pattern, answer.decode(errors="replace")), f"{answer} does not match {pattern}"
        assert len(request.answer) <= request.max_tokens
