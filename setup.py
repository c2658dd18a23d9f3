"""Builds the C++ modules with CMake. Everything else is in pyproject.toml."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

IS_X86_LINUX = (sys.platform, platform.machine()) == ("linux", "x86_64")
# The native kernels take most of the build's time, and a GPU does not use them.
HAS_NATIVE = IS_X86_LINUX and not os.environ.get("MAGUS_NO_NATIVE")
INSTRUCTION_SETS = ["avx2", "avx512", "avx512_vnni"] if HAS_NATIVE else []
MODULES = ["magus_runtime._core", "magus_kernels._planner"]
MODULES += [f"magus_kernels._{name}" for name in INSTRUCTION_SETS]


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        configure = [
            f"-S{Path(__file__).resolve().parent}",
            f"-B{self.build_temp}",
            f"-DCMAKE_BUILD_TYPE={os.environ.get('CMAKE_BUILD_TYPE', 'Release')}",
            f"-DMAGUS_OUTPUT={Path(self.build_lib).resolve()}",
            f"-DMAGUS_INSTRUCTION_SETS={';'.join(INSTRUCTION_SETS)}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        subprocess.run(["cmake", *configure], check=True)
        subprocess.run(["cmake", "--build", self.build_temp, "--parallel"], check=True)


setup(
    ext_modules=[Extension(name, sources=[]) for name in MODULES],
    cmdclass={"build_ext": CMakeBuild},
)
