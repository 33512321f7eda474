"""Reads AWQ in its GEMM layout, as AutoAWQ and GPTQModel save it.

It is GPTQ's, except that `qweight` is `[columns, words of rows]` and a word's eight rows are shuffled. The
channel scales that give AWQ its name are folded into the stored weights and norms.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support import checks
from layers.quantization.tensor import QuantizedTensor
from models.loading.quantized.bit_packing import WORDS, fields, from_words, words_for
from models.loading.quantized.gptq import Settings, has_qweight
from models.loading.quantized.stored_matrix import Parts, Unpack

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # in a word, of each of its rows


class AWQReader:
    def __init__(self, *places: Mapping[str, Any]) -> None:
        self._settings = Settings("AWQ", places, ("gemm",))
        for bits in self._settings.bits:
            checks.one_of("AWQ's bits", bits, (4,))
        if any(settings.get("backend") == "llm-awq" for settings in places):
            raise ValueError("AWQ's layout must be 'gemm', got that of the backend 'llm-awq'")

    def take(self, parts: Parts) -> Unpack | None:
        if not has_qweight(parts):
            return None
        words = parts.take("qweight", WORDS, (parts.columns, words_for(parts.rows, 4)))
        scales, zeros, block = self._settings.take_scales(parts, 4)

        def unpack() -> QuantizedTensor:
            rows = torch.arange(parts.rows, device=words.device)
            word, place = rows // 8, rows.new_tensor(_PLACES)[rows % 8]
            own_zeros = fields(zeros, 4, 8 * zeros.shape[1]).t()[8 * word + place]
            own_words = _transposed(words).index_select(0, place * words.shape[1] + word)
            return from_words(own_words, 4, scales, own_zeros, block, parts.columns)

        return unpack


def _transposed(words: Tensor) -> Tensor:
    """Transpose `[columns, words of rows]` to `[8 places * words of rows, words of columns]`.

    Eight columns' words are a square of 8 x 8 codes. Swapping the corners of its squares of 8, of 4 and
    of 2 transposes it without unpacking a code.
    """
    squares = F.pad(words, (0, 0, 0, -len(words) % 8))  # always a copy
    for half, low in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = squares.view(-1, 2, half * words.shape[1]).unbind(1)
        swapped = (upper >> 4 * half).bitwise_xor_(lower).bitwise_and_(low)
        lower ^= swapped
        upper ^= swapped.bitwise_left_shift_(4 * half)
    return squares.view(-1, 8 * words.shape[1]).t().contiguous()
