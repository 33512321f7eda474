"""This module makes our attention backend vLLM's default, under the name ROPEWALK."""

from functools import cache
from typing import Any

from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import register_backend

logger = init_logger("vllm.ropewalk")

NAME = "ROPEWALK"
# By name, because importing it would load much of vLLM into processes that run no model.
BACKEND = "layers.vllm.attention.Backend"
WAY_OUT = "name one of vLLM's own with --attention-backend, which keeps ropewalk's rotary classes"


def refusal(reasons: list[str]) -> ValueError:
    return ValueError(
        f"ropewalk's attention backend cannot serve this: {'; '.join(reasons)}. To go on, {WAY_OUT}"
    )


@cache
def install() -> None:
    if current_platform.is_out_of_tree():
        # vllm-ascend's model runner lays out the pages and replays graphs for its own backends alone.
        logger.info_once("ropewalk leaves attention to the %s platform", current_platform.device_name)
        return
    register_backend(NAME, BACKEND)
    platforms_choice = current_platform.get_attn_backend_cls

    # Registering is not enough: the CPU platform ignores the backend asked for, and never validates one.
    def choose(selected_backend: Any, attn_selector_config: Any, **options: Any) -> str:
        if selected_backend is not None and selected_backend.name != NAME:
            return platforms_choice(selected_backend, attn_selector_config=attn_selector_config, **options)
        from vllm.v1.attention.backend import AttentionBackend

        if hasattr(AttentionBackend, "get_kv_cache_shape"):
            raise refusal(["this release of vLLM lacks the common cache layout of 0.35"])
        reasons = resolve_obj_by_qualname(BACKEND).validate_configuration(
            device_capability=current_platform.get_device_capability(), **attn_selector_config._asdict()
        )
        if reasons:
            raise refusal(reasons)
        logger.info_once("ropewalk runs attention")
        return BACKEND

    current_platform.get_attn_backend_cls = choose
