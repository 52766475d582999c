import math
import random
from collections import Counter

import mlx.core as mx
import pytest

from minigen import Request
from minigen.engine import sampler
from minigen.engine.sampler import Draw, sample

PROBABILITIES = [0.4, 0.3, 0.15, 0.1, 0.05]
LOGITS = [math.log(probability) + 3 for probability in PROBABILITIES]


def tokens(logits, count=1, mask=None, penalized=(), **options):
    draws = [Draw(Request("x", **options), 7, position, mask, penalized) for position in range(count)]
    return [pick.token for pick in sample(mx.array([logits] * count), draws, len(logits))]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1]),
        ({"temperature": 0, "top_k": 3}, [1]),
        ({"temperature": 1}, PROBABILITIES),
        ({"temperature": 0.5}, [probability**2 for probability in PROBABILITIES]),
        ({"top_k": 2}, PROBABILITIES[:2]),
        ({"top_p": 0.8}, PROBABILITIES[:3]),
        ({"top_p": 1.0}, PROBABILITIES),
        ({"top_p": 0}, [1]),
        ({"min_p": 0.2}, PROBABILITIES[:4]),
        ({"top_k": 3, "top_p": 0.8}, PROBABILITIES[:2]),
    ],
)
def test_distributions(options, weights):
    counts = Counter(tokens(LOGITS, 3000, **options))
    assert sorted(counts) == list(range(len(weights)))
    assert [counts[token] / 3000 for token in sorted(counts)] == pytest.approx(
        [w / sum(weights) for w in weights], abs=0.03
    )


@pytest.mark.parametrize("options", [{"top_p": 0.9}, {"top_p": 0.05}, {"top_k": 40, "top_p": 0.5}, {"min_p": 0.01}])
def test_the_shortlist_never_changes_the_answer(options, monkeypatch):
    rng = random.Random(0)
    logits = [rng.gauss(0, 2) for _ in range(1003)]
    monkeypatch.setattr(sampler, "SHORTLIST", 2000)
    full = tokens(logits, 100, **options)
    monkeypatch.setattr(sampler, "SHORTLIST", 4)
    assert tokens(logits, 100, **options) == full


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-5}])
def test_the_best_legal_token_always_survives(options):
    assert tokens([900.0, 0, -500, -700], 5, mx.array([False, False, True, True]), **options) == [2] * 5


def test_penalties_and_bias():
    assert tokens([2.0, 1.9], penalized=[0], repetition_penalty=1.1) == [1]
    assert tokens([-1.0, -1.05], penalized=[0], repetition_penalty=1.1) == [1]
    assert tokens([2.0, 1.0], penalized=[0, 0], presence_penalty=0.6) == [0]
    assert tokens([2.0, 1.0], penalized=[0, 0], frequency_penalty=0.6) == [1]
    assert tokens([2.0, 1.0], logit_bias={1: 1.5}) == [1]


def test_logprobs_are_the_models_own():
    request = Request("x", logprobs=2, logit_bias={3: 9}, temperature=0.01)
    [pick] = sample(mx.array([LOGITS]), [Draw(request, 0, 0, mx.array([False, True, True, True, True]), ())], 5)
    token, logprob, top = pick.report.logprob
    assert (token, [token for token, _ in top], pick.report.allowed, pick.report.overruled) == (3, [0, 1], 4, True)
    assert [math.exp(logprob), math.exp(top[0][1]), pick.report.removed] == pytest.approx([0.1, 0.4, 0.4], abs=1e-5)
