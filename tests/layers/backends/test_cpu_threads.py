"""The native kernels borrow torch's threads. A new caller always tries a team, however busy the machine."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

from layers.blocks.norm import RMSNorm
from layers.linear import Linear
from tests.support.kernels import instruction_set  # noqa: F401
from tests.support.oracles import assert_matches, exact

pytestmark = pytest.mark.usefixtures("instruction_set")


def test_another_thread_does_a_part_of_the_work():
    # Filling the input by torch would leave its own threads spinning.
    norm, x = RMSNorm(2048).requires_grad_(False), torch.from_numpy(numpy.ones((2048, 2048), "float32"))

    def seconds_on_other_threads():
        torch.set_num_threads(2)
        before = time.process_time() - time.thread_time()
        norm(x)
        return time.process_time() - time.thread_time() - before

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(seconds_on_other_threads).result() > 1e-4


@pytest.mark.parametrize(("asked", "spared"), [(2, 1), (7, 3), (3, 7), (5, 5)])
def test_teams_of_several_callers_meet_at_their_barriers(monkeypatch, asked, spared):
    linear, inputs = Linear(96, 200).requires_grad_(False), torch.randn(4, 9, 96)
    monkeypatch.setattr(torch, "get_num_threads", lambda: asked)
    with ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(spared,)) as pool:
        outputs = torch.stack(list(pool.map(linear, inputs)))
    assert_matches(outputs, exact(inputs) @ exact(linear.weight).T)
