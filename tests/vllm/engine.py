"""Runs vLLM's engine on SmolLM2-135M in each of `SCENES`, and writes what happened to the file named."""

import gc
import json
import sys
from pathlib import Path

from vllm import LLM, ModelRegistry, SamplingParams

from layers import AscendRotaryEmbedding, SlidingWindowAttention

NEW_TOKENS = 24
STORY = (
    "The keeper of the lighthouse counted the ships that passed the island, and wrote each in a book. " * 5
)
PROMPTS = [
    "The capital of France is",
    STORY + "One night,",
    "Here is a Python function that sorts a list, with an explanation of each line:",
]
FOLLOW_UPS = [STORY + "The last page said", STORY + "Years later, a visitor", "1, 1, 2, 3, 5, 8,"]
SCENES = {
    "full attention": {},
    "a window of 32": {"hf_overrides": {"sliding_window": 32, "layer_types": ["sliding_attention"] * 30}},
    "a window in every other layer, compiled": {
        "hf_overrides": {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"] * 15},
        "compilation_config": {"mode": "DYNAMO_TRACE_ONCE", "backend": "eager"},
        "enforce_eager": False,
    },
}
ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "enable_prefix_caching": True,
    "max_num_batched_tokens": 48,  # less than the story, so prefill comes in chunks beside decoding rows
    "max_num_seqs": 4,
    "max_model_len": 256,
    "block_size": 32,
    "kv_cache_memory_bytes": 2**25,  # few pages, so that freed ones are used again
    "kernel_config": {"enable_jit_warmup": False},
}


def run(options):
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", **ENGINE | options)
    layers = llm.apply_model(lambda model: list(model.modules()))[0]
    rotaries = sum(isinstance(layer, AscendRotaryEmbedding) for layer in layers)
    ours = [getattr(getattr(layer, "impl", None), "attention", None) for layer in layers]
    calls = []
    for attention in ours:
        if isinstance(attention, SlidingWindowAttention):
            attention.register_forward_hook(
                lambda module, inputs, _: calls.append((module.window, inputs[0].shape[1]))
            )
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)
    answers = [answer for batch in (PROMPTS, FOLLOW_UPS) for answer in llm.generate(batch, greedy)]
    llm.llm_engine.engine_core.shutdown()
    return {
        "tokens": [list(answer.outputs[0].token_ids) for answer in answers],
        "logprobs": [[next(iter(step.values())).logprob for step in a.outputs[0].logprobs] for a in answers],
        "prompt_tokens": [len(answer.prompt_token_ids) for answer in answers],
        "cached_tokens": [answer.num_cached_tokens for answer in answers],
        "rotaries": rotaries,
        "calls": calls,
    }


if __name__ == "__main__":
    # Otherwise Llama goes to vLLM's transformers backend, which builds none of vLLM's rotary classes.
    ModelRegistry.register_model("LlamaForCausalLM", "vllm.model_executor.models.llama:LlamaForCausalLM")
    results = {}
    for name, options in SCENES.items():
        results[name] = run(options)
        gc.collect()
    Path(sys.argv[1]).write_text(json.dumps(results))
