"""Ascend's indexer and sparse attention on the stand-in, against dense masks in float64."""

from functools import partial

import pytest
import torch

from layers import CompressedAttention, SparseLatentAttention, backends
from layers.attention.sparse import distant
from layers.backends.npu import devices
from layers.backends.ops import IndexerCall, Keys, Places, SparseAttentionCall
from tests.support.npu_calls import operator_of
from tests.support.oracles import assert_matches, exact

INDEXER, ATTENTION = "npu_lightning_indexer", "npu_sparse_flash_attention"
V32 = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "top_k": 6, "index_heads": 3, "index_head_size": 128}

pytestmark = pytest.mark.usefixtures("on_stand_ins")


def keys_of_each_query(seen, keys):
    """Return `keys`, which lie as the distant ones do, as `[B, S, K, D]`, and which of them a query sees."""
    positions, rows = torch.arange(int(seen.counts.max())), seen.rows[..., None]
    places = (rows, positions) if seen.keys.paging is None else seen.keys.paging.locate(positions, rows)
    return exact(keys[places][..., 0, :]), (positions < seen.counts[..., None]).cpu()


def check_choice(call, chosen):
    """Compare by score, since equal ones may go either way."""
    keys, visible = keys_of_each_query(call.distant, call.distant.keys.key)
    scores = (exact(call.query) @ keys.mT).relu()
    scores = (scores if call.weights is None else scores * exact(call.weights)[..., None]).sum(dim=2)
    scores = torch.nn.functional.pad(scores.where(visible, -torch.inf), (0, call.budget), value=-torch.inf)
    assert chosen.dtype == torch.int32
    chosen = chosen.cpu().long().sort().values
    assert ((chosen.diff() > 0) | (chosen[..., 1:] == -1)).all()
    found = scores.gather(2, chosen.clamp(min=0)).where(chosen >= 0, -torch.inf)
    torch.testing.assert_close(found.sort(descending=True).values, scores.topk(call.budget).values)


def check_attention(call, output):
    (keys, visible), (values, _) = (
        keys_of_each_query(call.distant, x) for x in call.distant.keys.joined()[:2]
    )
    visible &= (call.chosen[..., None] == torch.arange(visible.shape[2])).any(dim=2).cpu()
    scores = (exact(call.query) @ keys.mT * call.scale).where(visible[:, :, None], -torch.inf)
    assert_matches(output, scores.softmax(dim=3) @ values)


def without_a_cache(key, value, tokens, rate=1):
    return distant(Keys(key, value), Places.from_start(len(key), tokens, key.device), rate)


@pytest.mark.parametrize(
    ("chip", "tokens", "heads", "size", "rate", "budget", "dtype", "operator"),
    [
        ("A2", 31, 3, 128, 1, 9, torch.bfloat16, INDEXER),
        ("950", 11, 5, 128, 4, 3, torch.float16, INDEXER),
        ("A3", 3, 64, 128, 1, 3072, torch.float16, INDEXER),
        ("A3", 3, 2, 128, 1, 2049, torch.float16, "reference"),
        ("A3", 3, 65, 128, 1, 2, torch.float16, "reference"),
        ("A3", 3, 2, 64, 1, 2, torch.float16, "reference"),
        ("A3", 3, 2, 128, 1, 2, torch.float32, "reference"),
        ("310P", 3, 2, 128, 1, 2, torch.float16, "reference"),
    ],
)
def test_the_best_keys_are_chosen(install_npu, chip, tokens, heads, size, rate, budget, dtype, operator):
    npu, key = install_npu(chip), torch.randn(2, max(tokens, budget), 1, size).to(dtype)
    weights = torch.randn(2, tokens, heads).to(dtype) if rate == 1 else None
    query = torch.randn(2, tokens, heads, size).to(dtype)
    call = IndexerCall(query, weights, without_a_cache(key, key, tokens, rate), budget)
    check_choice(call, backends.run(call, "npu"))
    assert operator_of(call) == operator
    assert npu.used == {operator} - {"reference"}


