"""Media that no cache has seen: drawn, or a user's own under a veil of faint random noise."""

import random
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from magus_runtime.media import open_media
from magus_runtime.media.clips import Frames
from magus_runtime.media.saving import write_mp4

_NOISE_LEVELS = 8  # of 256; enough to outlast compression
_NOISE_CELLS = 32  # on a side; coarse enough to outlast scaling, and fine enough to mark each tile
_FRAMES_PER_S = 24
_DRAWN_S, _SHOT_S, _DRAWN_SIZE = 120, 6, (320, 240)


def draw(seed: int = 0) -> Image.Image:
    """A house with a red roof, a tree and the sun. Each seed shifts the scene a little."""
    image = Image.new("RGB", (640, 480), "skyblue")
    pen = ImageDraw.Draw(image)
    shift = random.Random(seed)
    x, sun_x = 120 + shift.randrange(40), 500 + shift.randrange(60)
    pen.rectangle((0, 350, 640, 480), "forestgreen")
    pen.ellipse((sun_x, 30, sun_x + 70, 100), "gold")
    pen.rectangle((x, 230, x + 220, 390), "ivory", "black")
    pen.polygon([(x - 25, 230), (x + 110, 110), (x + 245, 230)], "red", "black")
    pen.rectangle((x + 85, 300, x + 135, 390), "saddlebrown", "black")
    for left in (x + 20, x + 155):
        pen.rectangle((left, 260, left + 45, 305), "lightblue", "black", 3)
    pen.rectangle((490, 270, 515, 390), "saddlebrown")
    pen.ellipse((435, 160, 570, 295), "darkgreen")
    image.paste((seed % 256, seed // 256 % 256, 0), (0, 476, 4, 480))
    return image


def fresh_picture(source: str | None, stem: Path) -> Path:
    pixels = open_media(source).pixels() if source else np.array(draw())  # type: ignore[union-attr]
    (veiled,) = _veiled([pixels])
    Image.fromarray(veiled).save(path := stem.with_suffix(".jpg"), quality=90)
    return path


def fresh_video(source: str | None, stem: Path) -> Path:
    """Encoded anew, since under new headers alone its frames would still be in the caches."""
    path = stem.with_suffix(".mp4")
    if source is None:
        write_mp4(path, _veiled(_drawn_frames()), _FRAMES_PER_S, _DRAWN_SIZE, preset="veryfast")
        return path
    video = open_media(source)
    assert video.kind == "video"
    size = video.width, video.height
    times_s = np.arange(0, video.duration_s, 1 / _FRAMES_PER_S).tolist()
    frames = _veiled(video.stream(times_s, *size))
    write_mp4(path, frames, _FRAMES_PER_S, size, video.waveform, preset="veryfast")
    return path


def _veiled(frames: Iterable[Frames]) -> Iterator[Frames]:
    shape = _NOISE_CELLS, _NOISE_CELLS, 3
    noise = np.random.default_rng().integers(_NOISE_LEVELS, size=shape, dtype=np.uint8)
    for frame in frames:
        if noise.shape != frame.shape:
            smooth = Image.Resampling.BILINEAR  # bicubic overshoots, and white would wrap to black
            noise = np.asarray(Image.fromarray(noise).resize(frame.shape[1::-1], smooth))
        yield np.minimum(frame, 256 - _NOISE_LEVELS) + noise


def _drawn_frames() -> Iterator[Frames]:
    """Pans, so that the index keeps frames all along. Only the middle one has the true colours."""
    num_shots = _DRAWN_S // _SHOT_S
    for shot in range(num_shots):
        pixels = np.asarray(draw(shot).resize(_DRAWN_SIZE))
        if shot != num_shots // 2:
            pixels = np.roll(pixels, 1 + shot % 2, axis=2)
        for offset_px in range(_SHOT_S * _FRAMES_PER_S):
            yield np.roll(pixels, offset_px, axis=1)
