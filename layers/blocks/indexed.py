"""The base of the blocks whose keys an indexer chooses, with the loss that trains the indexer."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from layers.backends.ops import IndexerCall, SparseAttentionCall
from layers.backends.reference.sparse_attention import indexer_scores, weights_of_chosen
from layers.blocks.mixer import Mixer
from layers.cache.protocol import OpenStep
from layers.rotary.angles import Angles


class IndexedMixer(Mixer):
    """The choice of keys has no gradient, so the indexer learns from a loss of its own."""

    _takes_masks = False

    def indexer_loss(
        self, hidden: Tensor, *, positions: Tensor | None = None, key_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Return DeepSeek-V3.2's loss for the indexer, as a mean over the real tokens.

        It is the KL divergence from the attention weights, summed over the heads, to the softmax of the
        indexer's scores, both over the chosen keys. Only the indexer's parameters get a gradient from it.
        The arguments are those of `forward`.
        """
        hidden = hidden.detach() if isinstance(hidden, Tensor) else hidden
        losses = self._each_token(self._divergence, hidden, positions, None, key_mask, cu_seqlens)
        tokens = max(losses.numel(), 1) if key_mask is None else key_mask.count_nonzero().clamp(min=1)
        return losses.sum() / tokens

    def indexer_calls(
        self, hidden: Tensor, angles: Angles, step: OpenStep
    ) -> tuple[IndexerCall, SparseAttentionCall]:
        """Return the indexer's call, with gradients for its weights, and the attention over its choice."""
        raise NotImplementedError

    def _divergence(self, hidden: Tensor, angles: Angles, step: OpenStep) -> Tensor:
        indexing, attention = self.indexer_calls(hidden, angles, step)
        assert attention.chosen is not None
        with torch.no_grad():
            target = nn.functional.normalize(weights_of_chosen(attention), p=1, dim=-1, eps=1e-30)
        heads, size = indexing.query.shape[2:]
        scores = indexer_scores(indexing, attention.chosen) * (heads * size) ** -0.5
        # A finite floor keeps NaN from a query that has no key to choose yet.
        log_choice = scores.where(attention.chosen >= 0, -1e30).log_softmax(dim=-1)
        return (torch.xlogy(target, target) - target * log_choice).sum(dim=-1, keepdim=True)


def tied_to(indexer: nn.Module, output: Tensor) -> Tensor:
    """Give the indexer a gradient of zero among ranks, since DDP waits for that of every parameter."""
    if output.requires_grad and dist.is_available() and dist.is_initialized():
        trained = [x.flatten()[:0].sum() for x in indexer.parameters() if x.requires_grad]
        return output + sum(trained).to(output.dtype) if trained else output  # type: ignore[union-attr]
    return output
