"""The public blocks, each of which replaces one module of a Qwen or DeepSeek model."""
