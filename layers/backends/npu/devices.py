"""This module identifies the Ascend SoC, and checks the conditions that all its operators share."""

from collections.abc import Collection
from typing import Any

import torch

from layers._support.torch_state import constant_in_graphs, declare_aliased_results

# By SoC version, never by name: a plain "Ascend910B" is a first-generation SoC.
_FAMILIES = {
    "910": range(100, 105),
    "310P": range(200, 206),
    "A2": range(220, 226),
    "310B": range(240, 244),
    "A3": range(250, 257),
    "950": range(260, 261),
}
_WITHOUT_BFLOAT16 = ("910", "310P")

HALF_DTYPES = (torch.float16, torch.bfloat16)
ALL_DTYPES = (*HALF_DTYPES, torch.float32)


def library() -> Any:
    import torch_npu

    return torch_npu


@constant_in_graphs
def family() -> str:
    version = library().npu.get_soc_version()
    return next(
        (name for name, versions in _FAMILIES.items() if version in versions), f"unknown SoC {version}"
    )


@constant_in_graphs
def _unavailable(operator: str) -> str | None:
    try:
        return None if hasattr(library(), operator) else "this release of torch_npu lacks it"
    except ImportError as error:
        return f"torch_npu cannot be imported ({error})"


@constant_in_graphs
def _mend_schemas() -> None:
    """`npugraph_ex` calls the fused attention with `out=`, whose schema hides that it returns them.

    torch warns of this when a graph first runs, and raises if the environment variable CI is set.
    """
    for name in ("npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"):
        if hasattr(torch.ops.npu, name):
            declare_aliased_results(getattr(torch.ops.npu, name).out)


def lacks_bfloat16() -> bool:
    return _unavailable("npu") is None and family() in _WITHOUT_BFLOAT16


def refusal(
    operator: str, families: Collection[str], dtypes: Collection[torch.dtype], dtype: torch.dtype
) -> str | None:
    if reason := _unavailable(operator):
        return reason
    if torch.compiler.is_compiling():
        _mend_schemas()
    soc = family()
    if soc not in families:
        return f"it runs on {', '.join(families)}, not on {soc}"
    if dtype not in dtypes or (dtype == torch.bfloat16 and soc in _WITHOUT_BFLOAT16):
        return f"it does not take {dtype} on {soc}"
    return None
