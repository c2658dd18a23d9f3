"""Decoded sound of any layout and rate becomes one or two channels at one rate."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby

import av
import numpy as np
from numpy.typing import NDArray

_BLOCK_S = 10  # the channels' weights hold for this long
_MIN_GAP_S = 0.2  # anything shorter is taken for jitter in the timestamps
_IDLE_POWER = 1e-4  # of the loudest channel's
_OPPOSED_CORRELATION = -0.7


def mono_blocks(
    frames: Iterable[av.AudioFrame], origin_s: float, rate: int
) -> Iterator[NDArray[np.float32]]:
    return map(_mixed, blocks_of(frames, origin_s, rate))


def blocks_of(
    frames: Iterable[av.AudioFrame], origin_s: float, rate: int, layout: str | None = None
) -> Iterator[NDArray[np.float32]]:
    """(samples, channels) from `origin_s` on, with silence wherever the track has nothing."""
    num_channels = av.AudioLayout(layout or "mono").nb_channels
    run_start_s = due_s = origin_s

    def run_of(frame: av.AudioFrame) -> tuple[float, str, str, int]:
        nonlocal run_start_s, due_s
        if frame.time is not None and frame.time > due_s + _MIN_GAP_S:
            run_start_s = due_s = frame.time
        due_s += frame.samples / frame.sample_rate
        return run_start_s, frame.format.name, frame.layout.name, frame.sample_rate

    num_samples = 0
    for (start_s, *_), run in groupby(frames, run_of):
        while (missing := round((start_s - origin_s) * rate) - num_samples) > 0:
            num_samples += (length := min(missing, _BLOCK_S * rate))
            yield np.zeros((length, num_channels), np.float32)
        resampler = av.AudioResampler("flt", layout, rate, frame_size=_BLOCK_S * rate)
        for frame in chain(run, [None]):
            for resampled in resampler.resample(frame):
                num_samples += resampled.samples
                yield np.asarray(resampled.to_ndarray(), np.float32).reshape(resampled.samples, -1)


def resampled(samples: NDArray[np.float32], from_hz: int, to_hz: int) -> NDArray[np.float32]:
    # Followed by silence, because the resampler gives nothing for less than its filter's length.
    frame = av.AudioFrame.from_ndarray(np.pad(samples, (0, from_hz // 10))[None], "flt", "mono")
    frame.sample_rate = from_hz
    mono = np.concatenate([np.zeros(0, np.float32), *mono_blocks([frame], 0, to_hz)])
    return mono[: round(len(samples) * to_hz / from_hz)]


def _mixed(channels: np.ndarray) -> NDArray[np.float32]:
    """The mean of (samples, channels), but idle ones do not dilute it, nor opposed ones cancel."""
    channels = np.nan_to_num(channels).clip(-1, 1)
    products = channels.T @ channels
    powers = products.diagonal()
    loudest = powers.argmax()
    is_opposed = products[loudest] < _OPPOSED_CORRELATION * np.sqrt(powers * powers[loudest])
    is_active = powers >= _IDLE_POWER * powers[loudest]
    weights = np.where(is_opposed, -1, 1) * is_active / is_active.sum()
    return channels @ weights.astype(np.float32)
