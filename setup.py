"""Builds the native CPU kernels. Everything else about the package is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup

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

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp310"}})
