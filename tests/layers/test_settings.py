"""Assigning to a public attribute of any module takes effect in the next call, or is refused."""

import copy
import importlib
import inspect
import io
import pickle
import pkgutil
from unittest import mock

import pytest
import torch
from torch import nn

import layers
from layers import (
    AscendDeepseekScalingRotaryEmbedding,
    AscendRotaryEmbedding,
    CompressedAttention,
    GatedDeltaNet,
    GatedMLP,
    GroupedQueryAttention,
    LatentAttention,
    MixtureOfExperts,
    SlidingWindowAttention,
    SparseLatentAttention,
    TorchairRotaryEmbedding,
    backends,
)
from layers.attention.sparse import Selector, SparseAttention
from layers.backends.ops import Keys, NormCall
from layers.blocks.base import Block
from layers.blocks.compressor import Compressor, GroupIndexer, Pooling
from layers.blocks.indexed import IndexedMixer
from layers.blocks.mixer import Mixer
from layers.blocks.norm import LayerNorm, RMSNorm
from layers.blocks.router import Router
from layers.blocks.sparse_latent import TokenIndexer
from layers.cache.protocol import OpenStep
from layers.cached_layer import CachedLayer
from layers.causal_conv import CausalConvolution
from layers.indices import IndexHolder
from layers.linear import GroupedLinear, Linear
from layers.ngram_embedding import NGramEmbedding, Shard, ShardedEmbedding
from layers.operation import Operation
from layers.rotary.angles import Angles
from layers.rotary.base import RotaryBase
from layers.settings import Configured
from tests.support import oracles

X = torch.randn(1, 12, 16, generator=torch.Generator().manual_seed(0))
HEADS, POSITIONS = X.view(1, 12, 2, 8), torch.arange(12)[None]
STEP, KEYS = OpenStep(), Keys(HEADS[:, :, :1], HEADS[:, :, :1], None)
ROTARIES = {
    AscendRotaryEmbedding: lambda: AscendRotaryEmbedding(8),
    TorchairRotaryEmbedding: lambda: TorchairRotaryEmbedding(8),
    AscendDeepseekScalingRotaryEmbedding: lambda: AscendDeepseekScalingRotaryEmbedding(
        8, 8, 16, 100.0, True, 2.0, None
    ),
}


