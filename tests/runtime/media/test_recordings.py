"""Video and sound files of the kinds that loaders misread, made here."""

import io
import os
import socket
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from magus import MediaError, open_media
from magus_runtime.media import files
from tests.helpers import videos
from tests.helpers.videos import COLOURS, colour_of, scenes

THREE = scenes(("red", 2), ("green", 2), ("blue", 2))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain.mp4", {}),
        ("fragmented.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("no_length.webm", {"codec": "libvpx-vp9", "live": "1"}),
        ("late_start.ts", {"start_s": 900}),
        ("late_start.mkv", {"start_s": 30}),
        ("old.avi", {"codec": "mpeg4"}),
        ("bare.h264", {}),
        ("bare.h265", {"codec": "libx265"}),
        ("ten_bits.mp4", {"pix_fmt": "yuv420p10le"}),
        ("full_chroma.mp4", {"pix_fmt": "yuv444p"}),
        ("bt709.mp4", {"is_bt709": True}),
        ("full_range.mp4", {"is_bt709": True, "is_full_range": True}),
        ("one_keyframe.mp4", {"gop": 1000}),
        ("été 日本 %d: [1].MOV", {}),
    ],
)
def test_the_same_scenes_read_the_same(tmp_path, name, options):
    path = videos.write(tmp_path / f"a{name[name.rindex('.') :]}", THREE, **options)
    clip = open_media(path.rename(tmp_path / name))
    assert (clip.kind, clip.width, clip.height, clip.has_audio) == ("video", 96, 64, False)
    assert clip.duration_s == pytest.approx(6, abs=0.21)
    assert clip.warnings == []
    wanted = [COLOURS[colour] for colour in ("blue", "red", "green", "green", "blue", "red")]
    np.testing.assert_allclose(clip.frames_at([4, 1.99, 2, 3.9, 99, -1])[:, 32, 48], wanted, atol=6)


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_a_phone_video_is_turned_upright(tmp_path, quarter_turns):
    clip = open_media(videos.write(tmp_path / "a.mov", THREE, rotation=90 * quarter_turns))
    wanted = np.rot90(THREE[0][1], quarter_turns)
    assert (clip.height, clip.width) == wanted.shape[:2]
    assert np.abs(clip.frames_at([0])[0] - wanted.astype(int)).mean() < 4


def test_a_screen_recording_holds_its_frame_through_a_pause(tmp_path):
    times_s = {0: "red", 0.1: "green", 7: "blue", 7.05: "yellow", 7.1: "pink"}
    frames = [(time_s, videos.picture(colour)) for time_s, colour in times_s.items()]
    clip = open_media(videos.write(tmp_path / "a.mp4", frames))
    shown = clip.frames_at([0.05, 6.9, 7.02, 7.07])
    assert list(map(colour_of, shown)) == ["red", "green", "blue", "yellow"]


