"""Animated GIF, PNG, WebP and AVIF as videos. Through Pillow, as FFmpeg cannot play WebP."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageSequence

from magus_runtime.concurrency import check_cancelled
from magus_runtime.media import files
from magus_runtime.media.clips import Frames, Samples, checked_rate, frames_from_stream
from magus_runtime.media.files import MediaPath, cut_off, unreadable
from magus_runtime.media.picture import as_displayed, open_image

_MAX_TOTAL_PIXELS = 2 * 10**9  # the delays are known only once every frame is decoded
_NO_DELAY_MS, _DEFAULT_DELAY_MS = 10, 100  # browsers play the first, or less, as the second


class Animation:
    kind: Literal["video"] = "video"
    has_audio = False
    backend = "pillow cpu"
    cues = ()
    frames_per_s = 50  # to play it at; browsers show no shorter delay

    def __init__(self, path: MediaPath, image: Image.Image) -> None:
        self._path = Path(path).absolute()
        if image.width * image.height > files.MAX_FRAME_PIXELS:
            raise unreadable(path, files.FRAMES_TOO_LARGE)
        if image.width * image.height * getattr(image, "n_frames", 1) > _MAX_TOTAL_PIXELS:
            raise unreadable(path, "the animation has too many pixels in all; convert it to MP4")
        self.width, self.height = as_displayed(image.copy()).size
        delays_ms, is_whole = [], True
        try:
            for frame in ImageSequence.Iterator(image):
                check_cancelled()
                frame.load()
                delay_ms = frame.info.get("duration", 0)
                delays_ms.append(delay_ms if delay_ms > _NO_DELAY_MS else _DEFAULT_DELAY_MS)
        except (OSError, SyntaxError):  # Pillow's word for a broken PNG chunk
            is_whole = False
        self._ends_s = np.cumsum(delays_ms) / 1000
        self.duration_s = float(self._ends_s[-1])
        if self.duration_s > files.MAX_DURATION_S:
            raise unreadable(path, files.TOO_LONG)
        self.warnings = [] if is_whole else [cut_off(path, self.duration_s)]

    def frames_at(self, times_s: Sequence[float], max_pixels: float = math.inf) -> Frames:
        return frames_from_stream(self, times_s, max_pixels)

    def stream(self, times_s: Sequence[float], width: int, height: int) -> Iterator[Frames]:
        with open_image(self._path) as image:
            if image is None:
                raise unreadable(self._path, files.CHANGED)
            for index in np.searchsorted(self._ends_s[:-1], times_s, side="right").tolist():
                check_cancelled()
                image.seek(index)
                yield np.array(as_displayed(image.copy()).resize((width, height)))

    def waveform(self, sample_rate: int, max_s: float = math.inf) -> Samples:
        checked_rate(sample_rate)
        return np.zeros(0, np.float32)
