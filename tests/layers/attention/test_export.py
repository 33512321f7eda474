"""One exported program for every length, in PyTorch and in onnxruntime."""

import pytest
import torch
from torch import nn
from torch.export import Dim, export

from layers import LatentAttention, SlidingWindowAttention, TorchairRotaryEmbedding
from tests.support import oracles
from tests.support.attention import Case, heads, qkv
from tests.support.oracles import assert_matches

EVERYTHING = {"softcap": 5.0, "learned_sinks": True, "keep_first": 3}


def length(**limits):
    """With a named one, export must prove each of its conditions for every value, which torch 2.10 cannot."""
    return Dim("tokens", **limits) if torch.__version__ >= "2.13" else Dim.DYNAMIC(**limits)


def assert_standard(program):
    targets = [node.target for node in program.graph.nodes]
    assert {target.namespace for target in targets if hasattr(target, "namespace")} <= {"aten", "prims"}


class Exported:
    """Calls a program in place of the layer whose settings it shows."""

    def __init__(self, layer, program):
        self.layer, self.run = layer, program.module()

    def __getattr__(self, name):
        return getattr(self.layer, name)

    def __call__(self, *tensors, **options):
        return self.run(*tensors, **options)


@pytest.mark.parametrize(("window", "batch", "longest"), [(None, 1, None), (2**40, 2, 512)])
def test_full_attention(window, batch, longest):
    if longest and torch.__version__ < "2.13":
        pytest.skip("the tracer knows the limits of a named Dim only")
    layer = SlidingWindowAttention(4, 8, window, num_kv_heads=2)
    program = export(layer, tuple(qkv(20, 8, batch=batch)), dynamic_shapes=[{1: length(max=longest)}] * 3)
    for tokens in (1, 70):
        Case(Exported(layer, program), qkv(tokens, 8, batch=batch), {}).check()


def test_any_batch_and_number_of_queries_and_keys():
    layer = SlidingWindowAttention(4, 8, 9, num_kv_heads=2, causal=False, **EVERYTHING)

    def case(layer, batch, queries, keys):
        tensors = [heads(batch, queries, 4, 8), heads(batch, keys, 2, 8), heads(batch, keys, 2, 5)]
        return Case(layer, tensors, {"key_mask": torch.rand(batch, keys) < 0.7})

    batch, keys = Dim("batch"), Dim("keys")
    shapes = [{0: batch, 1: Dim.DYNAMIC}, *[{0: batch, 1: keys}] * 3]
    program = export(layer, *case(layer, 2, 11, 20).arguments(), dynamic_shapes=shapes)
    assert_standard(program)
    for sizes in ((1, 1, 1), (3, 2, 2), (1, 64, 64), (2, 65, 65), (1, 70, 200)):
        case(Exported(layer, program), *sizes).check()


def test_alibi_and_more_queries_than_keys():
    layer = SlidingWindowAttention(4, 8, 9, num_kv_heads=2, causal=False, keep_first=2)
    layer.alibi_slopes = torch.rand(4) / 4
    program = export(layer, (qkv(11, 8)[0], *qkv(20, 8)[1:]), dynamic_shapes=[{1: Dim.DYNAMIC}] * 3)
    Case(Exported(layer, program), [qkv(140, 8)[0], *qkv(30, 8)[1:]], {}).check()


def test_any_packing():
    layer = SlidingWindowAttention(4, 8, 5, num_kv_heads=2, causal=False, **EVERYTHING)

    def case(layer, *bounds):
        tokens = bounds[-1]
        options = {"key_mask": torch.rand(1, tokens) < 0.7, "kept_query": heads(1, tokens, 4, 8)}
        return Case(layer, qkv(tokens, 8), {**options, "cu_seqlens": torch.tensor(bounds)})

    tokens = {0: length()}
    shapes = dict.fromkeys(("query", "key", "value", "key_mask", "kept_query"), tokens)
    shapes["cu_seqlens"] = {0: Dim("boundaries")}
    program = export(layer, *case(layer, 0, 3, 9, 20).arguments(), dynamic_shapes=shapes)
    assert_standard(program)
    for bounds in ((0, 2), (0, 0, 10, 30, 30, 31, 100, 131, 131)):
        case(Exported(layer, program), *bounds).check()
    with pytest.raises(RuntimeError, match="cu_seqlens must rise"):
        case(Exported(layer, program), 0, 5, 3, 9).check()


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.project = nn.Linear(6, 8 * 8)
        self.rotary = TorchairRotaryEmbedding(8, max_position_embeddings=64)
        self.attention = SlidingWindowAttention(4, 8, 9, num_kv_heads=2, **options)

    def heads(self, x):
        return self.project(x).unflatten(-1, (8, 8)).split([4, 2, 2], dim=-2)

    def forward(self, x, positions, key_mask, cu_seqlens):
        query, key, value = self.heads(x)
        return self.attention(
            *self.rotary(positions, query, key), value, key_mask=key_mask, cu_seqlens=cu_seqlens
        )

    def expected(self, x, positions, key_mask, cu_seqlens):
        query, key, value = self.heads(x)
        tensors = [*(oracles.rotate(x, positions, oracles.frequencies(8)) for x in (query, key)), value]
        options = {"key_mask": key_mask[None], "cu_seqlens": cu_seqlens}
        return Case(self.attention, [x[None] for x in tensors], options).expected()[0]


def inputs(tokens):
    cu_seqlens = torch.tensor([0, tokens // 3, tokens])
    return torch.randn(tokens, 6), torch.arange(tokens), torch.rand(tokens) < 0.8, cu_seqlens


def test_onnxruntime_takes_every_length(tmp_path):
    onnxruntime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    model, path = Model(**EVERYTHING).eval(), tmp_path / "model.onnx"
    nn.init.normal_(model.attention.sinks)
    shapes = [{0: "tokens"}] * 3 + [{0: "boundaries"}]
    program = torch.onnx.export(model, inputs(20), path, dynamic_shapes=shapes, verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for tokens in (1, 20, 64, 131):
        tensors = inputs(tokens)
        feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), tensors, strict=True)}
        assert_matches(torch.from_numpy(session.run(None, feed)[0]), model.expected(*tensors))


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="torch 2.16 has no JIT tracer")
@pytest.mark.filterwarnings("ignore")  # the tracer warns of each check of a shape
def test_the_jit_tracer_keeps_the_length_dynamic():
    layer = SlidingWindowAttention(4, 8, 5, num_kv_heads=2, **EVERYTHING)
    traced = torch.jit.trace(layer, qkv(20, 8), check_trace=False)
    for tokens in (2, 131):
        case = Case(layer, qkv(tokens, 8), {})
        assert_matches(traced(*case.tensors), case.expected())


def test_latent_attention_in_linear_memory():
    sizes = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "v_head_dim": 6}
    rotary = TorchairRotaryEmbedding(4, max_position_embeddings=8000)
    model = LatentAttention(12, 2, **sizes, rotary=rotary, scale=0.4, window=9, keep_first=2)
    program = export(model, (torch.randn(1, 20, 12),), dynamic_shapes=[{1: length()}])
    assert_standard(program)
    run = program.module()
    for tokens in (2, 131):
        x = torch.randn(1, tokens, 12)
        assert_matches(run(x), model(x))

    def allocated(tokens):
        with torch.profiler.profile(profile_memory=True) as profile:
            run(torch.randn(1, tokens, 12))
        return sum(max(0, event.self_cpu_memory_usage) for event in profile.events())

    assert 0 < allocated(8000) < 4.1 * allocated(2000)
