"""Chooses among targets that depend on the processor."""

from layers.backends.cpu import native


def by_width(avx512: float | None, avx2: float | None) -> float | None:
    """Choose the target for the CPU kernels in use. Other processors have none."""
    family = "" if native.LOAD_ERROR else native.kernels.instruction_set().split("_")[0]
    return {"avx512": avx512, "avx2": avx2}.get(family)
