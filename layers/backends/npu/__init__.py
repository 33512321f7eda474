"""Ascend NPU operators from `torch_npu`, which is imported on first use. Fastest first."""

from layers.backends.calls import Attention, Operator, Operators, Rotation
from layers.backends.npu import atb, attention, rotary

OPERATORS: Operators = {
    Rotation: (
        Operator("npu_apply_rotary_pos_emb", rotary.fused_refusal, rotary.fused),
        Operator("_npu_rotary_embedding", atb.refusal, atb.rotate),
        Operator("npu_mrope", rotary.mrope_refusal, rotary.mrope),
        Operator("npu_rotary_mul", rotary.mul_refusal, rotary.mul),
    ),
    Attention: (
        Operator("npu_fused_infer_attention_score", attention.infer_refusal, attention.infer),
        Operator("npu_fused_infer_attention_score_v2", attention.sink_refusal, attention.infer_with_sinks),
        Operator("npu_fusion_attention", attention.fusion_refusal, attention.fusion),
    ),
}
