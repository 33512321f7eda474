"""Chooses among targets that depend on the processor."""

from layers.backends.cpu import native


def instruction_set() -> str:
    return "reference" if native.LOAD_ERROR else native.kernels.instruction_set()


def by_width(avx512: float | None, avx2: float | None) -> float | None:
    """Choose the target for the CPU kernels in use. Other processors have none."""
    return {"avx512": avx512, "avx2": avx2}.get(instruction_set().split("_")[0])


def on_bfloat16_units(target: float) -> float | None:
    """Set a target only where the CPU kernels multiply in bfloat16."""
    return target if instruction_set() == "avx512_bf16" else None