@pytest.mark.parametrize(
    ("heads", "rank", "shared", "trains", "operator"),
    [
        (3, 512, True, False, ATTENTION),
        (128, 512, True, False, ATTENTION),
        (129, 512, True, False, "reference"),
        (2, 256, True, False, "reference"),
        (2, 512, False, False, "reference"),
        (2, 512, True, True, "reference"),
    ],
)
def test_attention_to_keys_that_are_chosen_in_any_order(install_npu, heads, rank, shared, trains, operator):
    npu, (key, other) = install_npu("A2"), torch.randn(2, 2, 7, 1, rank + 64).half()
    seen = without_a_cache(key, (key if shared else other)[..., :rank], 7)
    query = torch.randn(2, 7, heads, rank + 64).half().requires_grad_(trains)
    chosen = torch.tensor([5, -1, 0, 6, 2], dtype=torch.int32).expand(2, 7, -1)
    call = SparseAttentionCall(query, seen.keys, 0, seen, chosen, 1, 0.05, 0.0, None)
    check_attention(call, backends.run(call, "npu"))
    assert operator_of(call) == operator
    assert npu.used == {operator} - {"reference"}


def checked(module, check):
    """Check each call of `module`, and list the operators that ran them."""
    operators = []

    def hook(_, arguments, output):
        check(arguments[0], output)
        operators.append(operator_of(arguments[0]))

    module.register_forward_hook(hook)
    return operators


@pytest.mark.parametrize("chip", ["A3", "310P"])
@torch.no_grad()
def test_a_sparse_latent_block_over_its_pages(install_npu, chip):
    install_npu(chip)
    block = SparseLatentAttention(32, 2, **V32, backend="npu", dtype=torch.float16)
    operators = checked(block.indexer.selector, check_choice), checked(block.selected, check_attention)
    hidden, cache = torch.randn(2, 134, 32).half(), block.new_cache()
    # The rows differ in length, so the first step is packed. The last ones cross into a second page.
    block(hidden[:, :126], cache=cache, key_mask=torch.arange(126) >= torch.tensor([[117], [0]]))
    for part in hidden[:, 126:].split([1, 6, 1], dim=1):
        block(part, cache=cache)
    assert operators == (([INDEXER] * 4, [ATTENTION] * 4) if chip == "A3" else (["reference"] * 4,) * 2)


@torch.no_grad()
def test_a_decode_step_gives_both_operators_the_pages_where_they_lie(install_npu, monkeypatch):
    install_npu("A3")
    block, read = SparseLatentAttention(32, 2, **V32, backend="npu", dtype=torch.float16), set()
    hidden, cache = torch.randn(2, 4, 32).half(), block.new_cache()
    block(hidden[:, :3], cache=cache)

    def watch(operator, *arguments, **options):
        read.update(x.data_ptr() for x in (*arguments, *options.values()) if torch.is_tensor(x))
        return operator(*arguments, **options)

    for name in (INDEXER, ATTENTION):
        monkeypatch.setattr(devices.library(), name, partial(watch, getattr(devices.library(), name)))
    block(hidden[:, 3:], cache=cache)
    pages = [x.data_ptr() for storage in cache.manager.state().storages for x in storage.stored]
    assert len(pages) == 3 and read.issuperset(pages)


@pytest.mark.parametrize("rate", [1, 4])
@torch.no_grad()
def test_the_indexer_of_compressed_keys(install_npu, rate):
    install_npu("A3")
    sizes = {"window": 4, "compress_rate": rate, "top_k": 2, "index_heads": 2, "index_head_size": 128}
    block = CompressedAttention(32, 2, **sizes, backend="npu", dtype=torch.bfloat16)
    operators, cache = checked(block.compressor.indexer.selector, check_choice), block.new_cache()
    hidden = torch.randn(3, 16, 32).bfloat16()
    block(hidden[:, :14], cache=cache, key_mask=torch.arange(14) >= torch.tensor([[5], [14], [0]]))
    for part in hidden[:, 14:].split(1, dim=1):
        block(part, cache=cache)
    assert operators == [INDEXER] * 3
