"""vLLM's CPU platform without Triton, on the kernels of build_kernels.py."""

import sys
from pathlib import Path
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform


class WheelOnCpu(CpuPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # that runner needs none
            super().check_and_update_config(vllm_config)

    @classmethod
    def import_kernels(cls):
        torch.ops.load_library(Path(sys.prefix, "vllm_cpu_kernels.so"))
