"""Media from memory gives what its file would."""

import io

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import magus
from magus.api.attachments import attachment_of, listed

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
GREY = np.repeat(PIXELS[..., :1], 3, 2)
TONE = 0.5 * np.sin(np.arange(8000) / 10)


@pytest.fixture
def opened(tmp_path):
    def open_given(media):
        (one,) = listed(media)
        (path := tmp_path / "given").write_bytes(attachment_of(one).content)
        return magus.open_media(path)

    return open_given


@pytest.mark.parametrize(
    ("array", "wanted"),
    [
        (PIXELS, PIXELS),
        (PIXELS[::-1, :, ::-1], PIXELS[::-1, :, ::-1]),
        (PIXELS / 255, PIXELS),
        (PIXELS.astype(np.int64), PIXELS),
        (PIXELS.astype(np.float16), PIXELS),
        (PIXELS[..., 0], GREY),
        (PIXELS[..., :1], GREY),
        (PIXELS[..., 0] > 99, (GREY > 99) * 255),
        (np.dstack([PIXELS, np.zeros((20, 30), np.uint8)]), np.full_like(PIXELS, 255)),
        (torch.tensor(PIXELS).permute(2, 0, 1), PIXELS),
        (torch.tensor(PIXELS).permute(2, 0, 1)[None].bfloat16(), PIXELS),
        (torch.tensor(PIXELS / 255, requires_grad=True), PIXELS),
    ],
)
def test_an_array_is_the_picture_that_it_can_only_be(opened, array, wanted):
    assert np.array_equal(opened(array).pixels(), wanted)


@pytest.mark.parametrize(
    ("media", "message"),
    [
        (PIXELS / 127.5 - 1, "from -1 to 1; their range is ambiguous"),
        (PIXELS * 0.9, "ambiguous"),
        (PIXELS.astype(np.uint16) * 16, "ambiguous"),
        ((PIXELS > 99).astype(int), "ambiguous"),
        (Image.fromarray(PIXELS[..., 0] * np.float32(9)), "ambiguous"),
        (PIXELS[:3], "either end could be the channels"),
        (np.zeros((9, 9, 9)), "no 1, 3 or 4 channels"),
        (np.stack([PIXELS] * 2), "pictures as a list"),
        (TONE, "samples, rate_hz"),
        (np.stack([TONE] * 2), "samples, rate_hz"),
        ((TONE, 16), "16 Hz"),
        ((PIXELS, 16_000), "one channel or a few"),
        (PIXELS * np.nan, "NaN"),
        (np.array(["a.jpg"]), "give it numbers"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000)), "megapixels"),
        (Image.new("RGB", (0, 4)), "empty"),
        (io.StringIO("a"), "'rb'"),
        ({"bytes": b"a"}, "cannot be dict"),
    ],
)
def test_what_is_ambiguous_gets_a_message(opened, media, message):
    with pytest.raises(magus.InputError, match=message):
        opened(media)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_a_rotated_photo_is_upright_and_the_original_unchanged(opened, tmp_path, suffix):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(PIXELS).save(path := tmp_path / f"photo.{suffix}", exif=exif)
    wanted = magus.open_media(path).pixels()
    assert wanted.shape == (30, 20, 3)
    with Image.open(path) as image, path.open("rb") as file:
        size = image.size
        (written := io.BytesIO()).write(path.read_bytes())
        for media in (image, image, path.read_bytes(), file, file, written, magus.open_media(path)):
            assert np.array_equal(opened(media).pixels(), wanted)
        assert image.size == size


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_of_pillow_is_shown(opened, mode):
    image = Image.new("RGB", (8, 8), (200, 200, 200))
    if mode.startswith("I;16"):
        image = Image.frombytes(mode, (8, 8), bytes([200]) * 128)
    elif mode in ("La", "RGBa", "PA"):
        image = image.convert("LA" if mode == "La" else "RGBA").convert(mode)
    else:
        image = image.convert(mode, dither=Image.Dither.NONE)
    assert opened(image).pixels() * 1.0 == pytest.approx(255 if mode == "1" else 200, abs=6)


def test_a_closed_image_or_file_gets_a_message(opened, photos):
    with Image.open(photos[0]) as image, photos[0].open("rb") as file:
        pass
    with pytest.raises(magus.MediaError, match="closed file"):
        opened(file)
    with pytest.raises(magus.MediaError, match="damaged or closed"):
        opened(image)


@pytest.mark.parametrize(
    "sound",
    [
        (TONE, 16_000),
        (16_000, np.rint(TONE * 2**15).astype(np.int16)),
        (torch.tensor(np.stack([TONE, TONE])), np.int64(16_000)),
        (np.stack([2 * TONE, 0 * TONE], 1), 16_000),
    ],
)
def test_samples_with_their_rate_are_a_sound(opened, sound):
    assert opened(sound).waveform(16_000) == pytest.approx(TONE, abs=1e-3)
