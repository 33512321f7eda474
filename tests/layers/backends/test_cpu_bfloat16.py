"""Attention on a processor's bfloat16 units must err no more than SDPA does in that dtype."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from layers import SlidingWindowAttention, backends
from layers.backends.cpu import native
from layers.backends.ops import Distant, Keys, SparseAttentionCall
from layers.functional import flash_attn_func
from tests.support.attention import feed, heads, qkv
from tests.support.kernels import SETS
from tests.support.oracles import assert_matches, exact, flash_attend
from tests.support.pages import LAYOUTS, Scene

pytestmark = pytest.mark.skipif("avx512_bf16" not in SETS, reason="this processor has no bfloat16 units")


@pytest.fixture(autouse=True)
def _same_threads_afterwards():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def in_float32(work):
    """Run `work` with the fastest set that lacks the bfloat16 units."""
    original = native.kernels.instruction_set()
    assert native.kernels.use_instruction_set(SETS[SETS.index("avx512_bf16") + 1])
    try:
        return work()
    finally:
        native.kernels.use_instruction_set(original)


def took_the_units(result, float32_result):
    """Rounded weights move many last bits of a result. Another order of float32 sums moves hardly any."""
    return (result != float32_result).float().mean().item() > 0.02


def bias_of(layer, query, key, real):
    """Return what the layer's options add to the scores, `[N, Sq, Sk + 1]`. The last key is a sink."""
    query, key, length = exact(query)[0], exact(key)[0], key.shape[1]
    behind = torch.arange(length - len(query), length)[:, None] - torch.arange(length)
    bias = query.new_zeros(layer.num_heads, *behind.shape)
    if layer.softcap:
        key = key.repeat_interleave(layer.num_heads // layer.num_kv_heads, dim=1)
        scores = torch.einsum("ind,jnd->nij", query, key) * layer.scale
        bias = layer.softcap * torch.tanh(scores / layer.softcap) - scores
    if layer.alibi_slopes is not None:
        bias = bias - exact(layer.alibi_slopes)[:, None, None] * behind.abs()
    seen = real & ((behind.abs() < (layer.window or math.inf)) | (real.cumsum(0) <= layer.keep_first))
    bias = bias.masked_fill(~(seen & (behind >= 0) if layer.causal else seen), -math.inf)
    sinks = torch.full((layer.num_heads,), -1e4) if layer.sinks is None else layer.sinks.detach()
    return torch.cat((bias, exact(sinks)[:, None, None].expand(-1, len(query), 1)), dim=2)


def sdpa(tensors, bias, scale):
    """Call SDPA with a key of zeros for the sink. Its fused kernel takes one size for all heads."""
    size = max(x.shape[3] for x in tensors)
    padded = [F.pad(x, (0, size - x.shape[3], 0, 0, 0, int(i > 0))) for i, x in enumerate(tensors)]
    output = F.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in padded), bias[None], scale=scale, enable_gqa=True
    )
    return output.transpose(1, 2)[..., : tensors[2].shape[3]]


def with_gradients(attend, tensors, gradient):
    leaves = [x.detach().requires_grad_() for x in tensors]
    output = attend(leaves)
    return [output, *(() if gradient is None else torch.autograd.grad(output, leaves, gradient.to(output)))]


def error_of(result, truth):
    return ((exact(result) - truth).norm() / truth.norm()).item()


def compare_with_sdpa(results, layer, tensors, real, gradient=None):
    """Return our error over SDPA's for the output, and with a `gradient` for those of its three inputs."""
    wide, bias, scale = list(map(exact, tensors)), bias_of(layer, *tensors[:2], real), layer.scale
    with sdpa_kernel(SDPBackend.MATH):
        truths = with_gradients(lambda x: sdpa(x, bias_of(layer, *x[:2], real), scale), wide, gradient)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        peers = with_gradients(lambda x: sdpa(x, bias.float(), scale), tensors, gradient)
    # SDPA takes no gradient through its bias, so under a soft cap it has a truth of its own.
    peer_truths = with_gradients(lambda x: sdpa(x, bias, scale), wide, gradient) if layer.softcap else truths
    ratios = []
    for result, truth, peer, peer_truth in zip(results, truths, peers, peer_truths, strict=True):
        ratios.append(error_of(result, truth) / error_of(peer, peer_truth))
        # Both errors are samples of rounding noise, so on a small tensor ours can be the larger by chance.
        assert ratios[-1] <= 1 + 4 / math.sqrt(truth.numel())
    return ratios


def any_layer(draw, causal, keep_first=0):
    kv_heads = draw.choice([1, 2])
    count = kv_heads * draw.choice([1, 3, 4])
    torch.manual_seed(draw.randrange(1000))
    torch.set_num_threads(draw.choice([1, 2, 3]))
    layer = SlidingWindowAttention(
        count, draw.choice([5, 16, 33, 64, 81]), draw.choice([None, 100, 151]), num_kv_heads=kv_heads,
        scale=draw.choice([None, 0.3]), causal=causal, softcap=draw.choice([None, None, 5.0]),
        learned_sinks=draw.random() < 0.4, keep_first=keep_first,
        alibi_slopes=torch.rand(count) / 20 if draw.random() < 0.4 else None,
    )  # fmt: skip
    if layer.sinks is not None:
        torch.nn.init.normal_(layer.sinks)
    return layer


