"""The logits processor, called as mlx-lm calls it, and by mlx-lm itself."""

import json
import random
import re

import jsonschema
import mlx.core as mx
import pytest
import tiny

from minigen import ConstraintError, JsonSchema, Regex, RequestError
from minigen.masks import processor as processors

END, PATTERN = 1, r"\d{4}"


def allowed(processor, tokens, size=400):
    logits = processor(mx.array(tokens), mx.zeros((1, size), mx.bfloat16))
    assert logits.shape == (1, size) and logits.dtype == mx.bfloat16
    return [token for token, logit in enumerate(logits[0].tolist()) if logit == 0]


def answers(processor, prompts, vocabulary, rng):
    """One batch. Each row is also called once after its end token."""
    rows = [list(prompt) for prompt in prompts]
    running = list(zip(prompts, rows))
    while running:
        for prompt, row in list(running):
            token = rng.choice(allowed(processor, row))
            if END in row[len(prompt) :]:
                running = [pair for pair in running if pair[1] is not row]
            else:
                row.append(token)
    return [row[len(prompt) :] for prompt, row in zip(prompts, rows)]


def is_valid(answer, vocabulary):
    return bool(re.fullmatch(PATTERN, b"".join(vocabulary.tokens[token] for token in answer).decode()))


def related_prompts(vocabulary, rng, count):
    digits = [vocabulary.tokens.index(digit) for digit in (b"7", b"8")]
    return [[70, 71, *rng.choices(digits, k=rng.randrange(6))] for _ in range(count)]


@pytest.mark.parametrize("budget", [None, 4])
def test_prompt_after_prompt_however_they_overlap(budget, vocabulary):
    rng, processor = random.Random(0), Regex(PATTERN).logits_processor(vocabulary, budget)
    for prompt in related_prompts(vocabulary, rng, 60):
        for _ in range(3):
            [answer] = answers(processor, [prompt], vocabulary, rng)
            assert is_valid(answer, vocabulary)
            prompt = prompt + answer[: rng.randint(1, len(answer))]


def test_a_batch_of_overlapping_prompts_is_valid_or_raises(vocabulary):
    rng, outcomes = random.Random(0), set()
    for _ in range(150):
        processor = Regex(PATTERN).logits_processor(vocabulary)
        try:
            batch = answers(processor, related_prompts(vocabulary, rng, 3), vocabulary, rng)
            assert all(is_valid(answer, vocabulary) for answer in batch)
            outcomes.add("valid")
        except ConstraintError as error:
            assert "use a new processor" in str(error)
            outcomes.add("raised")
    assert outcomes == {"valid", "raised"}


def test_equal_prompts_may_share_a_batch(vocabulary):
    batch = answers(Regex(PATTERN).logits_processor(vocabulary), [[70, 71]] * 30, vocabulary, random.Random(0))
    assert all(is_valid(answer, vocabulary) for answer in batch)


def test_a_prompt_that_branches_off_an_abandoned_answer_raises(vocabulary):
    processor, (one, two) = Regex(PATTERN).logits_processor(vocabulary), map(vocabulary.tokens.index, (b"1", b"2"))
    allowed(processor, [70, 71])
    allowed(processor, [70, 71, one])
    with pytest.raises(ConstraintError, match="new processor"):
        allowed(processor, [70, 71, two])


def test_memory_is_bounded(vocabulary):
    processor, tokens = Regex("a*").logits_processor(vocabulary), [70, 71]
    for number in range(processors.MAX_ANSWERS + 9):
        processor(mx.array([5, number, 5]), mx.zeros(400))
    for _ in range(processors.MAX_STEPS_BACK + 9):
        processor(mx.array(tokens := [*tokens, vocabulary.tokens.index(b"a")]), mx.zeros(400))
    assert len(processor._answers) == processors.MAX_ANSWERS
    assert len(processor._answers[0].history) == processors.MAX_STEPS_BACK + 1


def test_too_small_a_budget_is_refused(vocabulary):
    with pytest.raises(RequestError, match="max_tokens is 1"):
        Regex(PATTERN).logits_processor(vocabulary, max_tokens=1)


@pytest.fixture(scope="module")
def peer(folder):
    return pytest.importorskip("mlx_lm").load(str(folder))


def test_under_mlx_lm_every_answer_is_complete_within_its_budget(peer, vocabulary):
    from mlx_lm.generate import generate_step
    from mlx_lm.sample_utils import make_sampler

    rng = random.Random(0)
    mx.random.seed(0)
    fields = {"name": {"type": "string", "minLength": 3}, "tags": {"type": "array", "items": {"type": "integer"}}}
    schema = {"type": "object", "properties": fields, "required": ["name", "tags"]}
    constraint = JsonSchema(schema)
    for _ in range(100):
        budget = rng.randint(22, 30)
        options = {"sampler": make_sampler(1.0), "logits_processors": [constraint.logits_processor(vocabulary, budget)]}
        steps = generate_step(mx.array([5, 6]), peer[0], max_tokens=budget, **options)
        jsonschema.validate(json.loads(b"".join(vocabulary.tokens[token] for token, _ in steps)), schema)


@pytest.mark.parametrize("drafts", [False, True])
def test_under_mlx_lm_one_processor_serves_prompts_in_turn(drafts, peer, vocabulary, tmp_path):
    import mlx_lm

    options = {"logits_processors": [Regex(PATTERN).logits_processor(vocabulary)]}
    if drafts:
        options |= {"draft_model": mlx_lm.load(str(tiny.write_model(tmp_path, seed=1)))[0], "num_draft_tokens": 3}
    for prompt in related_prompts(vocabulary, random.Random(0), 30):
        assert re.fullmatch(PATTERN, mlx_lm.generate(*peer, prompt, **options))


def test_one_processor_serves_a_batch_of_mlx_lm(peer, vocabulary):
    import mlx_lm

    pattern = r"[a-z]{3}-\d{4}-[A-Z]{2,5}"
    prompts = [list(range(5, 8 + count)) for count in range(0, 10, 2)]
    processor = Regex(pattern).logits_processor(vocabulary)
    texts = mlx_lm.batch_generate(*peer, prompts, max_tokens=20, logits_processors=[processor]).texts
    assert [bool(re.fullmatch(pattern, text)) for text in texts] == [True] * 5
