import av
import numpy as np
import pytest
from PIL import Image

from magus_runtime.media import open_media
from magus_runtime.media.excerpts import save_excerpt
from tests.helpers import videos

RATE_HZ = 16_000


def beep(at_s, length_s=14):
    times_s = np.arange(length_s * RATE_HZ) / RATE_HZ
    return 0.5 * np.sin(2 * np.pi * 440 * times_s) * (abs(times_s - at_s - 0.1) < 0.1)


def onsets_s(source):
    loud = np.flatnonzero(abs(source.waveform(RATE_HZ)) > 0.1) / RATE_HZ
    return loud[np.diff(loud, prepend=-1) > 0.1].tolist()


@pytest.mark.parametrize(("name", "rotation"), [("a.mov", 90), ("a.ts", 0)])
def test_it_shows_and_plays_what_the_range_does(tmp_path, name, rotation):
    frames = videos.scenes(("red", 11), ("blue", 3))
    video = videos.write(tmp_path / name, frames, gop=50, rotation=rotation, sound=beep(12))
    source = open_media(video)
    excerpt = open_media(path := save_excerpt(source, 10.4, 13.4, tmp_path, "cut"))
    assert excerpt.duration_s == pytest.approx(3, abs=0.05)
    got, wanted = excerpt.frames_at([0, 1]), source.frames_at([10.4, 11.4])
    assert abs(np.int16(got) - wanted).mean() < 4
    assert onsets_s(excerpt) == pytest.approx([onsets_s(source)[0] - 10.4], abs=0.01)
    with av.open(path) as container:
        assert [stream.codec_context.name for stream in container.streams] == ["h264", "aac"]


def test_a_sound_has_all_its_microphones_and_an_animation_none(tmp_path):
    both = videos.with_sound_tracks(tmp_path / "a.mka", (beep(3), "eng"), (beep(4, 5), "eng"))
    path = save_excerpt(open_media(both), 2, 8, tmp_path, "cut")
    assert (path.name, onsets_s(open_media(path))) == ("cut.m4a", pytest.approx([1, 2], abs=0.01))

    first, *others = (Image.fromarray(videos.picture(c, (33, 21))) for c in ("red", "blue"))
    first.save(tmp_path / "a.gif", save_all=True, append_images=others, duration=1000)
    excerpt = open_media(save_excerpt(open_media(tmp_path / "a.gif"), 1, 2, tmp_path, "cut"))
    assert (videos.colour_of(excerpt.frames_at([0])[0]), excerpt.has_audio) == ("blue", False)


def test_no_frame_is_doubled_and_a_slow_video_keeps_the_length(tmp_path):
    def greys(count, rate):
        return [(n / rate, np.full((32, 32, 3), 4 * n, np.uint8)) for n in range(count)]

    source = open_media(videos.write(tmp_path / "a.mkv", greys(60, 30)))  # its times are in ms
    with av.open(save_excerpt(source, 1, 2, tmp_path, "cut")) as container:
        shown = [frame.to_ndarray(format="rgb24").mean() for frame in container.decode(video=0)]
    assert shown == pytest.approx(4 * np.arange(30, 60), abs=2.5)

    source = open_media(videos.write(tmp_path / "slow.mp4", greys(6, 0.2)))
    excerpt = open_media(save_excerpt(source, 9, 11, tmp_path, "cut"))
    assert excerpt.duration_s == pytest.approx(2, abs=0.1)
    assert excerpt.frames_at([0.5, 1.5]).mean(axis=(1, 2, 3)) == pytest.approx([4, 8], abs=2)
