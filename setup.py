"""Builds the native CPU kernels. Everything else about the package is in pyproject.toml."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("layers/backends/cpu/csrc")
LIMITED_API = "-DPy_LIMITED_API=0x030A0000"
SYSTEM_FLAGS = {
    # On Arm, GCC's first scheduling pass would push sums out of their registers.
    "linux": ["-fno-schedule-insns"],
    # Python's own builds aim at systems that are too old for C++17's aligned allocation.
    "darwin": ["-mmacosx-version-min=11.0"],
}.get(sys.platform, [])

kernels = Extension(
    "layers.backends.cpu._kernels",
    sources=sorted(path.as_posix() for path in SOURCES.rglob("*.cpp")),
    depends=sorted(path.as_posix() for path in SOURCES.rglob("*.h")),
    include_dirs=[SOURCES.as_posix()],
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", LIMITED_API, *SYSTEM_FLAGS],
    extra_link_args=SYSTEM_FLAGS,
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


class WindowsBuild(build_ext):
    """Calls Clang. setuptools would call MSVC, which lacks the vector extensions of the kernels."""

    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        command = [os.environ.get("CXX", "clang++"), *extension.extra_compile_args, *extension.sources]
        command += [f"-I{folder}" for folder in (*extension.include_dirs, *self.include_dirs)]
        command += [f"-L{folder}" for folder in self.library_dirs]
        # Python looks for no DLL on the PATH, and only compiler-rt can tell a processor's features.
        command += ["-lpython3", "-shared", "-static", "--rtlib=compiler-rt", "-o", str(output)]
        try:
            subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"{command[0]} failed: {error}") from error


setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": WindowsBuild if sys.platform == "win32" else ParallelBuild},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
