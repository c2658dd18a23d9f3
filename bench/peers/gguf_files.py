"""A SmolVLM2 checkpoint as llama.cpp reads it, written by a tool of the MAGUS_TEST_DATA folder."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
TOWER_TYPES = ("Q8_0", "F16", "BF16")  # all that the tool writes
_FOLDER = Path(__file__).parents[2] / "build/gguf"


def weights(model: str = MODEL) -> Path:
    """The folder of `text.gguf`, in Q8_0, and of each `vision-TYPE.gguf`. It is made once."""
    folder = _FOLDER / model.replace("/", "--")
    if folder.exists():
        return folder
    if not (data := os.environ.get("MAGUS_TEST_DATA")):
        raise FileNotFoundError("set MAGUS_TEST_DATA to the folder with tools/smolvlm_to_gguf.py")
    tool = [sys.executable, str(Path(data, "tools/smolvlm_to_gguf.py")), model]
    _FOLDER.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=_FOLDER) as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        for dtype in TOWER_TYPES:
            subprocess.run([*tool, scratch, "--dtype", dtype], check=True)
            Path(scratch, "vision.gguf").rename(draft / f"vision-{dtype}.gguf")
            if dtype == "Q8_0":
                Path(scratch, "text.gguf").rename(draft / "text.gguf")
        draft.rename(folder)
    return folder