def latent():
    sizes = {"kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 4}
    return LatentAttention(16, 2, q_lora_rank=8, scale=0.3, **sizes)


def run_latent(module):
    return module(X)


def experts():
    return MixtureOfExperts(16, 8, 8, 2, scoring="sigmoid", groups=2, shared_size=8)


def compressed():
    return CompressedAttention(16, 2, window=3, compress_rate=2, top_k=2, o_groups=1)


def run_indexer(module):
    block = compressed()
    return module(X, X[..., :8], Angles.gather(block.rotary, block.angle_spec(), X, STEP), STEP)


def run_compressor(module):
    keys, chosen = run_indexer(module)
    return keys.key, chosen


def router():
    return experts().gate


def run_shard(shard):
    table = ShardedEmbedding(12, 4, 1)
    table.shard_0 = shard
    return table(POSITIONS, torch.float32)


def ngrams():
    return NGramEmbedding(8, longest=2, heads=2, least_rows=7, number=0, multiple=1, shards=1, end_token=3)


def run_table(table):
    """Its number of rows decides which offsets its owner loads."""
    owner, loads = ngrams(), True
    owner.ngram_embedding = table
    try:
        owner.load_state_dict({"ngram_heads_offsets": torch.tensor([0, 15])}, strict=False)
    except ValueError:
        loads = False
    return table(POSITIONS, torch.float32), torch.tensor(loads)


# For each class: how to build one, and a call that depends on all that it has.
CASES = {
    **{kind: (build, lambda m: m(POSITIONS, HEADS, HEADS)) for kind, build in ROTARIES.items()},
    SlidingWindowAttention: (
        lambda: SlidingWindowAttention(2, 8, 3, learned_sinks=True),
        lambda m: m(HEADS, HEADS, HEADS),
    ),
    LatentAttention: (latent, run_latent),
    GroupedQueryAttention: (lambda: GroupedQueryAttention(16, 2, qk_norm=True), lambda m: m(X)),
    SparseLatentAttention: (lambda: SparseLatentAttention(16, 2, kv_lora_rank=8, top_k=3), lambda m: m(X)),
    CompressedAttention: (compressed, lambda m: m(X)),
    Compressor: (lambda: compressed().compressor, run_compressor),
    GroupIndexer: (lambda: compressed().compressor.indexer, run_indexer),
    TokenIndexer: (lambda: TokenIndexer(16, 8, 2, 8, 3, None), run_indexer),
    Selector: (
        lambda: Selector(3, None),
        lambda m: m.choose(m.call(HEADS, None, KEYS, STEP.places(X))),
    ),
    SparseAttention: (
        lambda: SparseAttention(2, 1, 0.3),
        lambda m: m(m.call(HEADS, KEYS, STEP.places(X), None)),
    ),
    Operation: (lambda: Operation("norm", None), lambda m: m(NormCall(X, torch.ones(16), 0.1))),
    CausalConvolution: (lambda: CausalConvolution(16, 3), lambda m: m(X, STEP)),
    GatedDeltaNet: (
        lambda: GatedDeltaNet(16, 2, num_key_heads=1, head_size=4),
        lambda m: m(X),
    ),
    Linear: (lambda: Linear(16, 4, True), lambda m: m(X)),
    GroupedLinear: (lambda: GroupedLinear(2, 8, 4), lambda m: m(HEADS)),
    GatedMLP: (lambda: GatedMLP(16, 8), lambda m: m(X)),
    RMSNorm: (lambda: RMSNorm(16, 1e-6), lambda m: m(X)),
    LayerNorm: (lambda: LayerNorm(16), lambda m: m(X)),
    Router: (router, lambda m: m(X[0])),
    MixtureOfExperts: (experts, lambda m: m(X)),
    Shard: (lambda: Shard(0, 12, 4), run_shard),
    ShardedEmbedding: (lambda: ShardedEmbedding(12, 4, 2), run_table),
    NGramEmbedding: (ngrams, lambda m: m(POSITIONS, torch.float32, STEP)),
}
OTHER_VALUES = {
    "alibi_slopes": torch.tensor([0.5, 0.25]),
    "backend": "reference",
    "output_gate": "sigmoid",
    "dropout": 0.5,
    "dtype": torch.float16,
}


def built(kind):
    torch.manual_seed(0)
    module = CASES[kind][0]()
    for tensor in module.state_dict().values():
        tensor.normal_() if tensor.is_floating_point() else tensor.add_(torch.arange(2) + 3)
    return module


def public_attributes(module):
    """Children and empty places are left out, since each call goes through those."""
    names = [name for name in dir(module) if name[0] != "_" and name not in dir(nn.Module())]
    members = {name: getattr(module, name) for name in names if not name.startswith(("shared_e", "tid2"))}
    return [name for name, x in members.items() if not callable(x)]


def another(name, value):
    if name in OTHER_VALUES:
        return OTHER_VALUES[name]
    if isinstance(value, torch.Tensor):
        other = value.detach().flip(-1) + torch.arange(value.shape[-1]) - 1
        return nn.Parameter(other) if isinstance(value, nn.Parameter) else other
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value * 2 or 1
    return 0.5 if value is None else "other" if isinstance(value, str) else (3,)


@torch.no_grad()
def outcome(kind, module):
    """The results and the backends that were asked for them, or the error."""
    torch.manual_seed(0)
    with mock.patch.object(backends, "run", wraps=backends.run) as run:
        try:
            results = CASES[kind][1](module)
        except (ValueError, RuntimeError, IndexError) as error:
            return str(error)
    results = results if isinstance(results, tuple) else (results,)
    return [x.tolist() for x in results], [x.args[1] for x in run.call_args_list]


def test_every_module_has_a_case():
    """Those of `layers.hf` and `layers.vllm` are the other library's modules, and are tested beside it."""
    found = set()
    for file in pkgutil.walk_packages(layers.__path__, "layers."):
        if not file.name.startswith(("layers.hf", "layers.vllm", "layers.backends")):
            classes = inspect.getmembers(importlib.import_module(file.name), inspect.isclass)
            found |= {x for _, x in classes if issubclass(x, nn.Module) and x.__module__ == file.name}
    assert found - {
        RotaryBase,
        Configured,
        CachedLayer,
        IndexHolder,
        Block,
        Mixer,
        IndexedMixer,
        Pooling,
    } == set(CASES)


@pytest.mark.parametrize("kind", CASES, ids=lambda kind: kind.__name__)
def test_each_attribute_takes_effect_or_is_refused(kind):
    expected, ignored = outcome(kind, built(kind)), []
    assert not isinstance(expected, str)
    for name in public_attributes(built(kind)):
        module = built(kind)
        outcome(kind, module)  # so that anything that it keeps between calls is there
        setattr(module, name, value := getattr(module, name))
        assert outcome(kind, module) == expected, name
        try:
            setattr(module, name, another(name, value))
        except AttributeError as error:
            assert str(error).startswith(f"{name} is fixed")
            assert getattr(module, name) is value
            assert outcome(kind, module) == expected, name
        else:
            ignored += [name] * (outcome(kind, module) == expected)
    assert not ignored


@pytest.mark.parametrize("kind", [x for x in CASES if issubclass(x, Block)], ids=lambda kind: kind.__name__)
def test_an_argument_that_a_block_passed_on_cannot_be_assigned(kind):
    block = built(kind)
    passed_on = [name for name in inspect.signature(kind).parameters if not hasattr(block, name)]
    assert passed_on
    for name in passed_on + ["dropout"] * (kind is SparseLatentAttention):
        with pytest.raises(AttributeError, match=f"{name} is fixed once {kind.__name__} is built"):
            setattr(block, name, 1)


def test_a_subclass_of_a_block_may_keep_its_arguments():
    class Own(MixtureOfExperts):
        def __init__(self, num_experts):
            super().__init__(16, 8, num_experts, 3)
            self.num_experts = num_experts

    assert (Own(4).num_experts, Own(4).top_k) == (4, 3)
    assert (built(SparseLatentAttention).top_k, compressed().top_k) == (3, 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("window", 5), ("scale", 0.9), ("causal", False), ("softcap", 0.5), ("keep_first", 2)],
)
def test_an_assigned_setting_equals_a_constructed_one(name, value):
    assigned = SlidingWindowAttention(2, 8, 3)
    setattr(assigned, name, value)
    constructed = SlidingWindowAttention(2, 8, **{"window": 3, name: value})
    assert torch.equal(assigned(HEADS, HEADS, HEADS), constructed(HEADS, HEADS, HEADS))


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (SlidingWindowAttention, "window", 0),
        (SlidingWindowAttention, "window", 2.5),
        (SlidingWindowAttention, "dropout", 1.0),
        (SlidingWindowAttention, "causal", "no"),
        (AscendRotaryEmbedding, "is_neox_style", None),
        (AscendRotaryEmbedding, "backend", "tpu"),
        (Linear, "backend", "tpu"),
        (RMSNorm, "eps", -1.0),
    ],
)
def test_a_bad_value_is_refused_as_by_the_constructor(kind, name, value):
    module = built(kind)
    with pytest.raises(ValueError, match=f"{name} must .* got {value!r}"):
        setattr(module, name, value)
    assert outcome(kind, module) == outcome(kind, built(kind))