def test_pixels_that_are_not_square_are_stretched(tmp_path):
    def stretch(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    clip = open_media(videos.write(tmp_path / "a.mp4", THREE, configure=stretch))
    assert clip.frames_at([0]).shape == (1, 64, 144, 3)


def test_joined_recordings_of_two_sizes_play_on(tmp_path):
    first = videos.write(tmp_path / "1.ts", scenes(("red", 4)))
    second = videos.write(tmp_path / "2.ts", scenes(("blue", 4), size=(160, 96)))
    (tmp_path / "both.ts").write_bytes(first.read_bytes() + second.read_bytes())
    clip = open_media(tmp_path / "both.ts")
    assert clip.duration_s == pytest.approx(8, abs=0.3)
    assert list(map(colour_of, clip.frames_at([1, 7]))) == ["red", "blue"]


@pytest.mark.parametrize(("name", "options"), [("a.mkv", {}), ("a.mp4", {"movflags": "faststart"})])
def test_a_recording_that_was_cut_off_is_read_as_far_as_it_goes(tmp_path, name, options):
    path = videos.write(tmp_path / name, scenes(("red", 30), ("blue", 90)), **options)
    os.truncate(path, path.stat().st_size * 2 // 3)
    clip = open_media(path)
    assert 35 < clip.duration_s < 110
    assert list(map(colour_of, clip.frames_at([1, 119]))) == ["red", "blue"]
    assert "cut off" in clip.warnings[0]


def write_sound(path, codec, rate_hz, layout, gains):
    tone = 0.4 * np.sin(2 * np.pi * 440 * np.arange(2 * rate_hz) / rate_hz)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate_hz, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.float32(np.outer(gains, tone)), "fltp", layout)
        frame.sample_rate, frame.pts = rate_hz, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize(
    ("name", "codec", "rate_hz", "layout", "gains"),
    [
        ("phone.wav", "pcm_mulaw", 8000, "mono", [1]),
        ("studio.flac", "flac", 96_000, "stereo", [1, 1]),
        ("opposite_phase.flac", "flac", 44_100, "stereo", [1, -1]),
        ("one_side.mp3", "mp3", 44_100, "stereo", [0, 1]),
        ("centre_only.flac", "flac", 48_000, "5.1", [0, 0, 1, 0, 0, 0]),
        ("voice.webm", "libopus", 48_000, "mono", [1]),
        ("sound_only.mp4", "aac", 44_100, "mono", [1]),
    ],
)
def test_a_tone_is_heard_from_any_channel(tmp_path, name, codec, rate_hz, layout, gains):
    clip = open_media(write_sound(tmp_path / name, codec, rate_hz, layout, gains))
    samples = clip.waveform(16_000)
    assert (clip.kind, samples.dtype) == ("audio", np.float32)
    assert len(samples) / 16_000 == pytest.approx(2, abs=0.06)
    assert np.abs(np.fft.rfft(samples)).argmax() * 16_000 / len(samples) == pytest.approx(
        440, abs=2
    )
    assert samples.std() > 0.1


def test_an_mp4_without_its_index_is_refused(tmp_path):
    path = videos.write(tmp_path / "a.mp4", THREE)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(MediaError, match=r"a\.mp4.*cut off before its index"):
        open_media(path)


@pytest.mark.parametrize(
    ("limit", "cause"),
    [("MAX_DURATION_S", "longer than"), ("MAX_FRAME_PIXELS", "pixels"), ("MAX_BYTES", "larger")],
)
def test_a_video_past_a_limit_is_refused(tmp_path, monkeypatch, limit, cause):
    path = videos.write(tmp_path / "a.mp4", THREE)
    monkeypatch.setattr(files, limit, 5)
    with pytest.raises(MediaError, match=rf"a\.mp4.*{cause}"):
        open_media(path)


def test_only_the_given_file_is_opened(tmp_path):
    other = videos.write(tmp_path / "other.ts", THREE)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{}\n#EXT-X-ENDLIST\n"
        lists = {
            "local.m3u8": playlist.format(other),
            "remote.mp4": playlist.format(url),
            "joined.mp4": "ffconcat version 1.0\nfile other.ts\n",
        }
        for name, text in lists.items():
            (tmp_path / name).write_text(text)
        for path in [url, f"file:{other}", *(tmp_path / name for name in lists)]:
            with pytest.raises(MediaError):
                open_media(path)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def jpeg(colour, size=(96, 64)):
    Image.fromarray(videos.picture(colour, size)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("opening", "between"),
    [
        (b"", b""),
        (b"", bytes(7)),
        (
            b"--frame\r\nContent-Type: image/jpeg\r\n\r\n",
            b"\r\n--frame\r\nContent-Type: image/jpeg\r\n\r\n",
        ),
    ],
)
def test_motion_jpeg_is_a_video_whose_rate_is_assumed(tmp_path, opening, between):
    frames = [jpeg(colour) for colour in ("red", "green", "blue") for _ in range(25)]
    (tmp_path / "a.jpg").write_bytes(
        opening + between.join(frames) + b"\r\n--frame--\r\n" * bool(opening)
    )
    clip = open_media(tmp_path / "a.jpg")
    assert list(map(colour_of, clip.frames_at([2.5, 0.5, 1.5]))) == ["blue", "red", "green"]
    assert (round(clip.duration_s, 1), "25 frames a second" in clip.warnings[0]) == (3, True)


@pytest.mark.parametrize("trailer", [jpeg("blue", (48, 32)), b"DualShot_1" + jpeg("blue")])
def test_a_photo_with_another_after_it_is_one_still(tmp_path, trailer):
    (tmp_path / "a.jpg").write_bytes(jpeg("red") + trailer)
    assert colour_of(open_media(tmp_path / "a.jpg").pixels()) == "red"


def test_a_sound_track_in_another_language_is_named(tmp_path):
    tracks = [(np.zeros(8000), language) for language in ("eng", "deu", "und")]
    clip = open_media(videos.with_sound_tracks(tmp_path / "a.mkv", *tracks))
    assert (clip.num_sound_tracks, "of which 2 (deu) went unheard" in clip.warnings[0]) == (2, True)
