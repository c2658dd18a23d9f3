import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageCms

from magus import MediaError, open_media
from magus_runtime.media import save_media
from magus_runtime.media.clips import Sound, Video

GREEN = (40, 180, 60)


@pytest.mark.parametrize("format_", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "HEIF", "AVIF"])
def test_each_format_is_read_by_its_content(tmp_path, format_):
    path = tmp_path / "été 日本.txt"
    Image.new("RGB", (96, 64), GREEN).save(path, format_)
    picture = open_media(path)
    assert (picture.kind, picture.width, picture.height) == ("image", 96, 64)
    assert picture.pixels().dtype == np.uint8
    assert picture.pixels()[30, 30].tolist() == pytest.approx(GREEN, abs=4)


@pytest.mark.parametrize(
    ("image", "format_", "rgb"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 128)), "PNG", (127, 127, 127)),
        (Image.new("I;16", (8, 8), 102 * 257), "PNG", (102, 102, 102)),
        (Image.new("I;16", (8, 8), 102 * 257), "TIFF", (102, 102, 102)),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", (0, 255, 255)),
        (Image.new("1", (8, 8), 1), "PNG", (255, 255, 255)),
    ],
)
def test_each_mode_looks_as_a_viewer_shows_it(tmp_path, image, format_, rgb):
    image.save(tmp_path / "file", format_)
    assert open_media(tmp_path / "file").pixels()[4, 4].tolist() == pytest.approx(rgb, abs=1)


@pytest.mark.parametrize("format_", ["JPEG", "TIFF", "HEIF"])
def test_a_photo_is_turned_upright(tmp_path, format_):
    image, exif = Image.new("RGB", (96, 64)), Image.Exif()
    image.paste("white", (0, 0, 48, 32))
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    image.save(tmp_path / "photo", format_, exif=exif.tobytes() if format_ == "HEIF" else exif)
    pixels = open_media(tmp_path / "photo").pixels()
    assert pixels.shape == (96, 64, 3)
    assert pixels[10, 54].min() > 240


@pytest.mark.parametrize(("mode", "format_"), [("RGB", "TIFF"), ("RGBA", "WEBP"), ("P", "PNG")])
def test_a_colour_profile_is_applied(tmp_path, mode, format_):
    """Under this one, red and blue have changed places."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    image = Image.new("RGBA", (8, 8), (204, 51, 0, 255))
    image.putpixel((0, 0), (204, 51, 0, 0))
    for given, wanted in (profile, (0, 51, 204)), (profile[:99], (204, 51, 0)):
        image.convert(mode).save(tmp_path / "a", format_, icc_profile=given, lossless=True)
        pixels = open_media(tmp_path / "a").pixels()
        assert pixels[4, 4].tolist() == pytest.approx(wanted, abs=2)
        assert (pixels[0, 0].min() == 255) == (mode != "RGB")


def write_truncated(path):
    Image.effect_noise((200, 200), 50).save(path, "JPEG")
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("format_", ["GIF", "PNG", "WEBP"])
def test_an_animation_is_a_video(tmp_path, format_):
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    red.save(tmp_path / "a", format_, save_all=True, append_images=[blue], duration=[300, 700])
    clip = open_media(tmp_path / "a")
    assert (clip.kind, clip.duration_s, clip.has_audio) == ("video", 1, False)
    assert clip.frames_at([0.35, 0.25])[:, 4, 4].argmax(axis=1).tolist() == [2, 0]


def test_a_saved_video_reads_back_with_its_colours_and_sound(tmp_path):
    colours = np.array([GREEN, (200, 30, 30), (30, 30, 200)], np.uint8)
    tone = 0.5 * np.sin(np.arange(12_000) * 0.2)
    video = Video(np.tile(colours[:, None, None], (1, 33, 48, 1)), 2, Sound(tone, 8000))
    clip = open_media(save_media(video, tmp_path, "clip"))
    assert (clip.kind, clip.width, clip.height) == ("video", 48, 34)
    assert clip.duration_s == pytest.approx(1.5, abs=0.05)
    np.testing.assert_allclose(clip.frames_at([1.4, 0.1, 0.6])[:, 9, 9], colours[[2, 0, 1]], atol=5)
    assert np.abs(clip.waveform(8000)[:11_000] - tone[:11_000]).mean() < 0.02  # 0.06 a sample late


def test_saving_twice_keeps_both(tmp_path):
    paths = [save_media(Sound(np.full(80, level), 8000), tmp_path, "hum") for level in (0.25, 0.5)]
    assert sorted(tmp_path.iterdir()) == [tmp_path / "hum-2.wav", tmp_path / "hum.wav"]
    levels = [open_media(path).waveform(8000).mean() for path in paths]
    assert levels == pytest.approx([0.25, 0.5], abs=1e-3)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "folder"),
        (os.mkfifo, "pipe"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("hello"), "not an image"),
        (write_truncated, "damaged"),
        (lambda path: Image.new("F", (8, 8)).save(path, "TIFF"), ": 32-bit"),
        (lambda path: Image.new("1", (11_000, 11_000)).save(path, "PNG"), "too many pixels"),
        (lambda path: Image.new("1", (15_000, 15_000)).save(path, "PNG"), "too many pixels"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, write, cause):
    write(tmp_path / "photo.jpg")
    with pytest.raises(MediaError, match=rf"photo\.jpg.*{cause}"):
        open_media(tmp_path / "photo.jpg")


def test_the_shared_cases(shared_data):
    check = [sys.executable, shared_data / "tools/check_media.py", shared_data / "media-cases"]
    outcome = subprocess.run(check, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
