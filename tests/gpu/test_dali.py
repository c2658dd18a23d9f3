import pytest


@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9"])
def test_the_video_engine_gives_pyavs_frames(tmp_path, codec):
    pytest.importorskip("av")
    pytest.importorskip("nvidia.dali")
    from tests.helpers import dali_checks

    for case in dali_checks.CASES:
        dali_checks.check_against_pyav(tmp_path, case, codec, "cuda")
