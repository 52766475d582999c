import pytest

from minigen import Choice, JsonSchema
from minigen.models import kernels
from minigen.policies.drafts import worth_feeding


@pytest.mark.parametrize("device", [kernels.CPU, kernels.GPU])
@pytest.mark.parametrize("rows", [1, 2, 8, 16, 31, 32, 40])
@pytest.mark.parametrize("chances", [[0.9, 0.8, 0.7, 0.6], [0.5], [1.0] * 4])
def test_drafts_never_lower_a_steps_expected_rate(device, rows, chances):
    counts = worth_feeding([chances] * rows, rows, device.draft_cost, 0)
    expected = rows + sum(sum(chances[:count]) for count in counts)
    assert not any(counts) or expected / device.draft_cost(rows, sum(counts)) > rows


def test_a_lone_row_drafts_and_a_full_tile_does_not():
    assert worth_feeding([[0.9, 0.8, 0.7]], 1, kernels.GPU.draft_cost, 0.15) == [3]
    assert worth_feeding([[0.9, 0.8, 0.7]] * 32, 32, kernels.GPU.draft_cost, 0.15) == [0] * 32
    assert sum(worth_feeding([[0.9, 0.8, 0.7]] * 20, 20, kernels.GPU.draft_cost, 0.15)) == 12


def test_forced_text_gets_its_usual_tokens(smollm):
    schema = {"type": "object", "properties": {"shipping_department": {"const": "international"}}}
    schema["required"] = ["shipping_department"]
    result = smollm.generate("Say nothing.", constraint=JsonSchema(schema, whitespace="compact"))
    assert result.tokens == smollm.tokenize(result.text, raw=True)


def test_a_token_may_still_reach_past_the_forced_text(smollm):
    """Both choices start with "positi", which the tokenizer alone would cut in two."""
    result = smollm.generate("Not negative but", raw=True, constraint=Choice([" positive", " positions"]))
    assert result.tokens == smollm.tokenize(" positive", raw=True)
