"""vLLM finds this plugin's `register` through its entry points, and calls it in each process."""

import os

from layers._support import checks


def register() -> None:
    """Put our rotary classes and attention backend into vLLM if `ROPEWALK_VLLM=1`."""
    switch = os.environ.get("ROPEWALK_VLLM") or "0"
    checks.one_of("ROPEWALK_VLLM", switch, ("0", "1"))
    if switch == "1":
        from layers.vllm import default_backend, rotary

        rotary.install()
        default_backend.install()
