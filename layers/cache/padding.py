"""Ways to keep padding from the layers that can take no mask, such as recurrent ones."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Padding:
    """Leaves the tokens as they are, since there is no padding or the layers mask it themselves."""

    def remove(self, x: Tensor) -> Tensor:
        """Rearrange `[B, S, ...]` into the tokens that the layers see."""
        return x

    def restore(self, x: Tensor) -> Tensor:
        """Put the layers' results back as `[B, S, ...]`. Those at padding have no meaning."""
        return x


NO_PADDING = Padding()


class MovedToTheEnd(Padding):
    """Moves each row's padding behind its real tokens, which causal layers then compute without it."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def remove(self, x: Tensor) -> Tensor:
        return _gathered(x, (~self.mask).byte().argsort(dim=1, stable=True))

    def restore(self, x: Tensor) -> Tensor:
        return _gathered(x, positions_under(self.mask))


class TakenOut(Padding):
    """Keeps the real tokens alone, as `rows` rows of equal length or packed into one.

    If there is none, the layers get one token whose result is dropped, since they take no empty input.
    """

    def __init__(self, mask: Tensor, rows: int) -> None:
        self.mask, self.rows = mask, rows

    def remove(self, x: Tensor) -> Tensor:
        return x[self.mask].unflatten(0, (self.rows, -1)) if self.rows else x[:1, :1]

    def restore(self, x: Tensor) -> Tensor:
        padded = x.new_zeros((*self.mask.shape, *x.shape[2:]))
        if self.rows:
            padded[self.mask] = x.flatten(0, 1)
        return padded


def positions_under(mask: Tensor) -> Tensor:
    """Number the real tokens of each row of `[B, S]` from 0. Padding takes no position."""
    return (mask.cumsum(dim=1) - 1).clamp(min=0)


def packed_places(cu_seqlens: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sequence of each packed token, `[T]`, and its position among the `real` ones there."""
    cu_seqlens, before = cu_seqlens.to(real.device), F.pad(real.cumsum(dim=0), (1, 0))
    sequence = torch.searchsorted(cu_seqlens[1:], torch.arange(len(real), device=real.device), right=True)
    return sequence, before[:-1] - before[cu_seqlens[sequence]]


def _gathered(x: Tensor, order: Tensor) -> Tensor:
    return x.take_along_dim(order.view(*order.shape, *[1] * (x.dim() - 2)), dim=1)