def test_the_sizes_of_a_linear_layer_follow_its_weight():
    linear = Linear(16, 4)
    linear.weight = nn.Parameter(torch.ones(3, 5))
    assert (linear.in_features, linear.out_features) == (5, 3)


def test_the_two_layers_of_latent_attention_must_agree():
    module = latent()
    module.absorbed.scale = 0.9
    with pytest.raises(ValueError, match=r"absorbed\.scale must be equal, got 0\.3 and 0\.9"):
        run_latent(module)
    module.attention.scale = 0.9
    run_latent(module)


@pytest.mark.parametrize(
    ("name", "value"),
    [("scale", 2.0), ("dropout", 0.5), ("softcap", 0.05), ("causal", False), ("alibi_slopes", [0.5, 0.25])],
)
def test_sparse_latent_attention_refuses_a_setting_that_only_a_short_prefill_would_follow(name, value):
    block = SparseLatentAttention(32, 2, kv_lora_rank=8, top_k=64)
    for layer in (block.attention, block.absorbed):
        setattr(layer, name, value)
    for tokens in (1, 6):
        with pytest.raises(ValueError, match=name):
            block(torch.randn(1, tokens, 32))


@torch.no_grad()
def test_sparse_latent_attention_follows_a_scale_that_all_of_its_layers_have():
    block, hidden = SparseLatentAttention(32, 2, kv_lora_rank=8, top_k=64), torch.randn(1, 6, 32)
    block.attention.scale = block.absorbed.scale = block.selected.scale = 2.0
    block(hidden[:, :5], cache=(cache := block.new_cache()))
    torch.testing.assert_close(block(hidden[:, 5:], cache=cache), block(hidden)[:, 5:])


