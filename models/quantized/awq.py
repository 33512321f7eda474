"""AWQ in its GEMM layout, as AutoAWQ and GPTQModel save it.

It is GPTQ's, except that `qweight` is `[columns, words of rows]` and a word's eight rows are shuffled. The
channel scales that give AWQ its name are folded into the stored weights and norms.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from layers import checks
from layers.backends.quantized import QuantizedTensor
from layers.quantize import from_blocks
from models.quantized.gptq import Settings, has_qweight
from models.quantized.parts import Parts, Unpack, as_scales
from models.quantized.words import WORDS, as_bytes, fields, words_for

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
            places = rows // 8 * 8 + rows.new_tensor(_PLACES)[rows % 8]
            own_zeros = fields(zeros, 4, 8 * zeros.shape[1]).t()[places].view(torch.int8)
            codes = _by_rows(words, places)
            return from_blocks("int4", codes, as_scales(scales), own_zeros, block, parts.columns)

        return unpack


def _by_rows(words: Tensor, places: Tensor) -> Tensor:
    """Transposes the codes two at a time: a byte of each of two columns makes one of each of two rows."""
    stream = as_bytes(words if len(words) % 2 == 0 else torch.cat((words, words[:1])))
    first, second = stream[0::2], stream[1::2]
    halves = torch.cat((first & 15 | second << 4, first >> 4 | second & 240), dim=1).t().contiguous()
    return halves.index_select(0, places // 2 + places % 2 * stream.shape[1])
