"""These tables list what the models of transformers 5.27 do in code, with no config key to say so."""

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
    "neomme": (2**16, 2**16),  # two axes alternate to the end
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
DEFAULT_PARTIAL_FACTORS = {"mimo_v2_flash": 0.334}  # under the default rule

# Under the default rule these rotate the whole head, whatever partial_rotary_factor says.
WHOLE_HEAD = (
    "afmoe", "apertus", "apertus1p5_text", "arcee", "aria_text", "axk1", "axk2", "bailing_hybrid", "beam",
    "bitnet", "blt", "blt_global_transformer", "blt_local_decoder", "blt_local_encoder", "blt_patcher",
    "chameleon", "cohere", "cohere2", "cohere_compass_text", "cosmos3_edge_text", "csm",
    "csm_depth_decoder_model", "cwm", "dbrx", "deepseek_ocr2_encoder", "deepseek_ocr2_text", "deepseek_v2",
    "deepseek_v3", "deepseek_v32", "dia_decoder", "dia_encoder", "diffllama", "doge", "dory", "dots1",
    "embedding_gemma2_text", "emu3_text_model", "ergo", "ernie4_5", "ernie4_5_moe", "ernie4_5_vl_moe_text",
    "esmc", "eurobert", "evolla", "exaone4", "exaone_moe", "falcon", "falcon_h1", "flex_olmo", "flint",
    "gemma", "gemma2", "gemma3_text", "gemma3n_text", "gemma4_text", "gemma4_unified_text", "glm_moe_dsa",
    "gpt_oss", "gradium_phonon_tts", "granite", "granite4_vision_text", "granite_docling_text",
    "granite_swa", "granitemoe", "granitemoe_swa", "granitemoehybrid", "granitemoeshared", "gte", "helium",
    "higgs_audio_v2", "hrm_text", "hunyuan_v1_dense", "hunyuan_v1_moe", "hunyuan_vl_text", "hy_v3", "hy_v4",
    "hy_v4_vl_text", "hyperclovax", "idefics", "jais2", "jetmoe", "jina_embeddings_v3", "kolibri1",
    "kolibri1_1", "kyutai_speech_to_text", "lara_mini", "lasr_encoder", "lfm2", "lfm2_moe", "lfm3",
    "liquid_codec_decoder", "liquid_codec_encoder", "llama", "llama4_text", "longcat_flash", "mimi",
    "mimi_decoder", "mimi_encoder", "minicpm3", "minicpm5_moe", "minimax", "ministral", "ministral3",
    "mistral", "mistral_large4_text", "mixtral", "mllama_text_model", "modernbert", "modernbert-decoder",
    "molmo2_text", "molmo3", "molmo3_text", "moshi", "muse_glimmer_assistant", "muse_glimmer_text",
    "muse_spark_text", "nanochat", "neucodec", "nomic_bert", "olmo", "olmo2", "olmo3", "olmo_hybrid",
    "olmoe", "openai_privacy_filter", "paddleocr_vl_text", "pe_audio_encoder", "pe_audio_video_encoder",
    "pe_video_encoder", "phimoe", "pocket_tts", "pocket_tts_audio_tokenizer",
    "pocket_tts_audio_tokenizer_decoder", "pocket_tts_audio_tokenizer_encoder", "qwen2", "qwen2_5_omni_dit",
    "qwen2_5_omni_talker", "qwen2_5_omni_text", "qwen2_5_vl_text", "qwen2_moe", "qwen2_vl_text", "qwen3",
    "qwen3_moe", "qwen3_omni_moe_talker_code_predictor", "qwen3_omni_moe_talker_text",
    "qwen3_omni_moe_text", "qwen3_vl_moe_text", "qwen3_vl_text", "seed_oss", "smollm3", "starcoder2",
    "t5_gemma_module", "t5gemma2_decoder", "t5gemma2_text", "timesfm2_5", "ultrabert", "unlimited_ocr_text",
    "vaultgemma", "voxtral_realtime_encoder", "voxtral_realtime_text", "xcodec2", "youtu", "zamba2",
)  # fmt: skip
