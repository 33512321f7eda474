"""Whether strided views share memory, for code that writes in place. When in doubt, they do."""

from torch import Tensor


def overlaps_itself(x: Tensor) -> bool:
    """As the views of `expand` and `unfold` can."""
    if x.is_contiguous() or x.numel() == 0:
        return False
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def overlap(a: Tensor, b: Tensor) -> bool:
    """For two tensors of one dtype. The parts of a fused projection take turns in memory, and do not."""
    distance = (b.data_ptr() - a.data_ptr()) // a.element_size()
    if distance >= _extent(a) or -distance >= _extent(b):
        return False
    return not any(
        _extent(a, period) <= distance % period <= period - _extent(b, period)
        for period in a.stride()
        if period
    )


def _extent(x: Tensor, period: int | None = None) -> int:
    """How many elements `x` spans, leaving out the axes that step by whole periods."""
    axes = zip(x.stride(), x.shape, strict=True)
    return 1 + sum(stride * (size - 1) for stride, size in axes if period is None or stride % period)
