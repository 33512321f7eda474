"""The property tests of the native kernels share these fixtures and strategies."""

import pytest
import torch
from hypothesis import strategies as st

from layers import backends
from layers.backends.cpu import linear as cpu_linear
from layers.backends.cpu import native
from tests.support.attention import DTYPES
from tests.support.oracles import assert_matches

THREADS = st.sampled_from([1, 2, 3, 5])


SETS = [] if native.LOAD_ERROR else native.kernels.instruction_sets()
# A set such as avx512_vnni adds dot products to the one that its name starts with, and shares its other code.
_FASTEST_OF_EACH_WIDTH = {name.split("_")[0]: name for name in reversed(SETS)}


def _using(name, monkeypatch):
    monkeypatch.setattr(cpu_linear, "HAS_BFLOAT16_UNITS", False)  # so that the kernel takes every product
    original, threads = native.kernels.instruction_set(), torch.get_num_threads()
    assert native.kernels.use_instruction_set(name)
    yield name
    native.kernels.use_instruction_set(original)
    torch.set_num_threads(threads)


@pytest.fixture(params=_FASTEST_OF_EACH_WIDTH.values())
def instruction_set(request, monkeypatch):
    yield from _using(request.param, monkeypatch)


@pytest.fixture(params=SETS)
def every_instruction_set(request, monkeypatch):
    """Serve the tests of kernels that use dot products where a set has them."""
    yield from _using(request.param, monkeypatch)


@pytest.fixture
def unrounded_inputs(monkeypatch):
    """Choose the kernels that multiply quantized weights in float32, so that a loader can be held to that."""
    yield from _using(SETS[-1], monkeypatch)


@pytest.fixture(autouse=True)
def restored_precision():
    """Undo what a test, or the command that it runs, has set for the whole process."""
    yield
    torch.set_float32_matmul_precision("highest")


def unaligned(tensor):
    """Return the same values one byte off, as in a mapped file with an odd header."""
    memory = bytearray(1) + bytearray(tensor.detach().flatten().view(torch.uint8).tolist())
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


SIZES, ANY_DTYPE = st.sampled_from([1, 7, 16, 70]), st.sampled_from(DTYPES)


def assert_both_give(call, truth):
    assert backends.explain(call, "cpu").startswith("uses native")
    for backend in ("cpu", "reference"):
        assert_matches(backends.run(call, backend), truth)
