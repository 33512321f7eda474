"""Edits a saved checkpoint, and compares what `load` makes of it."""

import json

from safetensors.torch import load_file, save_file

import models
from tests.support.checkpoints import assert_same_logits, padded_batch

WEIGHTS, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
UP = "model.layers.0.mlp.up_proj.weight"


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_tensors(folder, changes):
    tensors = {**{name: x.clone() for name, x in load_file(folder / WEIGHTS).items()}, **changes}
    (folder / WEIGHTS).unlink()
    save_file({name: x.contiguous() for name, x in tensors.items() if x is not None}, folder / WEIGHTS)


def assert_loads_as(folder, peer, **options):
    ids = padded_batch(12)[0]
    assert_same_logits(models.load(folder, **options)(ids), peer(ids).logits)
