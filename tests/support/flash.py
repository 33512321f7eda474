"""Random calls of flash-attn's functions, and their brute-force answers."""

import contextlib
import random
from itertools import accumulate
from unittest import mock

import torch

from layers import backends
from layers.backends.ops import AttentionCall
from tests.support import oracles
from tests.support.attention import DTYPES, heads


@contextlib.contextmanager
def on(backend):
    """Send every call to `backend`, and list the operators that attend. The functions name no backend."""
    run, used = backends.run, []

    def redirected(call, _):
        if isinstance(call, AttentionCall):
            used.append(backends.explain(call, backend).splitlines()[0].removeprefix("uses "))
        return run(call, backend)

    with mock.patch.object(backends, "run", redirected):
        yield used
    assert backend != "cpu" or set(used) <= {"native attention"}


class Draw(random.Random):
    """Holds the sizes and options of one call. A device's stand-ins get short and plainer ones."""

    def __new__(cls, *arguments, **options):
        return super().__new__(cls)  # in Python 3.10 it takes only a seed

    def __init__(self, seed, backend):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.on_device = backend in ("cuda", "npu")
        self.batch, self.kv_heads, self.dtype = self.pick(1, 2, 3), self.pick(1, 2), self.choice(DTYPES)
        self.heads = self.kv_heads * self.pick(1, 2, 3, 7)
        self.size = 16 if self.on_device else self.pick(2, 5, 16, 33)
        self.value_size = self.pick(3, 20) if self.sometimes() else self.size
        self.options = {"causal": self.pick(True, False)}
        if self.pick(True, False):
            self.options["window_size"] = tuple(self.pick(-1, 0, 1, 4, 40, 193, 1000) for _ in "lr")
        if self.sometimes():
            self.options["softmax_scale"] = 0.3
        if self.sometimes():
            self.options["softcap"] = self.pick(0.7, 30.0)
        if self.sometimes():
            self.options["alibi_slopes"] = torch.rand(self.pick([self.heads], [self.batch, self.heads])) / 8

    def pick(self, *choices):
        return self.choice(choices)

    def sometimes(self):
        return self.random() < (0.15 if self.on_device else 0.4)

    def length(self):
        return self.pick(0, 1, 1, 2, 7, 7, 23) if self.on_device else self.pick(0, 1, 2, 7, 23, 70, 131, 400)

    def tensors(self, batch, queries, keys):
        layout = self.pick("contiguous", "head-major", "slice", "every other")
        shapes = (queries, self.heads, self.size), (keys, self.kv_heads, self.size)
        shapes += ((keys, self.kv_heads, self.value_size),)
        return [heads(batch, *shape, self.dtype, layout) for shape in shapes]

    def expected(self, queries, keys, values):
        """Return the outputs and the log-sum-exps of these sequences."""
        results = []
        for row, tensors in enumerate(zip(queries, keys, values, strict=True)):
            options = dict(self.options)
            if "alibi_slopes" in options:
                options["alibi_slopes"] = options["alibi_slopes"].expand(self.batch, -1)[row]
            results.append(oracles.flash_attend(*tensors, **options))
        return zip(*results, strict=True)


def offsets(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def paged(rows, lengths, page_size):
    """Scatter keys and values `[B, S, N, D]` over pages. Entries past `lengths` name no page."""
    batch, width = len(lengths), -(-rows[0].shape[1] // page_size)
    table, pools = torch.randperm(batch * width).view(batch, width), []
    for x in rows:
        padded = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, width * page_size - x.shape[1]), value=torch.nan)
        pools.append(padded.reshape(-1, page_size, *x.shape[2:])[table.flatten().argsort()])
    unused = torch.arange(width) * page_size >= torch.tensor(lengths)[:, None]
    return pools, table.masked_fill(unused, 10**6).int(), table
