"""One row of positions, `[S]`, serves a whole batch."""

import pytest
import torch

from layers import AscendDeepseekScalingRotaryEmbedding, AscendRotaryEmbedding, TorchairRotaryEmbedding
from tests.support import oracles


@pytest.mark.parametrize("cls", [AscendRotaryEmbedding, TorchairRotaryEmbedding])
@pytest.mark.parametrize(("batch", "tokens"), [(3, 5), (4, 4), (1, 1), (2, 1)])
def test_positions_without_a_batch_axis(cls, batch, tokens, backend):
    rotary, positions = cls(16, backend=backend), torch.arange(tokens) + 3
    x = torch.randn(batch, tokens, 2, 16)
    expected = oracles.rotate(x, positions.expand(batch, -1), oracles.frequencies(16))
    for heads in (x, x.flatten(2)):
        for rotated in (
            *rotary(positions, heads, heads),
            *rotary.rotate(heads, heads, *rotary.cos_sin(positions)),
        ):
            oracles.assert_matches(rotated.view_as(x), expected, slack=oracles.phase_slack(x, positions))


def test_the_deepseek_module_gives_a_key_its_head_axis():
    rotary = AscendDeepseekScalingRotaryEmbedding(8, 8, 16, 100.0, False, 2.0, None)
    query, key, positions = torch.randn(2, 5, 3, 8), torch.randn(2, 5, 8), torch.arange(5)
    torch.testing.assert_close(rotary(positions, query, key), rotary(positions.expand(2, -1), query, key))
