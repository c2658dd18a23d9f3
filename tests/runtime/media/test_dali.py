"""The GPU's video path on DALI's CPU backend, which takes VP9 and no H.264."""

import numpy as np
import pytest

from magus_runtime.media.recording import open_recording
from tests.helpers import dali_checks, videos

pytest.importorskip("nvidia.dali")


@pytest.mark.parametrize("case", dali_checks.CASES)
def test_dali_gives_pyavs_frames(tmp_path, case):
    dali_checks.check_against_pyav(tmp_path, case, "libvpx-vp9", "cpu")


@pytest.mark.parametrize(
    "options", [{}, {"codec": "mpeg4"}, {"codec": "libvpx-vp9", "pix_fmt": "yuv444p"}]
)
def test_what_dali_cannot_decode_goes_to_pyav_and_says_so(tmp_path, options):
    path = videos.write(tmp_path / "a.mp4", dali_checks.SCENES, **options)
    clip = open_recording(path, "cpu")
    np.testing.assert_array_equal(clip.frames_at([1, 20]), open_recording(path).frames_at([1, 20]))
    assert clip.backend == "pyav cpu"
    assert "decoded by PyAV on the CPU, because DALI could not" in clip.warnings[0]