def test_the_scaling_of_a_rotary_module_is_fixed_too():
    with pytest.raises(AttributeError, match=r"base is fixed .* 500000\.0"):
        AscendRotaryEmbedding(8).scaling.base = 5e5


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.mul_(2),
        lambda x: x.__imul__(2),
        lambda x: x.__setitem__(1, 0),
        lambda x: x[1:].zero_(),
        lambda x: x.chunk(2)[0].zero_(),
        lambda x: x.detach().float().zero_(),
        lambda x: x.data.copy_(x * 2),
        lambda x: setattr(x, "data", x * 2),
        lambda x: x.requires_grad_(),
        lambda x: torch.mul(x, 2, out=x),
        lambda x: torch._foreach_zero_([x]),
        lambda x: nn.init.uniform_(x),
        lambda x: nn.functional.relu(x, inplace=True),
        lambda x: x.numpy().fill(0),
    ],
)
def test_a_write_to_a_rotary_table_is_refused(write):
    module = built(AscendDeepseekScalingRotaryEmbedding)
    for name in ("inv_freq", "cos", "sin", "cos_sin_cache", "cos_cached", "sin_cached"):
        before = getattr(module, name).clone()
        with pytest.raises(ValueError, match="read-only"):
            write(getattr(module, name))
        assert torch.equal(getattr(module, name), before)


def test_copies_of_a_rotary_table_are_plain():
    cos, file = AscendRotaryEmbedding(8).cos, io.BytesIO()
    torch.save(cos, file)
    file.seek(0)
    for plain in (cos * 1, cos.clone(), cos[torch.arange(len(cos))], copy.deepcopy(cos), torch.load(file)):
        assert type(plain) is torch.Tensor
        assert torch.equal(plain, cos)


@pytest.mark.parametrize("kind", ROTARIES, ids=lambda kind: kind.__name__)
def test_wrappers_still_copy_move_and_broadcast_a_rotary_module(kind):
    module = built(kind)
    expected = outcome(kind, module)
    module.cos_sin_cache = module.cos_sin_cache.to(torch.float32)
    for name, buffer in list(module.named_buffers()):
        module.get_buffer(name).copy_(buffer.clone())  # as DistributedDataParallel does
        setattr(module, name, buffer.clone())  # as DataParallel does
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert outcome(kind, each) == expected
        assert outcome(kind, each.to("meta").to_empty(device="cpu")) == expected


def test_a_graph_reads_the_tables_of_a_rotary_module(graphs):
    module = AscendRotaryEmbedding(8)
    angles = POSITIONS[..., None] * oracles.frequencies(8)
    read = torch.compile(lambda: module.cos[POSITIONS], backend=graphs, fullgraph=True)()
    passed = torch.compile(lambda cos: cos[POSITIONS], backend="eager", fullgraph=True)(module.cos)
    for rows in (read, passed):
        oracles.assert_matches(rows[..., :4], angles.cos())
