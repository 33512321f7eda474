"""Builds the native CPU kernels. Everything else about the package is in pyproject.toml."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("layers/backends/cpu/csrc")
# Apple's compiler ships no OpenMP, so the kernels run on one thread there.
OPENMP = [] if sys.platform == "darwin" else ["-fopenmp"]

kernels = Extension(
    "layers.backends.cpu._kernels",
    sources=sorted(path.as_posix() for path in SOURCES.rglob("*.cpp")),
    depends=sorted(path.as_posix() for path in SOURCES.rglob("*.h")),
    include_dirs=[SOURCES.as_posix()],
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", *OPENMP],
    extra_link_args=OPENMP,
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    py_limited_api=True,
    optional=True,  # without a compiler, the PyTorch reference serves
)


class ParallelBuild(build_ext):
    """Compiles the instruction sets side by side. setuptools does that only for separate extensions."""

    def build_extensions(self) -> None:
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_in_turn([source], **options)[0], sources))

        self.compiler.compile = compile_at_once
        super().build_extensions()


setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": ParallelBuild},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
