"""Where in a sound someone speaks, however softly: levelling, and Silero's voice detection."""

from collections.abc import Iterable, Iterator
from functools import cache
from importlib.resources import files
from itertools import chain, pairwise
from types import ModuleType
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from magus_runtime.concurrency import check_cancelled
from magus_runtime.media.clips import Samples

RATE_HZ = 16_000
SILENCE = 1e-4  # -80 dB, which is three steps of a 16-bit sample

_WINDOW = 30 * RATE_HZ  # what Whisper takes at once
_STRETCH = 4 * _WINDOW  # what is searched for voices at once
_BREAK = 5 * RATE_HZ  # ends a window, since Whisper tends to stop at a pause this long
_FRAME, _CONTEXT = 512, 64  # of the detector
_TICK, _REACH_TICKS = RATE_HZ // 10, 5  # the gain follows the loudest tick within reach
_PEAK = 0.5
# The detector takes singing, and speech deep in noise, for no voice. Whisper judges what is left,
# if that is this long and loud.
_MIN_UNVOICED, _MIN_UNVOICED_RMS = 8 * RATE_HZ, 0.01

SampleRange = tuple[int, int]  # in samples


class SpeechWindow(NamedTuple):
    start_s: float
    samples: Samples  # levelled
    voiced: list[SampleRange]  # within it

    def cut(self, start: int, stop: int) -> "SpeechWindow":
        inside = ((max(a, start) - start, min(b, stop) - start) for a, b in self.voiced)
        voiced = [(a, b) for a, b in inside if a < b]
        return SpeechWindow(self.start_s + start / RATE_HZ, self.samples[start:stop], voiced)


def windows(blocks: Iterable[Samples]) -> Iterator[SpeechWindow]:
    """What Whisper should hear, 30 s at most at a time. How the blocks are cut does not matter."""
    held, num_passed = np.zeros(0, np.float32), 0
    for block in chain(blocks, [None]):
        held = held if block is None else np.concatenate([held, block])
        while len(held) > (0 if block is None else _STRETCH):
            check_cancelled()
            sound = held[:_STRETCH]
            levelled = level(sound)
            groups = _grouped(_voiced(levelled)) if np.abs(sound).max() >= SILENCE else []
            length = len(sound)
            if len(held) > _STRETCH:  # a voice may go on past the end, so the end is seen again
                is_open = groups and groups[-1][-1][1] > length - _BREAK
                length = groups.pop()[0][0] if is_open else length - _BREAK
            for (start, stop), voiced in _with_unvoiced(groups, sound[:length]):
                inside = [(a - start, b - start) for a, b in voiced]
                yield SpeechWindow((num_passed + start) / RATE_HZ, levelled[start:stop], inside)
            held, num_passed = held[length:], num_passed + length


def level(sound: Samples) -> Samples:
    """Automatic gain, so that a soft voice after a loud one is as loud."""
    peaks = np.maximum.reduceat(np.abs(sound), np.arange(0, len(sound), _TICK))

    def nearby(values: np.ndarray, reach: int) -> np.ndarray:
        return sliding_window_view(np.pad(values, reach, "edge"), 2 * reach + 1)

    envelope = nearby(nearby(peaks, _REACH_TICKS).max(axis=1), _REACH_TICKS - 1).mean(axis=1)
    middles = (np.arange(len(peaks)) + 0.5) * _TICK
    envelope = np.interp(np.arange(len(sound)), middles, envelope.clip(SILENCE))
    return (sound * (_PEAK / envelope)).astype(np.float32)


@torch.inference_mode()
def voice_probabilities(sound: Samples) -> Tensor:
    """For each frame. Silero's own module takes one frame a call, and ten times as long."""
    weights = _weights()
    padded = F.pad(torch.from_numpy(sound), (_CONTEXT, -len(sound) % _FRAME))
    frames = F.pad(padded.unfold(0, _CONTEXT + _FRAME, _FRAME)[:, None], (0, _CONTEXT), "reflect")
    x = torch.hypot(*F.conv1d(frames, weights["stft_conv.weight"], stride=128).chunk(2, dim=1))
    for number, stride in enumerate((1, 2, 2, 1), 1):
        weight, bias = weights[f"conv{number}.weight"], weights[f"conv{number}.bias"]
        x = F.conv1d(x, weight, bias, stride, padding=1).relu()
    lstm = [weights[f"lstm_cell.{kind}_{of}"] for kind in ("weight", "bias") for of in ("ih", "hh")]
    state = [x.new_zeros(1, 1, x.shape[1])] * 2
    x, *_ = torch.lstm(x.mT, state, lstm, True, 1, 0.0, False, False, False)
    x = F.conv1d(x.mT.relu(), weights["final_conv.weight"], weights["final_conv.bias"])
    return x.flatten().sigmoid()


def _voiced(sound: Samples) -> list[SampleRange]:
    spans = _silero().get_speech_timestamps_from_probs(
        voice_probabilities(sound).tolist(),
        audio_length_samples=len(sound),
        threshold=0.4,
        min_speech_duration_ms=150,
        max_speech_duration_s=_WINDOW / RATE_HZ,
        min_silence_duration_ms=300,
        speech_pad_ms=250,
    )
    return [(span["start"], span["end"]) for span in spans]


def _grouped(spans: list[SampleRange]) -> list[list[SampleRange]]:
    groups: list[list[SampleRange]] = []
    for start, stop in spans:
        if groups and start - groups[-1][-1][1] < _BREAK and stop - groups[-1][0][0] <= _WINDOW:
            groups[-1].append((start, stop))
        else:
            groups.append([(start, stop)])
    return groups


def _with_unvoiced(
    groups: list[list[SampleRange]], sound: Samples
) -> list[tuple[SampleRange, list[SampleRange]]]:
    found = [((group[0][0], group[-1][1]), group) for group in groups]
    edges = [0, *(edge for span, _ in found for edge in span), len(sound)]
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        if stop - start >= _MIN_UNVOICED:
            cuts = np.linspace(start, stop, -(-(stop - start) // _WINDOW) + 1).astype(int).tolist()
            loud = ((a, b) for a, b in pairwise(cuts) if sound[a:b].std() >= _MIN_UNVOICED_RMS)
            found += [(span, []) for span in loud]
    return sorted(found)


@cache
def _silero() -> ModuleType:
    num_threads = torch.get_num_threads()
    import silero_vad

    torch.set_num_threads(num_threads)  # the import has set it to 1
    return silero_vad


@cache
def _weights() -> dict[str, Tensor]:
    return safetensors.torch.load(
        (files(_silero()) / "data/silero_vad_16k.safetensors").read_bytes()
    )
