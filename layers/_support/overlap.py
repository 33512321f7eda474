"""Code that writes in place asks here whether strided views share memory. In doubt, the answer is yes."""

from torch import Tensor


def overlaps_itself(x: Tensor) -> bool:
    """Tell whether two elements may share an address, as in a view from `expand` or `unfold`."""
    if x.is_contiguous() or x.numel() == 0:
        return False
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def overlap(a: Tensor, b: Tensor) -> bool:
    """Tell whether two tensors of one dtype overlap. The interleaved parts of a fused projection do not."""
    distance = (b.data_ptr() - a.data_ptr()) // a.element_size()
    if distance >= _extent(a) or -distance >= _extent(b):
        return False
    return not any(
        _extent(a, period) <= distance % period <= period - _extent(b, period)
        for period in a.stride()
        if period
    )


def _extent(x: Tensor, period: int | None = None) -> int:
    """Count the elements that `x` spans, leaving out axes whose stride is a multiple of `period`."""
    axes = zip(x.stride(), x.shape, strict=True)
    return 1 + sum(stride * (size - 1) for stride, size in axes if period is None or stride % period)
