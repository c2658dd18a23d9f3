"""Writing PNG, MP4 and WAV files that ordinary players open."""

import base64
import errno
import os
import secrets
import wave
from collections.abc import Callable, Iterable
from fractions import Fraction
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from magus_engines.errors import InputError, first_line
from magus_runtime.media.clips import Frames, Samples, Sound, Video
from magus_runtime.media.picture import Picture

_SUFFIXES = {"image": ".png", "video": ".mp4", "audio": ".wav"}
MIME_TYPES = {"image": "image/png", "video": "video/mp4", "audio": "audio/wav"}
AAC_RATE_HZ = 48_000
_BT709, _LIMITED_RANGE = 1, 1  # as FFmpeg numbers them


def save_media(source: Picture | Video | Sound, folder: Path, stem: str) -> Path:
    return publish(lambda path: _write(source, path), folder, stem, _SUFFIXES[source.kind])


def publish(write: Callable[[Path], object], folder: Path, stem: str, suffix: str) -> Path:
    """As the first free of `stem.png`, `stem-2.png` and so on. A file appears only when whole."""
    if not stem or "/" in stem or "\0" in stem:
        raise InputError(f"{stem!r} cannot name a file; give a name without a folder")
    partial = folder / f".{secrets.token_hex(8)}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            write(partial)
            names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
            paths = (folder / f"{name}{suffix}" for name in names)
            return next(path for path in paths if _take_name(partial, path))
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write to {str(folder)!r}: {error.strerror or first_line(error)}; "
            "name a folder that you may write to and that has room"
        ) from error


def data_url(source: Picture | Video | Sound, max_side_px: int | None = None) -> str:
    """Of what `save_media` writes. Only a picture is scaled."""
    if isinstance(source, Picture) and max_side_px:
        (image := Image.fromarray(source.pixels())).thumbnail((max_side_px, max_side_px))
        source = Picture(image)
    with TemporaryDirectory() as folder:  # moving an MP4's index to the front takes a real file
        content = save_media(source, Path(folder), "media").read_bytes()
    return f"data:{MIME_TYPES[source.kind]};base64,{base64.b64encode(content).decode()}"


def _take_name(partial: Path, path: Path) -> bool:
    """False if the name is taken. A rename alone would replace what is there."""
    try:
        try:
            os.link(partial, path)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            path.touch(exist_ok=False)  # FAT and some network drives have no links
            try:
                partial.replace(path)
            finally:
                if partial.exists():
                    path.unlink()
    except FileExistsError:
        return False
    return True


def _write(source: Picture | Video | Sound, path: Path) -> None:
    if isinstance(source, Picture):
        Image.fromarray(source.pixels()).save(path, "PNG")
    elif isinstance(source, Video):
        size = source.width, source.height
        write_mp4(path, source.frames, source.frames_per_s, size, source.waveform, crf="18")
    else:
        with path.open("wb") as file, wave.open(file, "wb") as wav:
            wav.setparams((1, 2, source.rate_hz, 0, "NONE", ""))
            wav.writeframes(np.rint(source.waveform(source.rate_hz) * 32767).astype(np.int16).data)


def write_mp4(
    path: Path,
    frames: Iterable[Frames],
    frames_per_s: float,
    size: tuple[int, int],
    waveform: Callable[[int], Samples] | None = None,
    **x264_options: str,
) -> None:
    import av

    with open_mp4(path) as container:
        rate = Fraction(frames_per_s).limit_denominator(1001)
        stream = h264_stream(container, rate, size, x264_options)
        if waveform and len(samples := waveform(AAC_RATE_HZ)):
            track = container.add_stream("aac", AAC_RATE_HZ, layout="mono")
            sound = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            sound.sample_rate, sound.pts = AAC_RATE_HZ, 0
            container.mux([*track.encode(sound), *track.encode(None)])
        for pixels in frames:
            container.mux(stream.encode(as_video_frame(pixels)))
        container.mux(stream.encode(None))


def open_mp4(path: Path) -> Any:
    import av

    return av.open(f"file:{path}", "w", "mp4", options={"movflags": "+faststart"})


def h264_stream(
    container: Any, rate: Fraction, size: tuple[int, int], x264_options: dict[str, str]
) -> Any:
    """It takes what `as_video_frame` gives."""
    stream = container.add_stream("libx264", rate, x264_options)
    stream.width, stream.height = (side + side % 2 for side in size)
    stream.pix_fmt = "yuv420p"
    codec = stream.codec_context
    codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
    codec.color_range = _LIMITED_RANGE
    return stream


def as_video_frame(pixels: Frames) -> Any:
    """Colour is stored for 2 by 2 pixels, so an odd side repeats its last row or column."""
    import av

    even = np.pad(pixels, [(0, len(pixels) % 2), (0, pixels.shape[1] % 2), (0, 0)], "edge")
    return av.VideoFrame.from_ndarray(even, "rgb24").reformat(
        format="yuv420p", dst_colorspace="ITU709", dst_color_range=_LIMITED_RANGE
    )
