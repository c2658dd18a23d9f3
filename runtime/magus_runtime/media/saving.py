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

import numpy as np
from PIL import Image

from magus_engines.errors import InputError, first_line
from magus_runtime.media.clips import Frames, Samples, Sound, Video
from magus_runtime.media.picture import Picture

_SUFFIXES = {"image": ".png", "video": ".mp4", "audio": ".wav"}
MIME_TYPES = {"image": "image/png", "video": "video/mp4", "audio": "audio/wav"}
_AAC_RATE_HZ = 48_000
_BT709, _LIMITED_RANGE = 1, 1  # as FFmpeg numbers them


def save_media(source: Picture | Video | Sound, folder: Path, stem: str) -> Path:
    """As the first free of `stem.png`, `stem-2.png` and so on. A file appears only when whole."""
    if not stem or "/" in stem or "\0" in stem:
        raise InputError(f"{stem!r} cannot name a file; give a name without a folder")
    partial = folder / f".{secrets.token_hex(8)}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            _write(source, partial)
            names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
            paths = (folder / f"{name}{_SUFFIXES[source.kind]}" for name in names)
            return next(path for path in paths if _publish(partial, path))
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


def _publish(partial: Path, path: Path) -> bool:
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

    with av.open(f"file:{path}", "w", "mp4", options={"movflags": "+faststart"}) as container:
        rate = Fraction(frames_per_s).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, x264_options)
        # Colour is stored for 2 by 2 pixels, so an odd side repeats its last row or column.
        width, height = size
        padding = (0, height % 2), (0, width % 2), (0, 0)
        stream.height, stream.width = height + height % 2, width + width % 2
        stream.pix_fmt = "yuv420p"
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE
        if waveform and len(samples := waveform(_AAC_RATE_HZ)):
            track = container.add_stream("aac", _AAC_RATE_HZ, layout="mono")
            sound = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            sound.sample_rate, sound.pts = _AAC_RATE_HZ, 0
            container.mux([*track.encode(sound), *track.encode(None)])
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.pad(pixels, padding, "edge"), "rgb24").reformat(
                format="yuv420p", dst_colorspace="ITU709", dst_color_range=_LIMITED_RANGE
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
