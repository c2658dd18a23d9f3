"""Pictures, arrays and bytes as the content of a file, which is how all media enters."""

import io
import wave
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from magus_engines.errors import first_line
from magus_runtime.media import MediaError, Picture
from magus_runtime.media.files import MAX_PIXELS, TOO_LARGE
from magus_runtime.media.picture import as_displayed

Array = NDArray[Any] | torch.Tensor

_CHANNELS = (1, 3, 4)
_MIN_RATE_HZ, _MAX_RATE_HZ = 1000, 768_000
_MAX_SOUND_CHANNELS = 8
_AS_SOUND = "give a sound as the tuple (samples, rate_hz)"


def is_sound(media: object) -> bool:
    """Samples and their rate, in either order, as libraries differ."""
    if not (isinstance(media, tuple) and len(media) == 2):
        return False
    return any(isinstance(a, Integral) and _is_array(b) for a, b in (media, media[::-1]))


def content_of(media: Any) -> bytes:
    """A copy, so that the caller may go on changing the original."""
    if isinstance(media, bytes | bytearray | memoryview):
        return bytes(media)
    if hasattr(media, "read"):
        return _whole(media)
    if is_sound(media):
        rate_hz, samples = sorted(media, key=_is_array)
        return _wav(_as_numpy(samples), int(rate_hz))
    if isinstance(media, Picture):
        media = media.pixels()
    if _is_array(media):
        media = Image.fromarray(_pixels(_as_numpy(media)))
    if not isinstance(media, Image.Image):
        raise _refused(type(media).__name__, "give a path, bytes, a PIL image or an array")
    _displayed(media).save(file := io.BytesIO(), "BMP")  # PNG would take longer than a GPU's answer
    return file.getvalue()


def _refused(what: str, remedy: str) -> MediaError:
    return MediaError(f"media cannot be {what}; {remedy}")


def _whole(file: Any) -> bytes:
    """From its start, since writing it, or an earlier question, has left it at its end."""
    if isinstance(file, io.TextIOBase):
        raise _refused("a file that is open as text", "open it with 'rb', or give its path")
    try:
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        return file.read()
    except (OSError, ValueError) as error:
        raise _refused(f"an unreadable file ({first_line(error)})", "open it with 'rb'") from None


def _is_array(media: object) -> bool:
    return isinstance(media, np.ndarray | torch.Tensor)


def _as_numpy(array: Array) -> NDArray[Any]:
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    if array.dtype.kind not in "biuf" or not array.size:
        raise _refused(f"an array of {array.dtype} and shape {array.shape}", "give it numbers")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise _refused("an array with NaN or infinity", "replace those values")
    return array


def _displayed(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        remedy = TOO_LARGE if all(image.size) else "it is empty"
        raise _refused(f"an image of {image.width} by {image.height} pixels", remedy)
    try:
        upright = ImageOps.exif_transpose(image)  # a copy, which `as_displayed` may change
    except Exception as error:  # Pillow decodes only now, and each decoder fails in its own way
        raise _refused(f"a damaged or closed image ({first_line(error)})", "open it anew") from None
    if upright.mode in ("I", "F"):
        return Image.fromarray(_as_bytes(_as_numpy(np.asarray(upright))))
    if upright.mode in ("La", "RGBa"):  # premultiplied
        upright = upright.convert(upright.mode.upper())
    return as_displayed(upright)


def _pixels(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Channels last, and none for grey."""
    what = f"an array of shape {array.shape}"
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 4:
        raise _refused(what, "give pictures as a list, and a video as a file or its bytes")
    if array.ndim == 1 or (array.ndim == 2 and min(array.shape) <= 2):
        raise _refused(what, _AS_SOUND)
    if array.ndim == 3:
        is_first, is_last = array.shape[0] in _CHANNELS, array.shape[2] in _CHANNELS
        if is_first == is_last:
            cause = (
                "either end could be the channels" if is_first else "it has no 1, 3 or 4 channels"
            )
            raise _refused(what, f"{cause}, so give a PIL image")
        array = np.moveaxis(array, 0, 2) if is_first else array
        array = array[..., 0] if array.shape[2] == 1 else array
    elif array.ndim != 2:
        raise _refused(what, "give (height, width, channels) or (channels, height, width)")
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise _refused(what, TOO_LARGE)
    return _as_bytes(array)


def _as_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    if values.dtype == np.uint8:
        return values
    least, most = float(values.min()), float(values.max())
    if values.dtype.kind in "bf" and 0 <= least <= most <= 1:
        return np.rint(values.astype(np.float32) * 255).astype(np.uint8)
    if least >= 0 and 1 < most <= 255 and (values == (whole := values.astype(np.uint8))).all():
        return whole
    raise _refused(
        f"{values.dtype} pixels from {least:g} to {most:g}",
        "their range is ambiguous, so give uint8, or floats from 0 to 1, without normalisation",
    )


def _wav(samples: NDArray[Any], rate_hz: int) -> bytes:
    if not _MIN_RATE_HZ <= rate_hz <= _MAX_RATE_HZ:
        raise _refused(f"a sound of {rate_hz} Hz", "give its samples a second, such as 16000")
    has_channels = samples.ndim == 2 and min(samples.shape) <= _MAX_SOUND_CHANNELS
    if not (samples.ndim == 1 or has_channels) or samples.dtype.kind not in "if":
        what = f"a sound of {samples.dtype} and shape {samples.shape}"
        raise _refused(what, "give floats or signed integers, in one channel or a few")
    full_scale = 2**15 if samples.dtype == np.int16 else 1
    mono = samples.astype(np.float32)
    mono = mono.mean(int(np.argmin(mono.shape))) if has_channels else mono
    mono *= (2**15 - 1) / max(full_scale, np.abs(mono).max())  # what is louder is not clipped
    with wave.open(file := io.BytesIO(), "wb") as wav:
        wav.setparams((1, 2, rate_hz, 0, "NONE", ""))
        wav.writeframes(np.rint(mono).astype(np.int16).tobytes())
    return file.getvalue()