def ratios_in_training(seed):
    draw = random.Random(seed)
    layer = any_layer(draw, draw.random() < 0.7, draw.choice([0, 0, 3, 110]))
    length = draw.choice([193, 230, 301])
    queries, layout = draw.choice([length, length, 65]), draw.choice(["contiguous", "head-major", "slice"])
    sizes = layer.head_size, draw.choice([layer.head_size, layer.head_size, 7, 48])
    query = heads(1, queries, layer.num_heads, sizes[0], torch.bfloat16, layout)
    tensors = [query, *(heads(1, length, layer.num_kv_heads, x, torch.bfloat16, layout) for x in sizes)]
    real = torch.rand(length) < draw.choice([0.8, 1, 1])
    gradient = heads(1, queries, layer.num_heads, sizes[1], torch.bfloat16)

    unseen = bias_of(layer, *tensors[:2], real)[0, :, :-1].isinf().all(dim=0)
    spoiled = [query, *(x.clone() for x in tensors[1:])]
    for x in spoiled[1:]:
        x[:, unseen] = draw.choice([math.nan, math.inf])

    def run():
        return with_gradients(lambda x: layer(*x, key_mask=real[None]), spoiled, gradient)

    results = run()
    assert took_the_units(results[0], in_float32(run)[0])
    return compare_with_sdpa(results, layer, tensors, real, gradient)


def test_output_and_gradients():
    assert torch.tensor([ratios_in_training(seed) for seed in range(24)]).mean(dim=0).max() <= 1


def test_the_backward_runs_on_the_units_too():
    tensors = [x.requires_grad_() for x in qkv(130, dtype=torch.bfloat16)]
    output = SlidingWindowAttention(4, 16, num_kv_heads=2)(*tensors)

    def backward():
        return torch.autograd.grad(output, tensors, output, retain_graph=True)

    assert all(map(took_the_units, backward(), in_float32(backward)))


@torch.no_grad()
@pytest.mark.parametrize("seed", range(8))
def test_over_pages(seed):
    draw = random.Random(seed)
    layer, rows = any_layer(draw, True), [(draw.choice([100, 333]), draw.choice([70, 131]))]
    scene = Scene(layer, rows, draw.choice([1, 5, 16]), draw.choice(list(LAYOUTS)), torch.bfloat16)
    new, options = scene.arguments(packed=False)
    output, tensors = layer(*new, **options), [scene.queries[0], *scene.tokens[0]]
    compare_with_sdpa([output], layer, tensors, torch.ones(sum(rows[0]), dtype=torch.bool))
    assert took_the_units(output, in_float32(lambda: layer(*new, **options)))


def test_sparse_attention():
    layer = SlidingWindowAttention(32, 24, num_kv_heads=1)
    tensors = [
        heads(1, length, count, 24, torch.bfloat16) for length, count in ((20, 32), (150, 1), (150, 1))
    ]
    keys, counts = Keys(*tensors[1:]), torch.arange(131, 151)[None]
    distant = Distant(keys, torch.zeros_like(counts), counts)
    call = SparseAttentionCall(tensors[0], keys, 0, distant, None, 1, layer.scale, 0.0, None)
    output = backends.run(call, "cpu")
    compare_with_sdpa([output], layer, tensors, torch.ones(150, dtype=torch.bool))
    assert took_the_units(output, in_float32(lambda: backends.run(call, "cpu")))


def test_rounding_the_weights_moves_neither_their_sum_nor_its_logarithm():
    query, key, value = qkv(200, dtype=torch.bfloat16)
    value = value[:, :1].expand_as(value)
    output, log_sums, _ = flash_attn_func(query, key, value, causal=True, return_attn_probs=True)
    assert torch.equal(output, value.repeat_interleave(2, dim=2))
    assert_matches(log_sums[0], flash_attend(query[0], key[0], value[0], causal=True)[1])


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("operand", range(3))
def test_a_number_that_is_not_finite_shows_in_the_output(operand, bad):
    tensors = [x.abs() for x in qkv(200, dtype=torch.bfloat16)]
    tensors[operand][0, 150, 0, 3] = bad
    assert not SlidingWindowAttention(4, 16, num_kv_heads=2)(*tensors)[0, 150, 0, 3].isfinite()


@torch.no_grad()
def test_a_step_that_may_verify_draft_tokens_stays_in_float32():
    layer, tensors = SlidingWindowAttention(4, 16, num_kv_heads=2), qkv(233, dtype=torch.bfloat16)

    def steps():
        return feed(layer, layer.new_cache(), tensors, [200, 16, 17])[:, 200:].split([16, 17], dim=1)

    assert list(map(took_the_units, steps(), in_float32(steps))) == [False, True]
