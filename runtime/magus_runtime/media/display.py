"""A decoded frame as a player shows it: upright, with square pixels, in sRGB."""

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from magus_runtime.media.clips import Frames

# Code points of ITU-T H.273.
_BT709, _UNSPECIFIED, _PQ, _HLG = 1, 2, 16, 18
_TO_BT709 = {  # primaries -> the matrix for linear light
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}
_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000  # ITU-R BT.2408
_KNEE = 0.75  # of white; brighter light is compressed into what is left
_GAMMA = 2.2

# Whether rows and columns swap, and then the direction of x and of y. Covers mirroring.
Orientation = tuple[bool, int, int]


def _to_ycbcr(red: float, blue: float) -> NDArray:
    luma = np.array([red, 1 - red - blue, blue])
    return np.array([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])


_BT601_AS_BT709 = np.float32(np.linalg.inv(_to_ycbcr(0.2126, 0.0722)) @ _to_ycbcr(0.299, 0.114))


def displayed_size(frame: av.VideoFrame, pixel_aspect: float) -> tuple[int, int]:
    width, height = max(1, round(frame.width * pixel_aspect)), frame.height
    return (height, width) if orientation(frame)[0] else (width, height)


def as_displayed(frame: av.VideoFrame, width: int, height: int, scaler: VideoReformatter) -> Frames:
    """(height, width, 3), whatever size the frame has."""
    turn, is_mapped = orientation(frame), needs_mapping(frame)
    has_alpha = any(component.is_alpha for component in frame.format.components)
    scaled = scaler.reformat(
        frame,
        *((height, width) if turn[0] else (width, height)),
        format="rgb48le" if is_mapped else "rgba" if has_alpha else "rgb24",
        src_colorspace=_BT709 if _is_bt709(frame) else None,
        interpolation="AREA" if 2 * width * height < frame.width * frame.height else "BICUBIC",
    )
    pixels: NDArray = scaled.to_ndarray()
    if is_mapped:
        pixels = _to_srgb(pixels, frame.color_trc, frame.color_primaries)
    elif has_alpha:
        pixels = 255 - (255 - pixels[..., :3]) * (pixels[..., 3:] / np.float32(255))
    return upright(pixels, turn)


def upright(pixels: NDArray, turn: Orientation) -> Frames:
    is_transposed, step_x, step_y = turn
    pixels = pixels.swapaxes(0, 1) if is_transposed else pixels
    return pixels[::step_y, ::step_x].astype(np.uint8, copy=False)


def needs_mapping(frame: av.VideoFrame) -> bool:
    return frame.color_trc in (_PQ, _HLG) or frame.color_primaries in _TO_BT709


def from_bt601(pixels: Frames, like: av.VideoFrame) -> NDArray:
    """Corrects the RGB from a decoder that takes every video for BT.601."""
    return np.rint(pixels @ _BT601_AS_BT709.T).clip(0, 255) if _is_bt709(like) else pixels


def _is_bt709(frame: av.VideoFrame) -> bool:
    is_hd = frame.width >= 1280 or frame.height > 576  # what players go by if a video does not say
    return frame.colorspace == _BT709 or (is_hd and frame.colorspace == _UNSPECIFIED)


def orientation(frame: av.VideoFrame) -> Orientation:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, 1, 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    is_transposed = abs(b) > abs(a)
    x, y = (c, b) if is_transposed else (a, d)
    return is_transposed, -1 if x < 0 else 1, -1 if y < 0 else 1


def _to_srgb(codes: NDArray, transfer: int, primaries: int) -> NDArray:
    """From 16-bit RGB. Light is counted in units of diffuse white."""
    light = _light(np.linspace(0, 1, 2**16), transfer).astype(np.float32)[codes]
    if transfer == _HLG:  # it encodes the scene, which a display shows with more contrast
        luminance = light @ np.array([0.2627, 0.678, 0.0593], np.float32)
        light *= luminance[..., None] ** 0.2 * (_HLG_PEAK_NITS / _WHITE_NITS)
    if primaries in _TO_BT709:
        light = light @ np.array(_TO_BT709[primaries], np.float32).T
    if transfer in (_PQ, _HLG):  # all three channels alike, which keeps the hue
        peak = np.maximum(light.max(-1, keepdims=True), _KNEE)
        light *= (_KNEE + (1 - _KNEE) * np.tanh((peak - _KNEE) / (1 - _KNEE))) / peak
    return np.rint(255 * light.clip(0, 1) ** (1 / _GAMMA))


def _light(signal: NDArray, transfer: int) -> NDArray:
    """The curves of ITU-R BT.2100."""
    if transfer == _PQ:
        root = signal ** (32 / 2523)
        ratio = (root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)
        return ratio ** (8192 / 1305) * 10_000 / _WHITE_NITS
    if transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright)
    return signal**_GAMMA
