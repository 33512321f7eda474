"""The Ascend operators are listed fastest first. `torch_npu` is imported on first use."""

from layers.backends.npu import (
    atb,
    attention,
    delta,
    linear,
    moe,
    norm,
    paged,
    rotary,
    routing,
    sparse_attention,
    store,
    wide_mlp,
)
from layers.backends.ops import (
    AttentionCall,
    DeltaRuleCall,
    IndexerCall,
    LinearCall,
    MoECall,
    NormCall,
    Operator,
    Operators,
    PlainDeltaRuleCall,
    RotaryCall,
    RoutingCall,
    SparseAttentionCall,
    StoreCall,
)
from layers.backends.vendor.split_batches import with_split_batches

OPERATORS: Operators = {
    RotaryCall: (
        Operator("npu_apply_rotary_pos_emb", rotary.fused_refusal, rotary.fused),
        Operator("_npu_rotary_embedding", atb.refusal, atb.rotate),
        Operator("npu_mrope", rotary.mrope_refusal, rotary.mrope),
        Operator("npu_rotary_mul", rotary.mul_refusal, rotary.mul),
    ),
    AttentionCall: with_split_batches(
        Operator("npu_fused_infer_attention_score with a block table", paged.refusal, paged.attend),
        Operator(
            "npu_sparse_flash_attention", sparse_attention.in_reach_refusal, sparse_attention.attend_in_reach
        ),
        Operator("npu_fused_infer_attention_score_v2", attention.sink_refusal, attention.infer_with_sinks),
        Operator("npu_fused_infer_attention_score", attention.infer_refusal, attention.infer),
        Operator("npu_fusion_attention", attention.fusion_refusal, attention.fusion),
    ),
    StoreCall: (
        Operator("npu_scatter_pa_kv_cache", store.pair_refusal, store.scatter_pair),
        Operator("npu_scatter_nd_update_", store.each_refusal, store.scatter_each),
    ),
    NormCall: (Operator("npu_rms_norm", norm.refusal, norm.normalize),),
    IndexerCall: (
        Operator("npu_lightning_indexer", sparse_attention.indexer_refusal, sparse_attention.select),
    ),
    SparseAttentionCall: (
        Operator("npu_sparse_flash_attention", sparse_attention.refusal, sparse_attention.attend),
    ),
    DeltaRuleCall: (Operator("npu_chunk_gated_delta_rule", delta.refusal, delta.recur),),
    PlainDeltaRuleCall: (Operator("npu_chunk_gated_delta_rule", delta.plain_refusal, delta.recur_plain),),
    LinearCall: (Operator("npu_weight_quant_batchmatmul", linear.refusal, linear.project),),
    RoutingCall: (Operator("npu_moe_gating_top_k", routing.refusal, routing.route),),
    MoECall: (
        Operator("npu_grouped_matmul", moe.refusal, moe.mix),
        Operator("the experts as one wide MLP", wide_mlp.refusal, wide_mlp.mix),
        Operator("npu_weight_quant_batchmatmul for each expert", moe.in_turn_refusal, moe.mix_in_turn),
    ),
}
