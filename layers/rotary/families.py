"""What the models of transformers 5.27 do in their code, with no key in their configs to say so."""

# These pair adjacent channels.
ADJACENT_PAIRS = (
    "axk2", "bailing_hybrid", "blt_global_transformer", "blt_local_decoder", "blt_local_encoder",
    "blt_patcher", "cohere", "cohere2", "cohere2_moe", "deepseek_v2", "deepseek_v32", "deepseek_v4",
    "dots3_note_text", "ergo", "ernie4_5", "ernie4_5_moe", "ernie4_5_vl_moe_text", "glm", "glm4",
    "glm4v_text", "glm_moe_dsa", "glm_ocr_text", "helium", "hy_v4", "hy_v4_vl_text", "llama4_text",
    "longcat_flash", "mistral_large4_text", "moonshine", "moonshine_streaming", "openai_privacy_filter",
    "pe_audio_encoder", "pe_audio_video_encoder", "pe_video_encoder",
)  # fmt: skip
TRAILING_CHANNELS = ("deepseek_v4", "dots3_note_text", "mistral4")
BACKWARDS = ("nanochat",)

# The sections of a config that gives none, by the order in which the axes share the pairs.
CONSECUTIVE_SECTIONS = {
    **dict.fromkeys(("glm4v_moe_text", "glm4v_text", "glm_image_text", "glm_ocr_text"), (8, 12, 12)),
    **dict.fromkeys(
        ("paddleocr_vl_text", "qwen2_5_omni_talker", "qwen2_5_omni_text", "qwen2_5_vl_text", "qwen2_vl_text"),
        (16, 24, 24),
    ),
    "ernie4_5_vl_moe_text": (22, 22, 20),  # height, width and time, in an order of its own
}
INTERLEAVED_SECTIONS = {
    **dict.fromkeys(
        ("qwen3_5_moe_text", "qwen3_5_text", "qwen4_exp_text", "qwen4_moe_text", "qwen4_text"), (11, 11, 10)
    ),
    **dict.fromkeys(
        (
            "cohere_compass_text", "cosmos3_edge_text", "hy_v4_vl_text", "qwen3_omni_moe_talker_text",
            "qwen3_omni_moe_text", "qwen3_vl_moe_text", "qwen3_vl_text",
        ),
        (24, 20, 20),
    ),
    "neomme": (2**16, 2**16),  # two axes take turns to the end
}  # fmt: skip

# Keys that a model reads beside those of its rule, for the rule named or, under None, for any.
OWN_KEYS: dict[tuple[str, str | None], tuple[str, ...]] = {
    ("hunyuan_v1_dense", "dynamic"): ("alpha",),
    ("hunyuan_v1_moe", "dynamic"): ("alpha",),
    ("hunyuan_vl_text", "dynamic"): ("alpha",),
    ("ministral3", None): ("llama_4_scaling_beta",),
    ("mistral4", None): ("llama_4_scaling_beta",),
    ("mistral_large4_text", None): ("llama_4_scaling_beta",),
    ("phimoe", "longrope"): ("short_mscale", "long_mscale"),
}
# In these releases Phi-3.5-MoE switches its amplitude past the original length, but not its factors.
PHIMOE_KEEPS_SHORT_FACTORS = tuple(f"5.{minor}" for minor in range(15, 28))
DEFAULT_SHARES = {"mimo_v2_flash": 0.334}  # partial_rotary_factor, under the default rule
