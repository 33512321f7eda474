"""A caller's pages in every layout, with their brute-force answers."""

from itertools import accumulate

import torch

from layers import PagedKV
from tests.support.attention import expected, heads, output_slack
from tests.support.oracles import assert_matches

LAYOUTS = {
    "token-major": lambda p, s, n, d: torch.empty(p, s, n, d),
    "head-major": lambda p, s, n, d: torch.empty(p, n, s, d).transpose(1, 2),
    "interleaved": lambda p, s, n, d: torch.empty(p, n, s, 2 * d).transpose(1, 2)[..., d:],
    "long runs": lambda p, s, n, d: torch.empty(n, p, s, d).permute(1, 2, 0, 3),
}


class Scene:
    """Rows of `(cached, new)` tokens in shuffled pages. All that no query reaches is NaN, or is no page."""

    def __init__(
        self, layer, rows, page_size=4, layout="token-major", dtype=torch.float32, page_dtype=None,
        value_size=None, index_dtype=torch.int32,
    ):  # fmt: skip
        self.layer, self.rows, page_dtype = layer, rows, page_dtype or dtype
        sizes = layer.head_size, value_size or layer.head_size
        width = max(-(-sum(row) // page_size) for row in rows) + 1
        order = torch.randperm(len(rows) * width).view(len(rows), width)
        table = torch.full_like(order, -7)
        pages = [
            LAYOUTS[layout](order.numel(), page_size, layer.num_kv_heads, size)
            .to(page_dtype)
            .fill_(torch.nan)
            for size in sizes
        ]
        self.queries, self.tokens = [], []
        for row, (cached, new) in enumerate(rows):
            tokens = [heads(1, cached + new, layer.num_kv_heads, size, dtype) for size in sizes]
            first = max(0, cached - (layer.window or 2**30) + 1) if new else cached
            for j in range(first, cached + new):
                table[row, j // page_size] = page = order[row, j // page_size]
                for held, x in zip(pages, tokens, strict=True):
                    held[page, j % page_size] = x[0, j] if j < cached else torch.nan
            self.queries.append(heads(1, new, layer.num_heads, layer.head_size, dtype))
            self.tokens.append(tokens)
        lengths = torch.tensor([sum(row) for row in rows])
        self.cache = PagedKV(*pages, table.to(index_dtype), lengths.to(index_dtype))

    def arguments(self, packed=True):
        new = [
            [x[:, cached:] for x in tokens]
            for tokens, (cached, _) in zip(self.tokens, self.rows, strict=True)
        ]
        parts = [self.queries, *zip(*new, strict=True)]
        if not packed:
            return [torch.cat(part) for part in parts], {"cache": self.cache}
        cu_seqlens = torch.tensor(
            [0, *accumulate(new for _, new in self.rows)], dtype=self.cache.lengths.dtype
        )
        return [torch.cat(part, dim=1)[0] for part in parts], {"cache": self.cache, "cu_seqlens": cu_seqlens}

    def check(self, output):
        stored = self.cache.key_pages.dtype
        truths = [
            expected(self.layer, query, *(x.to(stored) for x in tokens))[0]
            for query, tokens in zip(self.queries, self.tokens, strict=True)
            if query.numel()
        ]
        slack = output_slack(self.layer.backend, torch.cat([value for _, value in self.tokens], dim=1))
        assert output.dtype == self.queries[0].dtype
        assert_matches(output.flatten(0, -3), torch.cat(truths), slack=slack)
