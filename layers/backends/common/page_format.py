"""Each backend wants its own page size and memory order for our caches."""

from typing import NamedTuple

import torch

from layers.backends.ops import Keys

LATENT_SIZE, ROPE_SIZE = 512, 64  # the two parts of a latent in every published DeepSeek


class PageFormat(NamedTuple):
    size: int  # tokens
    order: tuple[int, int, int]  # in memory, outermost first, of the axes page (0), slot (1) and head (2)
    splits_latents: bool = False  # it reads 16-bit latents of DeepSeek's sizes as `SplitLatents`


# Each head's tokens are adjacent from page to page, so that a decode step reads contiguous memory.
_HEAD_MAJOR = PageFormat(16, (2, 0, 1))
_FORMATS = {
    # This suits every form of the fused attention, and the scatter operators.
    "npu": PageFormat(128, (0, 1, 2), splits_latents=True),
}


def page_format(backend: str | None, device: torch.device) -> PageFormat:
    return _FORMATS.get(backend or device.type, _HEAD_MAJOR)


def readable_by(backend: str | None, keys: Keys) -> Keys:
    """Join split latents for a backend that a layer was given after its cache was made."""
    return (
        keys if type(keys) is Keys or page_format(backend, keys.key.device).splits_latents else keys.joined()
    )
