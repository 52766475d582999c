import mlx.core as mx
import pytest

import minigen

PATTERNS = ["(ha)+!", r"\d{1,3}(é|山)?", "a{3,12}", "(true|false|null)", '"[^"]{0,2}"']


def test_the_table_of_a_laugh(mine):
    table, accepting, [start] = mine.compile_dfa([mine.parse("(ha)+!")])
    assert isinstance(table, mx.array) and isinstance(accepting, mx.array), "Hint: table and accepting are mx.arrays"
    assert table.shape == (6, 256), "Hint: there are four states beside DEAD and FREE, each with a column for each byte"
    assert table[mine.DEAD].tolist() == [mine.DEAD] * 256 and not accepting[mine.DEAD], "Hint: state 0 must be EMPTY"
    assert table[mine.FREE].tolist() == [mine.FREE] * 256 and accepting[mine.FREE], (
        "Hint: state 1 must be any bytes at all"
    )
    for text, expected in {b"": "open", b"hah": "open", b"haha!": "a match", b"hat": "dead", b"ha!!": "dead"}.items():
        state = start
        for byte in text:
            state = table[state, byte].item()
        found = "dead" if state == mine.DEAD else "a match" if accepting[state] else "open"
        assert found == expected, (
            f"{text} should be {expected}, but is {found}. Hint: row s holds the numbers of s's derivatives"
        )


def test_terms_share_one_table(mine):
    dfa = mine.compile_dfa([mine.parse(pattern) for pattern in ["ab", "b", "ab"]])
    assert dfa.starts[0] == dfa.starts[2], "Hint: equal terms are one state"
    assert dfa.table[dfa.starts[0], ord("a")] == dfa.starts[1], (
        "Hint: after a, the term ab is b, which has a number already"
    )


def test_too_many_states_are_refused(mine):
    with pytest.raises(ValueError):
        mine.compile_dfa([mine.parse(f"a{{{mine.MAX_STATES + 10}}}")])
        pytest.fail("Hint: raise ValueError once there are more than MAX_STATES states")


@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_state_allows_the_tokens_that_minigen_does(mine, model, engine, pattern):
    dfa, guide = mine.compile_dfa([mine.parse(pattern)]), minigen.Regex(pattern).compile(engine.vocabulary)
    next_state = mine.token_table(dfa, model.vocabulary, model.end_tokens)
    assert next_state.shape == (len(dfa.table), len(model.vocabulary)), "Hint: next_state is [states, tokens]"
    assert mx.issubdtype(next_state.dtype, mx.integer), "Hint: states are integers; mx.zeros makes floats"
    rows, waiting, seen = next_state.tolist(), [(dfa.starts[0], guide.start, b"")], set()
    for state, theirs, text in waiting:
        for token, is_allowed in enumerate(guide.mask(theirs).tolist() + [False] * 3):
            piece, following = model.vocabulary[token], rows[state][token]
            hint = (
                "run all of its bytes in order, and no more: any padding must leave the state as it is"
                if piece
                else "the end token is allowed just at a match, and other tokens without bytes never"
            )
            verdict = "must be allowed" if is_allowed else "must lead to DEAD"
            assert (following != mine.DEAD) == is_allowed, (
                f"after {text}, token {token} ({piece}) {verdict}. Hint: {hint}"
            )
            if is_allowed and piece and (pair := (following, guide.advance(theirs, token))) not in seen:
                seen.add(pair)
                waiting.append((*pair, text + piece))


def test_the_free_state_allows_every_token(mine, model):
    next_state = mine.token_table(mine.compile_dfa([]), model.vocabulary, model.end_tokens)
    assert mx.all(next_state[mine.FREE] == mine.FREE), "Hint: from FREE, even a token without bytes leads to FREE"
