"""What Triton needs besides a GPU: on first use it compiles C against Python and the driver."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path


def triton_obstacles() -> list[str]:
    """Each thing that it lacks here, with the remedy. Triton must be installed."""
    found = (_compiler_obstacle(), _driver_obstacle(), _cache_obstacle())
    return [f"Triton {obstacle}" for obstacle in found if obstacle]


def unwritable_part(folder: Path) -> Path | None:
    """The folder, or the ancestor that it would be made in, if that cannot be written to."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    return None if nearest.is_dir() and os.access(nearest, os.W_OK) else nearest


def _compiler_obstacle() -> str | None:
    """It looks where `triton.runtime.build` does."""
    if (named := os.environ.get("CC")) is not None and not shutil.which(named):
        return f"needs a C compiler, and CC={named!r} names none; correct or unset CC"
    if not (compiler := named or shutil.which("gcc") or shutil.which("clang")):
        return "needs a C compiler at run time; run `apt install gcc libc6-dev`, or set CC"

    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's
    headers = Path(sysconfig.get_paths(scheme)["include"])
    if not (headers / "Python.h").exists():
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        return f"needs Python's headers in {headers} at run time; run `apt install {package}`"

    command = [compiler, "-fsyntax-only", f"-I{headers}", "-xc", "-"]
    done = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True)
    if done.returncode:
        cause = next((line for line in done.stderr.splitlines() if "error" in line), "it failed")
        return f"cannot compile with {compiler} ({cause}); run `apt install libc6-dev`, or set CC"
    return None


def _driver_obstacle() -> str | None:
    from triton.backends.nvidia.driver import libcuda_dirs

    try:
        libcuda_dirs()
    except (AssertionError, OSError, subprocess.CalledProcessError):  # the last two, of ldconfig
        return "cannot find libcuda.so.1; set TRITON_LIBCUDA_PATH to the driver's folder with it"
    return None


def _cache_obstacle() -> str | None:
    from triton import knobs

    if folder := unwritable_part(Path(knobs.cache.dir)):
        return f"cannot write to {folder}; set TRITON_CACHE_DIR to a writable folder"
    return None
