"""transformers' rotary modules, as the oracle for ours."""

import importlib

import torch

ORIGINAL = {"original_max_position_embeddings": 16}

LONGROPE = {
    "rope_type": "longrope",
    **ORIGINAL,
    "short_factor": [1.0, 1.2] * 8,
    "long_factor": [2.0, 5.0] * 8,
}


def modeling(config):
    return importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))


def transformers_rotary(config):
    members = vars(modeling(config)).items()
    return next(kind for name, kind in members if name.endswith("RotaryEmbedding") and "Vision" not in name)(
        config
    )


def assert_same_rows(module, theirs, positions, *layer_type):
    expected = theirs(torch.ones(1), positions, *layer_type)
    expected = (expected.real, expected.imag) if isinstance(expected, torch.Tensor) else expected
    for rows, truth in zip(module.cos_sin(positions), expected, strict=True):
        torch.testing.assert_close(rows[..., : truth.shape[-1]], truth, rtol=0, atol=1e-6)
        assert rows.shape[-1] in (truth.shape[-1], 2 * truth.shape[-1])
