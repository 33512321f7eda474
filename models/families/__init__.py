"""Each file has the layers of one family, and its `FAMILY`. `qwen.py` has Llama and Mistral too."""

from models.families import deepseek_v3, deepseek_v4, deepseek_v32, qwen, qwen3_next, qwen4
from models.families.family import Family

_FILES = (qwen, qwen3_next, qwen4, deepseek_v3, deepseek_v32, deepseek_v4)
FAMILIES: dict[str, Family] = {name: file.FAMILY for file in _FILES for name in file.FAMILY.model_types}
