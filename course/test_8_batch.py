import re

import pytest

PATTERNS = ["(ha){2,3}!", r"\d{3}-[a-c]{2}"]


@pytest.fixture(scope="module")
def starts_and_table(mine, model):
    dfa = mine.compile_dfa([mine.parse(pattern) for pattern in PATTERNS])
    return dfa.starts, mine.token_table(dfa, model.vocabulary, model.end_tokens)


@pytest.fixture
def starts(starts_and_table):
    return starts_and_table[0]


@pytest.fixture
def run(mine, model, starts_and_table):
    def answers(*requests):
        for _ in range(max(request.max_tokens for request in requests)):
            if running := [request for request in requests if not request.is_done]:
                allowed = mine.masks(starts_and_table[1], running)
                assert allowed.shape == (len(running), len(model.vocabulary)), "Hint: the masks are [requests, tokens]"
                lengths = [len(request.answer) for request in running]
                mine.step(model, starts_and_table[1], running, allowed)
                for request, length in zip(running, lengths):
                    hint = "after an end token, set is_done. Append any other token to the answer"
                    assert request.is_done or len(request.answer) > length, f"a request stood still. Hint: {hint}"
        assert all(request.is_done for request in requests), "Hint: a request is done once its answer has max_tokens"
        return [b"".join(model.vocabulary[token] for token in request.answer) for request in requests]

    return answers


def test_a_free_request_gives_minigen_s_tokens(mine, engine, run):
    run(request := mine.Request([0, 74, 103], max_tokens=8))
    expected = engine.generate([0, 74, 103], max_tokens=8).tokens
    assert request.answer == expected, "Hint: the model must read the prompt and then the answer so far"


@pytest.mark.parametrize("which", [0, 1])
def test_an_answer_matches_and_ends(mine, model, run, starts, which):
    [answer] = run(request := mine.Request([0, 74], starts[which], temperature=1, seed=3))
    hint = "give forbidden tokens minus infinity before sampling, and then move request.state on"
    assert re.fullmatch(PATTERNS[which].encode(), answer), f"{answer} does not match {PATTERNS[which]}. Hint: {hint}"
    assert model.end_tokens[0] not in request.answer, (
        "Hint: an end token ends the request, and is not part of its answer"
    )


def test_a_constraint_can_be_used_twice(mine, run, starts):
    first, second = (run(mine.Request([0, 74], starts[1])) for _ in "ab")
    assert first == second, "the second answer differs. Hint: keep the state in the request, and nowhere else"


def test_a_request_does_not_depend_on_its_neighbours(mine, run, starts):
    def requests():
        yield mine.Request([0, 74, 75], starts[0], temperature=1, seed=1)
        yield mine.Request([0, 90], max_tokens=3)  # a plain one, which leaves early
        yield mine.Request([0, 74], starts[1])
        yield mine.Request([0, 91, 92, 93], starts[1], temperature=2, top_k=5, seed=2)

    for number, (request, together) in enumerate(zip(requests(), run(*requests()))):
        [alone] = run(request)
        hint = "each request has its own state, mask, settings and seed"
        assert together == alone, f"request {number} gives {alone} alone, but {together} in a batch. Hint: {hint}"


def test_each_draw_has_a_seed_of_its_own(mine, run, starts, monkeypatch):
    seeds, sample = [], mine.sample
    monkeypatch.setattr(
        mine, "sample", lambda *given, **named: seeds.append([*given, *named.values()][-1]) or sample(*given, **named)
    )
    run(*[mine.Request([0], starts[1], temperature=1, seed=seed) for seed in (1, 2)])
    assert len(set(seeds)) == len(seeds) > 2, "two draws had one seed. Hint: it depends on request.seed and len(answer)"
