"""Builds the CPU kernels that vLLM's engine needs, from its source archive, into this environment.

Usage: python build_kernels.py vllm-X.tar.gz
"""

import importlib.util
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from torch.utils import cpp_extension

LIBRARY = Path(sys.prefix, "vllm_cpu_kernels.so")
HEAD_SIZES = [64, 128]  # each takes about a minute
FILES = "utils block_table input_batch sampling_kernels cpu_isa cpu_attn activation layernorm pos_encoding"
MACROS = "VLLM_CPU_EXTENSION VLLM_NUMA_DISABLED VLLM_STANDALONE_CPU_MRV2 NDEBUG"


def write_dispatch(folder):
    spec = importlib.util.spec_from_file_location("dispatch", folder / "generate_cpu_attn_dispatch.py")
    generator = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(generator)
    generator.HEAD_DIMS_32, generator.HEAD_DIMS_16, generator.ISA_FOR_FP8 = HEAD_SIZES, [], []
    generator.main()


def bindings_for(sources, bindings):
    """The bindings, less those of functions that `sources` do not define."""

    def keep_if_defined(statement):
        function = re.search(r"&(?:\w+::)?(\w+)\);", statement[0])
        return statement[0] if not function or re.search(rf"^\S.* {function[1]}\(", sources, re.M) else ""

    return re.sub(r"ops\.(def|impl)\(.*?\);\n", keep_if_defined, bindings, flags=re.DOTALL)


def build(csrc):
    folder = csrc / "cpu"
    write_dispatch(folder)
    # One translation unit, since parsing torch's headers takes longer than most of the files.
    sources = "\n".join((folder / f"{name}.cpp").read_text() for name in FILES.split())
    whole = folder / "whole.cpp"
    whole.write_text(sources + bindings_for(sources, (folder / "torch_bindings.cpp").read_text()))
    includes = [csrc, sysconfig.get_path("include"), *cpp_extension.include_paths()]
    command = ["g++", "-std=c++20", "-O3", "-march=native", "-fopenmp", "-fPIC", "-shared", "-w", whole]
    command += [f"-D{macro}" for macro in MACROS.split()] + [f"-I{path}" for path in includes]
    command += [f"-L{path}" for path in cpp_extension.library_paths()]
    subprocess.run([*command, "-lc10", "-ltorch_cpu", "-o", LIBRARY], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(sys.argv[1]) as archive:
        archive.extractall(scratch, [member for member in archive if "/csrc/" in member.name], filter="data")
        build(next(Path(scratch).glob("*/csrc")))
