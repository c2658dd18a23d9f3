"""DALI against PyAV, the same on a CPU and on a GPU."""

import numpy as np

from magus_runtime.media.recording import open_recording
from tests.helpers import videos

SIZE = (256, 160)  # a video engine takes nothing much smaller
SCENES = videos.scenes(("red", 9), ("green", 9), ("blue", 9), size=SIZE)
CASES = {
    "plain": (SCENES, {}),
    "rotated": (SCENES, {"rotation": 90}),
    "upside down": (SCENES, {"rotation": 180}),
    "bt709": (SCENES, {"is_bt709": True}),
    "late start": (SCENES, {"start_s": 40}),
    "uneven rate": ([(t + 5 * (t > 8) + 0.1 * (i % 2), p) for i, (t, p) in enumerate(SCENES)], {}),
}


def check_against_pyav(folder, case, codec, device):
    frames, options = CASES[case]
    path = videos.write(folder / "a.mp4", frames, codec, **options)
    dali, pyav = open_recording(path, device), open_recording(path)
    times_s = [25.1, 0, 8.9, 9, 9.99, 10, 10, 12, 17.9, 18, 99]
    for max_pixels in (np.inf, 80 * 50):
        got, want = (clip.frames_at(times_s, max_pixels).astype(int) for clip in (dali, pyav))
        assert (dali.backend, dali.warnings) == (f"dali {device}", [])
        assert np.abs(got - want).mean(axis=(1, 2, 3)).max() < 3
    # The dark block moves a pixel a frame, so this tells a frame from its neighbours.
    got, want = (clip.frames_at(times_s) @ [0.3, 0.59, 0.11] < 35 for clip in (dali, pyav))
    assert (got != want).sum(axis=(1, 2)).max() < SIZE[1] // 8
