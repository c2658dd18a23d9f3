"""A new process that answers one question on a photo: from a bundle, and with Transformers."""

import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from bench.footprint import process_peak_gib
from bench.report import seconds
from magus.benchmark.workloads import QUESTION
from magus.bundle.export import export
from magus.profile import Profile
from magus_engines.models.registry import Checkpoint

# It gets magus's single tile and stops at one token, unless it is told to split as by default.
_TRANSFORMERS = """
import sys
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
folder, photo, question, dtype, splits = sys.argv[1:]
processor = AutoProcessor.from_pretrained(folder, do_image_splitting=splits == "True")
model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
content = [{"type": "image"}, {"type": "text", "text": question}]
messages = [{"role": "user", "content": content}]
text = processor.apply_chat_template(messages, add_generation_prompt=True)
inputs = processor(text=text, images=[Image.open(photo)], return_tensors="pt").to(model.dtype)
print(processor.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]))
"""


def measure(profile: Profile, photos: Sequence[Path], scratch: Path) -> dict[str, Any]:
    """The first photo warms the system's file cache for all sides."""
    export(profile, bundle := scratch / "bundle")
    folder = Checkpoint.open(profile.model.name).folder

    def ours(photo: Path) -> list[object]:
        return [sys.executable, "-m", "magus", "ask", QUESTION, "-i", photo, "--profile", bundle]

    def theirs(photo: Path, dtype: str, splits: bool = False) -> list[object]:
        return [sys.executable, "-c", _TRANSFORMERS, folder, photo, QUESTION, dtype, splits]

    def run(command: list[object], cache: str = "cache") -> None:
        env = os.environ | {"MAGUS_CACHE": str(scratch / cache), "HF_HUB_OFFLINE": "1"}
        subprocess.run(list(map(str, command)), env=env, check=True, capture_output=True)

    runs_s = defaultdict(list)
    for photo in photos:
        runs_s["magus"].append(seconds(run, ours(photo)))
        runs_s["magus_with_an_empty_cache"].append(seconds(run, ours(photo), photo.name))
        for dtype in ("float32", "bfloat16"):
            runs_s[f"transformers_{dtype}"].append(seconds(run, theirs(photo, dtype)))
    return {
        "median_s": {side: median(times[1:]) for side, times in runs_s.items()},
        "runs_s": {side: times[1:] for side, times in runs_s.items()},
        "transformers_as_it_comes_s": seconds(run, theirs(photos[0], "auto", splits=True)),
        "peak_gib": process_peak_gib(ours(photos[0])),
        "bundle_gib": sum(path.stat().st_size for path in bundle.rglob("*")) / 2**30,
    }
