"""Whisper's log-mel spectrogram."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_TOP_HZ = 8000
_RANGE_DECADES = 8  # anything quieter than the peak by more than this is raised to that
# Slaney's mel scale is linear up to a knee, and logarithmic above it.
_KNEE_HZ, _KNEE_MEL, _MELS_PER_NEPER = 1000, 15, 27 / math.log(6.4)


class LogMel:
    def __init__(self, bins: int, rate_hz: int, window_samples: int, hop_samples: int) -> None:
        self.rate_hz, self.hop_samples = rate_hz, hop_samples
        self._window = torch.hann_window(window_samples)

        top_mel = _KNEE_MEL + _MELS_PER_NEPER * math.log(_TOP_HZ / _KNEE_HZ)
        mels = torch.linspace(0, top_mel, bins + 2, dtype=torch.float64)[:, None]
        above_knee = ((mels - _KNEE_MEL) / _MELS_PER_NEPER).exp()
        edges_hz = _KNEE_HZ * torch.where(mels < _KNEE_MEL, mels / _KNEE_MEL, above_knee)
        low, peak, high = edges_hz[:-2], edges_hz[1:-1], edges_hz[2:]
        hz = torch.fft.rfftfreq(window_samples, 1 / rate_hz, dtype=torch.float64)
        triangles = torch.minimum((hz - low) / (peak - low), (high - hz) / (high - peak))
        self._filters = (triangles.clamp_min(0) * 2 / (high - low)).float()  # of equal area

    def num_frames(self, num_samples: int) -> int:
        return -(-num_samples // self.hop_samples)

    def __call__(self, samples: Tensor) -> Tensor:
        """(bins, frames)"""
        size = len(self._window)
        padded = F.pad(samples, (0, size))  # silence follows, not a reflection
        spectrum = padded.stft(size, self.hop_samples, window=self._window, return_complex=True)
        decades = (self._filters @ spectrum.abs().square()).clamp_min(1e-10).log10()
        decades = decades.clamp_min(decades.max() - _RANGE_DECADES)
        return (decades[:, : self.num_frames(len(samples))] + 4) / 4
