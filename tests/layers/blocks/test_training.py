"""Every block learns as constructed, under each of PyTorch's training tools."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

import layers
from layers.backends.reference import sparse_attention
from tests.support.blocks import BLOCKS, EIGHT, MIXERS, SIZE, assert_same, full_loss, gradients
from tests.support.ranks import on_ranks

DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
each_block = pytest.mark.parametrize("name", EIGHT)


def train(block, loss, steps, rate=0.01):
    optimizer, losses = torch.optim.Adam(block.parameters(), rate), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss())
        losses[-1].backward()
        optimizer.step()
    return losses[0].item(), losses[-1].item()


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("on_meta", [False, True])
def test_every_parameter_gets_a_gradient(name, on_meta):
    block = BLOCKS[name](device="meta" if on_meta else None)
    if on_meta:
        assert all(x.is_meta for x in (*block.parameters(), *block.buffers()))
        for tensor in block.to_empty(device="cpu").state_dict().values():
            tensor.fill_(torch.nan)
        block.reset_parameters()
    found = gradients(full_loss(block, torch.randn(2, 24, SIZE)), block)
    for (path, _), gradient in zip(block.named_parameters(), found, strict=True):
        assert gradient.isfinite().all() and gradient.any(), path


@pytest.mark.parametrize("name", MIXERS)
def test_a_fresh_mixer_learns_to_recall_the_previous_token(name):
    model = nn.Sequential(nn.Embedding(8, SIZE), MIXERS[name](), nn.Linear(SIZE, 8))

    def loss():
        tokens = torch.randint(8, (8, 8))
        return nn.functional.cross_entropy(model(tokens)[:, 1:].mT, tokens[:, :-1])

    assert train(model, loss, 70, 0.02)[1] < 1.2  # chance is 2.08


@each_block
def test_autocast_checkpointing_and_a_graph(name, graphs):
    block, hidden = BLOCKS[name](), torch.randn(2, 12, SIZE, requires_grad=True)
    expected = gradients(full_loss(block, hidden), block, hidden)
    assert_same(gradients(checkpoint(full_loss, block, hidden, use_reentrant=False), block, hidden), expected)
    compiled = torch.compile(full_loss, backend=graphs, fullgraph=True)
    assert_same(gradients(compiled(block, hidden), block, hidden), expected)
    with torch.autocast("cpu", torch.bfloat16):
        loss = full_loss(block, hidden)
    found = gradients(loss, block, hidden)
    rough, exact = (torch.cat([x.flatten() for x in each]) for each in (found, expected))
    assert (rough - exact).norm() < 0.1 * exact.norm()


@each_block
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_dtype_reaches_every_parameter(name, dtype):
    block, hidden = BLOCKS[name](dtype=dtype), torch.randn(1, 6, SIZE, dtype=dtype)
    assert {x.dtype for x in block.parameters()} == {dtype}
    expected = copy.deepcopy(block).float()(hidden.float())
    torch.testing.assert_close(block(hidden), expected.to(dtype), rtol=0.02, atol=0.02)


class Stack(nn.Sequential):
    def forward(self, hidden, auxiliary):
        return sum(full_loss(block, hidden) if auxiliary else block(hidden).square().mean() for block in self)


def data_parallel(mesh):
    torch.manual_seed(0)
    # With 64 experts some are idle, and other ones on each rank.
    model = Stack(*(BLOCKS[name]() for name in EIGHT), layers.MixtureOfExperts(SIZE, 4, 64, 2))
    hidden = torch.randn(2, 1, 12, SIZE)
    replicated, sharded = (
        DistributedDataParallel(copy.deepcopy(model)),
        fully_shard(copy.deepcopy(model), mesh=mesh),
    )
    for auxiliary in (False, True):
        expected = gradients(sum(model(x, auxiliary) for x in hidden) / 2, model)
        for wrapped, whole in ((replicated, lambda x: x), (sharded, lambda x: x.full_tensor())):
            wrapped.zero_grad()
            wrapped(hidden[mesh.get_local_rank()], auxiliary).backward()
            assert_same([whole(x.grad) for x in wrapped.parameters()], expected)

    for name in EIGHT:
        block = fully_shard(BLOCKS[name](device="meta"), mesh=mesh).to_empty(device="cpu")
        block.reset_parameters()
        for method in {"balance_loss", "indexer_loss"} & set(dir(block)):
            register_fsdp_forward_method(block, method)
        full_loss(block, hidden[0]).backward()
        assert all(x.grad.full_tensor().isfinite().all() for x in block.parameters())


def test_ddp_and_fsdp2_give_the_gradients_of_one_process(tmp_path):
    on_ranks(data_parallel, 2, tmp_path)


def test_the_balance_loss_is_that_of_transformers():
    block, hidden, mask = BLOCKS["experts"](), torch.randn(2, 9, SIZE), torch.rand(2, 9) < 0.6
    for key_mask in (None, mask):
        logits = hidden.flatten(0, 1) @ block.gate.weight.T
        losses = (
            block.balance_loss(hidden, key_mask=key_mask),
            load_balancing_loss_func((logits,), 4, 2, key_mask),
        )
        assert_same(*losses)
        assert_same(*(gradients(loss, block) for loss in losses))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_a_router_starts_even_and_the_balance_loss_evens_it_out(scoring):
    block, hidden = layers.MixtureOfExperts(SIZE, 4, 8, 2, scoring=scoring), torch.randn(512, SIZE)

    def least_load(x):
        return block.gate(x)[1].flatten().bincount(minlength=8).min()

    assert least_load(hidden) > 64 > least_load(hidden + 2)  # an even share is 128
    train(block, lambda: block.balance_loss(hidden + 2), 100, 0.003)
    assert least_load(hidden + 2) > 64


def test_routing_by_token_id():
    block, hidden = layers.MixtureOfExperts(SIZE, 4, 8, 2, vocab_size=20), torch.randn(20, SIZE)
    assert block.gate(hidden, torch.arange(20))[1].flatten().bincount().tolist() == [5] * 8
    for ids, message in (
        (None, "needs token_ids"),
        (torch.arange(3), "one id"),
        (torch.arange(20) - 1, "got -1"),
    ):
        with pytest.raises(ValueError, match=message):
            block(hidden, ids)


def test_the_indexer_loss_is_deepseeks_divergence(monkeypatch):
    """At position 0 nothing is rotated, so the dense formula needs only the projections."""
    monkeypatch.setattr(sparse_attention, "_MOST_VALUES", 10_000)  # for several blocks of queries
    block, x, causal = (
        MIXERS["sparse"](index_heads=24).double(),
        torch.randn(150, SIZE).double(),
        torch.ones(150, 150).tril() > 0,
    )
    indexer = block.indexer
    products = torch.einsum("qhd,kd->qhk", indexer.wq_b(x).view(150, 24, 16), indexer.k_norm(indexer.wk(x)))
    scores = (indexer.weights_proj(x)[..., None] * products.relu()).sum(1) / (24 * 16) ** 0.5
    best = scores.where(causal, -torch.inf).topk(6).indices
    chosen = torch.zeros_like(causal).scatter(1, best, True) & causal
    latent, shared = block.kv_a_proj_with_mqa(x).split(8, dim=-1)
    keys = block.kv_b_proj(block.kv_a_layernorm(latent)).view(150, 2, 32)[..., :16]
    keys = torch.cat((keys, shared[:, None].expand(-1, 2, -1)), dim=-1)
    logits = torch.einsum("qhd,khd->hqk", block.q_proj(x).view(150, 2, 24), keys) / 24**0.5
    target = logits.where(chosen, -torch.inf).softmax(-1).mean(0).detach()
    expected = (target * (target.log() - scores.where(chosen, -torch.inf).log_softmax(-1)))[
        chosen
    ].sum() / 150
    actual = block.indexer_loss(x, positions=torch.zeros(150).long())
    assert_same(actual, expected)
    assert_same(gradients(actual, block), gradients(expected, block))


@pytest.mark.parametrize("name", ["sparse", "indexed"])
def test_recomputed_blocks_of_queries_give_the_same_gradients(name, monkeypatch):
    block, hidden = MIXERS[name](), torch.randn(2, 24, SIZE, requires_grad=True)
    expected = gradients(full_loss(block, hidden), block, hidden)
    monkeypatch.setattr(sparse_attention, "_MOST_COPYING", 7)
    assert_same(gradients(full_loss(block, hidden), block, hidden), expected)


@pytest.mark.parametrize("name", ["sparse", "indexed"])
def test_the_indexer_loss_trains_the_indexer_alone_on_real_tokens(name):
    block, hidden = MIXERS[name](), torch.randn(2, 24, SIZE, requires_grad=True)
    mask = torch.arange(24) >= torch.tensor([[0], [8]])
    expected = (24 * block.indexer_loss(hidden[0]) + 16 * block.indexer_loss(hidden[1, 8:])) / 40
    assert_same(block.indexer_loss(hidden, key_mask=mask), expected)
    assert_same(block.indexer_loss(hidden[mask], cu_seqlens=torch.tensor([0, 24, 40])), expected)
    first, last = train(block, lambda: block.indexer_loss(hidden), 30)
    assert last < 0.7 * first and hidden.grad is None
    assert all((x.grad is not None) == ("indexer" in path) for path, x in block.named_parameters())


@pytest.mark.parametrize("name", BLOCKS)
def test_every_bad_argument_is_named(name):
    build = BLOCKS[name]
    parameters = build.func.__init__.__annotations__.keys() - {"return", "options"}
    given = dict(zip(build.func.__init__.__annotations__, build.args, strict=False)) | build.keywords
    for parameter in parameters:
        with pytest.raises(ValueError, match=f"{parameter}.* got "):
            build.func(**{**given, parameter: "wrong"})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("grouped", {"head_size": 8, "rotary": layers.AscendRotaryEmbedding(4)}, "of 8, got one for 4"),
        ("sparse", {"window": 4}, "window=4 has no meaning"),
        ("indexed", {"compress_rate": None}, "top_k=3 needs groups"),
        ("indexed", {"rotary": layers.AscendRotaryEmbedding(16, scaling=DYNAMIC)}, "'dynamic'"),
        ("experts", {"groups": 2, "scoring": "sqrtsoftplus"}, "groups=2 needs"),
        ("delta", {"num_key_heads": 3}, "multiple of the 3 key heads, got 2"),
    ],
)  # fmt: skip
def test_options_that_do_not_go_together_are_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        BLOCKS[name](**options)
