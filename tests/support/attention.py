"""Random attention calls with every option, and their brute-force answers."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from layers import SlidingWindowAttention
from layers.backends.cpu import native
from tests.support import oracles

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def heads(batch, tokens, count, size, dtype=torch.float32, layout="contiguous"):
    x = torch.randn(batch, tokens, count, size).to(dtype)
    if layout == "head-major":
        return x.transpose(1, 2).contiguous().transpose(1, 2)
    if layout == "slice":
        return torch.cat((x[..., :1], x, x), dim=-1)[..., 1 : size + 1]
    return x.repeat_interleave(2, dim=-1)[..., ::2] if layout == "every other" else x


def expected(layer, query, key, value, **call):
    names = "scale", "causal", "softcap", "sinks", "keep_first", "alibi_slopes"
    settings = {name: getattr(layer, name) for name in names}
    return oracles.attend(query, key, value, layer.window, **settings | call)


def _takes_bfloat16_units(backend, dtype):
    on_units = not native.LOAD_ERROR and native.kernels.instruction_set() == "avx512_bf16"
    return on_units and backend != "reference" and dtype == torch.bfloat16


def units_slack(backend, value):
    """A processor's bfloat16 units round the softmax weights, as device operators do."""
    rounds = _takes_bfloat16_units(backend, value.dtype)
    return torch.finfo(value.dtype).eps * value.nan_to_num(0).abs().max().item() if rounds else 0.0


def output_slack(backend, value):
    return max(oracles.operator_slack(backend, value), units_slack(backend, value))


def assert_gradients_match(backend, gradients, truths):
    """On bfloat16 units the weights' gradients are rounded too, and that error does not cancel in a sum."""
    largest = [truth.abs().max().item() if truth.numel() else 0.0 for truth in truths]
    dtype = gradients[0].dtype
    shared = 2 * torch.finfo(dtype).eps * max(largest) if _takes_bfloat16_units(backend, dtype) else 0.0
    for gradient, truth, own in zip(gradients, truths, largest, strict=True):
        oracles.assert_matches(gradient, truth, slack=1e-5 * own + shared)


@dataclass(repr=False)
class Case:
    layer: SlidingWindowAttention
    tensors: list
    options: dict

    def arguments(self):
        """With a NaN under the mask, and in the packed form if there are several sequences."""
        query, key, value = self.tensors
        options = dict(self.options)
        if "key_mask" in options:
            for x in (key, value):
                x.data[~options["key_mask"]] = torch.nan
        if "cu_seqlens" not in options:
            return (query, key, value), options
        options.update({name: x[0] for name, x in options.items() if name != "cu_seqlens"})
        return (query[0], key[0], value[0]), options

    def run(self):
        tensors, options = self.arguments()
        return self.layer(*tensors, **options).reshape(*self.tensors[0].shape[:3], -1)

    def expected(self):
        return expected(self.layer, *self.tensors, **self.options)

    def check(self):
        slack = output_slack(self.layer.backend, self.tensors[2])
        with torch.no_grad():
            result = self.run()
            assert result.dtype == self.tensors[0].dtype
            oracles.assert_matches(result, self.expected(), slack=slack)

    def leaves(self):
        """Every tensor that can have a gradient, which it now needs."""
        kept_query = [self.options["kept_query"]] if "kept_query" in self.options else []
        return [x.requires_grad_() for x in (*self.tensors, *kept_query, *self.layer.parameters())]

    def true_gradients(self, weights):
        """The output, and the gradients of its weighted sum, with no rounding to the leaves' dtype."""
        leaves = [oracles.exact(x.detach()).requires_grad_() for x in self.leaves()]
        options = {**self.options, **({"kept_query": leaves[3]} if "kept_query" in self.options else {})}
        sinks = None if self.layer.sinks is None else leaves[-1]
        truth = expected(self.layer, *leaves[:3], sinks=sinks, **options)
        return truth, torch.autograd.grad(truth, leaves, oracles.exact(weights), materialize_grads=True)

    def check_gradients(self):
        leaves, result = self.leaves(), self.run()
        weights = torch.randn_like(result)
        truth, wanted = self.true_gradients(weights)
        oracles.assert_matches(result, truth, slack=units_slack(self.layer.backend, self.tensors[2]))
        found = torch.autograd.grad(result, leaves, weights, materialize_grads=True)
        assert_gradients_match(self.layer.backend, found, wanted)


@st.composite
def cases(draw, backend, *, sizes=(1, 5, 16, 33, 64, 80), dtypes=DTYPES, longest=300, rarely=1):
    """Each option beyond the window is drawn with odds of 1 to `rarely`."""

    def pick(*choices):
        return draw(st.sampled_from(choices))

    def sometimes():
        return draw(st.integers(0, rarely)) == rarely

    torch.manual_seed(draw(st.integers(0, 999)))
    kv_heads, group, size, dtype = pick(1, 2, 3), pick(1, 2, 3, 7), pick(*sizes), pick(*dtypes)
    length = min(longest, pick(1, 2, 7, 23, 70, 131, 300))
    queries = pick(length, length, 1, min(3, length), (length + 1) // 2)
    packed, layout = sometimes(), pick("contiguous", "head-major", "slice", "every other")
    batch = 1 if packed else pick(1, 2)
    layer = SlidingWindowAttention(
        kv_heads * group, size, pick(None, 1, 2, 5, 40, 100, 1000), num_kv_heads=kv_heads,
        scale=pick(None, 0.3), causal=not sometimes(), softcap=pick(0.7, 30.0) if sometimes() else None,
        learned_sinks=sometimes(), keep_first=pick(1, 3, 110) if sometimes() else 0, backend=backend,
    ).to(dtype)  # fmt: skip
    if layer.sinks is not None:
        torch.nn.init.normal_(layer.sinks)
    tensors = [
        heads(batch, queries, kv_heads * group, size, dtype, layout),
        heads(batch, length, kv_heads, size, dtype, layout),
        heads(batch, length, kv_heads, pick(*sizes) if sometimes() else size, dtype, layout),
    ]
    options = {}
    if sometimes():
        edge, tokens = torch.randint(0, length + 1, (batch, 1)), torch.arange(length)
        options["key_mask"] = pick(tokens >= edge, tokens < edge, torch.rand(batch, length) < 0.7)
    if packed:
        options["cu_seqlens"] = torch.tensor(
            [0, *sorted(draw(st.lists(st.integers(0, length), max_size=4))), length]
        )
    if layer.keep_first and pick(True, False):
        options["kept_query"] = heads(*tensors[0].shape, dtype, layout)
    return Case(layer, tensors, options)


def qkv(tokens, size=16, dtype=torch.float32, batch=1):
    """Four query heads over two KV heads."""
    return [heads(batch, tokens, count, size, dtype) for count in (4, 2, 2)]


def feed(layer, cache, tensors, sizes, key_mask=None):
    """The outputs for consecutive chunks of the given sizes, joined."""
    masks = [None] * len(sizes) if key_mask is None else key_mask.split(sizes, dim=1)
    chunks = zip(*(x.split(sizes, dim=1) for x in tensors), masks, strict=True)
    return torch.cat([layer(q, k, v, cache=cache, key_mask=mask) for q, k, v, mask in chunks], dim=1)
