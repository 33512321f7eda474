"""The vLLM plugin. vLLM finds `register` through its entry points, and calls it in each of its processes."""

import os

from layers._support import checks


def register() -> None:
    """Puts our rotary classes and attention backend into vLLM if `ROPEWALK_VLLM=1`."""
    switch = os.environ.get("ROPEWALK_VLLM") or "0"
    checks.one_of("ROPEWALK_VLLM", switch, ("0", "1"))
    if switch == "1":
        from layers.vllm import default_backend, rotary

        rotary.install()
        default_backend.install()
