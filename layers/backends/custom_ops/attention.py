"""These wrappers show an attention kernel to `torch.compile` and to autograd as one operator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._support.allocation import new_result
from layers._support.torch_state import is_batched
from layers.backends.custom_ops.backward import traced_gradients
from layers.backends.ops import AttentionCall, Kept, Keys, Paging

Kernel = Callable[[AttentionCall], Tensor]

# The call's operands come first, and its other tensors next.
_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? kept_query, Tensor? kept_key, "
    "Tensor? kept_value, Tensor? kept_positions, Tensor? mask, Tensor? cu_seqlens_k, "
    "Tensor? cu_seqlens_q, Tensor? alibi_slopes, Tensor? seed, SymInt? window, bool causal, float scale, "
    "float? softcap, float dropout, SymInt? window_ahead, bool with_lse"
)
_OPERANDS, _TENSORS = 7, 13
# After the parts of the keys come the call's other fields, in their order.
_INFERENCE_SCHEMA = (
    "(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor[] paging, Tensor[] kept, SymInt? window, "
    "bool causal, float scale, float? softcap, float dropout, Tensor? sinks, Tensor? kept_query, "
    "Tensor? cu_seqlens_k, Tensor? cu_seqlens_q, Tensor? first_keys, Tensor? alibi_slopes, "
    "SymInt? window_ahead, bool with_lse) -> Tensor"
)


def _inference_call(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, paging: list[Any], kept: list[Tensor],
    *options: Any,
) -> AttentionCall:  # fmt: skip
    pages = Paging(paging[0], key.shape[1], *paging[1:]) if paging else None
    return AttentionCall(query, Keys(key, value, mask, pages, Kept(*kept) if kept else None), *options)


def opaque_in_graphs(name: str, kernel: Kernel) -> Kernel:
    """Wrap a kernel for inference without dropout. Outside a graph, `kernel` is called directly."""

    @torch.library.custom_op(f"ropewalk::{name}", mutates_args=(), schema=_INFERENCE_SCHEMA)
    def op(*arguments: Any) -> Tensor:
        return kernel(_inference_call(*arguments)).contiguous()

    @op.register_fake
    def _(*arguments: Any) -> Tensor:
        return _inference_call(*arguments).new_result()

    def attend(call: AttentionCall) -> Tensor:
        if not torch.compiler.is_compiling():
            return kernel(call)
        key, value, mask, paging, kept = call.keys
        parts = () if paging is None else (paging.table, paging.lengths, paging.cu_seqlens), kept or ()
        lists = [[tensor for tensor in part if tensor is not None] for part in parts]
        return op(call.query, key, value, mask, *lists, *call[2:])

    return attend


class Passes(NamedTuple):
    """These functions train attention to keys that are not paged. The generator draws any dropout.

    `forward` gives the output, and then the notes that `backward` needs, which are shaped like
    `empty_notes`. `backward` takes the output's gradient and the notes. It adds to its last argument,
    a call whose operands stand for their gradients. `traceable` is the same attention in PyTorch's own
    operators, for what a backward kernel cannot give.
    """

    forward: Callable[[AttentionCall, torch.Generator | None], list[Tensor]]
    backward: Callable[[AttentionCall, torch.Generator | None, Tensor, list[Tensor], AttentionCall], None]
    empty_notes: Callable[[AttentionCall], list[Tensor]]
    traceable: Callable[[AttentionCall, torch.Generator | None], Tensor]


def flattened(call: AttentionCall) -> tuple[Any, ...]:
    """List the arguments of a `with_autograd` operator. A seed lets backward drop the same weights."""
    kept = call.keys.kept and call.keys.kept.in_order()
    operands = call._replace(keys=call.keys._replace(kept=kept)).operands()
    seed = torch.randint(2**62, (), device="cpu") if call.dropout else None
    options = call.window, call.causal, call.scale, call.softcap, call.dropout, call.window_ahead
    tensors = kept and kept.positions, call.keys.mask, call.cu_seqlens_k, call.cu_seqlens_q, call.alibi_slopes
    return *operands, *tensors, seed, *options, call.with_lse


def _call_of(arguments: tuple[Any, ...]) -> AttentionCall:
    query, key, value, sinks, kept_query, kept_key, kept_value, positions, mask, cu_seqlens_k = arguments[:10]
    keys = Keys(key, value, mask, None, None if positions is None else Kept(kept_key, kept_value, positions))
    cu_seqlens_q, slopes, _, window, causal, scale, softcap, dropout, window_ahead, with_lse = arguments[10:]
    return AttentionCall(
        query, keys, window, causal, scale, softcap, dropout, sinks, kept_query, cu_seqlens_k, cu_seqlens_q,
        None, slopes, window_ahead, with_lse,
    )  # fmt: skip


def _generator_of(arguments: tuple[Any, ...]) -> torch.Generator | None:
    seed = arguments[_TENSORS - 1]
    return None if seed is None else torch.Generator(arguments[0].device).manual_seed(int(seed))


def with_autograd(name: str, passes: Passes) -> Kernel:
    """Register the operators `name` and `name_backward`."""

    @torch.library.custom_op(f"ropewalk::{name}", mutates_args=(), schema=f"({_SCHEMA}) -> Tensor[]")
    def forward_op(*arguments: Any) -> list[Tensor]:
        return passes.forward(_call_of(arguments), _generator_of(arguments))

    @forward_op.register_fake
    def _(*arguments: Any) -> list[Tensor]:
        call = _call_of(arguments)
        return [call.new_result(), *passes.empty_notes(call)]

    schema = f"(Tensor gradient, Tensor[] notes, {_SCHEMA}) -> Tensor[]"

    @torch.library.custom_op(f"ropewalk::{name}_backward", mutates_args=(), schema=schema)
    def backward_op(gradient: Tensor, notes: list[Tensor], *arguments: Any) -> list[Tensor]:
        call, wide = _call_of(arguments), torch.promote_types(gradient.dtype, torch.float32)
        sums = [x if x is None else new_result(x, x.shape, wide).zero_() for x in call.operands()]
        passes.backward(call, _generator_of(arguments), gradient, notes, call.with_operands(sums))
        pairs = zip(sums, call.operands(), strict=True)
        return [summed.to(x.dtype) for summed, x in pairs if summed is not None and x is not None]

    @backward_op.register_fake
    def _(gradient: Tensor, notes: list[Tensor], *arguments: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in arguments[:_OPERANDS] if x is not None]

    def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        tensors = *inputs[:_TENSORS], *output[1:]
        ctx.options, ctx.forms = inputs[_TENSORS:], list(map(_form_of, tensors))
        ctx.save_for_backward(*tensors)
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    def traceable(*arguments: Any) -> list[Tensor]:
        """This holds every weight, so it serves only a second derivative or a batch of gradients."""
        return [passes.traceable(_call_of(arguments), _generator_of(arguments))]

    def backward(ctx: Any, gradients: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        saved, gradient = ctx.saved_tensors, gradients[0]
        _check_unchanged(saved, ctx.forms)
        arguments, notes = (*saved[:_TENSORS], *ctx.options), list(saved[_TENSORS:])
        if gradient is None:
            return (None,) * len(arguments)
        if torch.is_grad_enabled() or is_batched(gradient):
            return traced_gradients(traceable, arguments, _OPERANDS, [gradient])
        found = iter(backward_op(gradient, notes, *arguments))
        return tuple(
            next(found) if i < _OPERANDS and x is not None else None for i, x in enumerate(arguments)
        )

    forward_op.register_autograd(backward, setup_context=remember)

    def attend(call: AttentionCall) -> Tensor:
        return forward_op(*flattened(call))[0]

    return attend


def _form_of(x: Tensor | None) -> tuple[torch.dtype, torch.Size, torch.device] | None:
    return None if x is None else (x.dtype, x.shape, x.device)


def _check_unchanged(saved: tuple[Tensor | None, ...], forms: list[Any]) -> None:
    """Autograd passes on whatever a hook on saved tensors gives back, and a kernel would trust it."""
    for found, form in zip(map(_form_of, saved), forms, strict=True):
        if found != form:
            raise ValueError(
                "a tensor that attention saved for its backward must come back with its dtype, shape and "
                f"device, {form}, got {found}; see to the unpack hook"
            )
