import sys

import pytest
import torch

from layers._support import torch_state


@pytest.mark.parametrize(
    ("name", "tensors", "expected"),
    [
        ("readable", 1, True),
        ("needs_gradient", 2, False),
        ("raw_memory_refusal", 0, None),
        ("storage_refusal", 2, None),
    ],
)
def test_a_check_on_the_decode_path_calls_nothing_else_of_ours(name, tensors, expected):
    arguments, calls, previous = [torch.ones(1)] * tensors, [], sys.getprofile()

    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("layers."):
            calls.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        result = getattr(torch_state, name)(*arguments)
    finally:
        sys.setprofile(previous)
    assert result is expected and calls == [name]
