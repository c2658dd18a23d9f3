"""A time range of a recording as a file that any player opens.

It is encoded anew. Copied packets would start only at a keyframe, in whatever codec the file has.
"""

import heapq
import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import zip_longest
from operator import itemgetter
from pathlib import Path
from typing import Any

import av
import numpy as np

from magus_runtime.media.animation import Animation
from magus_runtime.media.clips import Samples
from magus_runtime.media.recording import SoundFile, VideoFile
from magus_runtime.media.saving import AAC_RATE_HZ, as_video_frame, h264_stream, open_mp4, publish

_X264_OPTIONS = {"crf": "20", "preset": "veryfast"}
_MIN_FRAMES_PER_S = 10  # slower frames are repeated, since an excerpt ends with a whole frame

_Packets = Iterator[tuple[float, list[av.Packet]]]  # each list with its time in the excerpt


def save_excerpt(
    source: Animation | SoundFile | VideoFile, start_s: float, end_s: float, folder: Path, stem: str
) -> Path:
    """An upright MP4, or an M4A of a sound. It replaces no file, and holds a second at a time."""

    def write(path: Path) -> None:
        with open_mp4(path) as container:
            tracks = []
            if not isinstance(source, SoundFile):
                repeats = math.ceil(_MIN_FRAMES_PER_S / source.frames_per_s)
                rate = Fraction(repeats * source.frames_per_s).limit_denominator(1001)
                stream = h264_stream(container, rate, (source.width, source.height), _X264_OPTIONS)
                tracks.append(_frames(source, stream, rate, start_s, end_s))
            if not isinstance(source, Animation) and source.has_audio:
                sound = container.add_stream("aac", AAC_RATE_HZ, layout="stereo")
                tracks.append(_sound(source, sound, start_s, end_s))
            for _, packets in heapq.merge(*tracks, key=itemgetter(0)):
                container.mux(packets)

    return publish(write, folder, stem, ".m4a" if isinstance(source, SoundFile) else ".mp4")


def _frames(
    source: Animation | VideoFile, stream: Any, rate: Fraction, start_s: float, end_s: float
) -> _Packets:
    offsets_s = np.arange(max(1, round((end_s - start_s) * rate))) / float(rate)
    frames = source.stream((start_s + offsets_s).tolist(), source.width, source.height)
    for offset_s, pixels in zip(offsets_s, frames, strict=True):
        yield offset_s, stream.encode(as_video_frame(pixels))
    yield math.inf, stream.encode(None)


def _sound(source: SoundFile | VideoFile, stream: Any, start_s: float, end_s: float) -> _Packets:
    """All the tracks that are heard, since each microphone may have its own."""
    num_samples = max(1, round((end_s - start_s) * AAC_RATE_HZ))
    tracks = [
        _seconds(source.stereo_blocks(start_s, AAC_RATE_HZ, track))
        for track in range(source.num_sound_tracks)
    ]
    seconds = zip_longest(*tracks, fillvalue=np.zeros((1, 2), np.float32))
    for first in range(0, num_samples, AAC_RATE_HZ):
        mixed = np.zeros((AAC_RATE_HZ, 2), np.float32)
        for second in next(seconds, ()):
            mixed += second
        samples = np.nan_to_num(mixed[: num_samples - first]).clip(-1, 1)
        frame = av.AudioFrame.from_ndarray(samples.T.copy(), "fltp", "stereo")
        frame.sample_rate, frame.pts = AAC_RATE_HZ, first
        yield first / AAC_RATE_HZ, stream.encode(frame)
    yield math.inf, stream.encode(None)


def _seconds(blocks: Iterator[Samples]) -> Iterator[Samples]:
    """The last is filled up with silence."""
    held = np.zeros((0, 2), np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) >= AAC_RATE_HZ:
            yield held[:AAC_RATE_HZ]
            held = held[AAC_RATE_HZ:]
    yield np.pad(held, ((0, AAC_RATE_HZ - len(held)), (0, 0)))
