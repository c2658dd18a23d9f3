"""Qwen2.5-Omni: images, sounds and videos become pieces, tokens and M-RoPE positions.

A position is (time, row, column). Sound, like text, has one number on all three axes.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from magus_engines.errors import InputError
from magus_engines.layers.step import Indices
from magus_engines.models.qwen2_5_omni import QwenOmni
from magus_engines.models.qwen2_5_omni.audio import num_audio_tokens, pad_chunks
from magus_engines.models.qwen2_5_omni.vision import patch_layout
from magus_engines.models.registry import Checkpoint
from magus_engines.placement import Placement
from magus_engines.utils.transfer import to_device
from magus_runtime.media import Picture
from magus_runtime.media.clips import Sound, Video
from magus_runtime.media.layout import grid
from magus_runtime.multimodal.pieces import Media, Piece, Span
from magus_runtime.multimodal.processors.base import Source, normalise, resize, stock_settings
from magus_runtime.multimodal.processors.mel import LogMel

# The range into which the stock processor scales a video's frames.
_MIN_FRAME_TOKENS, _MAX_FRAME_TOKENS = 128, 768
_TILE_OVERLAP = 0.1


class _Track(NamedTuple):
    """The pieces of one kind, in order of time."""

    token: int
    pieces: list[Piece]
    positions: Indices  # (3, the tokens of all its pieces)


class OmniProcessor:
    def __init__(
        self, checkpoint: Checkpoint, config: QwenOmni, _: object, image_tokens: int
    ) -> None:
        self._config = config
        self._token_px = config.vision.patch_px * config.vision.merge
        self._settings = images = stock_settings(checkpoint, "image_processor")
        min_pixels = images.get("min_pixels") or images["size"]["shortest_edge"]
        max_pixels = images.get("max_pixels") or images["size"]["longest_edge"]
        self._min_image_tokens = max(1, min_pixels // self._token_px**2)
        self._image_tokens = min(image_tokens, max(1, max_pixels // self._token_px**2))
        sounds = stock_settings(checkpoint, "feature_extractor")
        self._log_mel = LogMel(
            config.audio.mel_bins, sounds["sampling_rate"], sounds["n_fft"], sounds["hop_length"]
        )

    def prepare(self, source: Source, max_tokens: int) -> Media:
        if isinstance(source, Sound):
            return _alone("audio", self._sound(source, max_tokens))
        if not isinstance(source, Video):
            track = self._still(source.pixels(), max_tokens)
            seen_px = track.pieces[0].data.shape[2:]
            reduction = max(source.height / seen_px[0], source.width / seen_px[1])
            return replace(_alone("image", track), reduction=reduction)
        if source.sound is None:
            return _alone("video", self._frames(source, max_tokens))
        sound = self._sound(source.sound, max_tokens - 1)
        return self._interleave(self._frames(source, max_tokens - sound.positions.shape[1]), sound)

    def prepare_tiles(self, picture: Picture, max_tokens: int) -> list[tuple[Media, Picture]]:
        """As pictures of their own, since the tower is built for `image_tokens` at most."""
        wanted = math.ceil(picture.width * picture.height / self._token_px**2 / self._image_tokens)
        count = max(1, min(wanted, max_tokens // self._image_tokens))
        rows = min(count, max(1, round(math.sqrt(count * picture.height / picture.width))))
        parts = map(picture.crop, grid(rows, count // rows, _TILE_OVERLAP))
        return [(self.prepare(part, max_tokens), part) for part in parts]

    def tower_inputs(self, pieces: Sequence[Piece], placement: Placement) -> Sequence[Tensor]:
        if pieces[0].tower == "audio":
            mels = [piece.data.to(placement.dtype) for piece in pieces]
            inputs = pad_chunks(self._config.audio, mels)
            return [to_device(x, placement.device) for x in inputs.values()]

        vision = self._config.vision
        rows, columns = (size // self._token_px for size in pieces[0].data.shape[2:])
        # A still, or a video's odd last frame, is repeated.
        pixels = normalise([piece.data for piece in pieces], self._settings, placement)
        pixels = pixels.expand(-1, vision.patch_frames, -1, -1, -1)
        side = vision.merge, vision.patch_px
        grid = pixels.unflatten(4, (columns, *side)).unflatten(3, (rows, *side))
        # -> batch, token's row and column, patch's row and column, colour, frame, y, x
        patches = grid.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).flatten(5).flatten(1, 4).contiguous()
        layout = patch_layout(vision, rows, columns)
        return [patches, *(to_device(x, placement.device) for x in layout.values())]

    def _still(self, pixels: np.ndarray, max_tokens: int) -> _Track:
        most = min(max_tokens, self._image_tokens)
        rows, columns = self._grid(pixels, self._min_image_tokens, most)
        piece = Piece.of("vision", self._scaled(pixels[None], rows, columns), rows * columns)
        positions = np.indices((1, rows, columns), np.int32).reshape(3, -1)
        return _Track(self._config.image_token, [piece], positions)

    def _frames(self, video: Video, max_tokens: int) -> _Track:
        """Frames get smaller to fit, and when they reach the stock minimum, fewer."""
        per_piece = self._config.vision.patch_frames
        max_pieces = max(1, max_tokens // min(_MIN_FRAME_TOKENS, self._image_tokens))
        stride = math.ceil(len(video.frames) / (per_piece * max_pieces))
        frames, piece_s = video.frames[::stride], per_piece * stride / video.frames_per_s
        groups = [frames[i : i + per_piece] for i in range(0, len(frames), per_piece)]
        most = min(max_tokens // len(groups), self._image_tokens, _MAX_FRAME_TOKENS)
        rows, columns = self._grid(frames[0], _MIN_FRAME_TOKENS, most)
        pieces = [
            Piece.of("vision", self._scaled(group, rows, columns), rows * columns, piece_s)
            for group in groups
        ]
        positions = np.indices((len(pieces), rows, columns), np.int32).reshape(3, -1)
        # In fp32 and in this order, so that it rounds down where Transformers does.
        times_s = positions[0].astype(np.float32) * np.float32(piece_s)
        positions[0] = times_s * self._config.positions_per_s
        return _Track(self._config.video_token, pieces, positions)

    def _sound(self, sound: Sound, max_tokens: int) -> _Track:
        if sound.rate_hz != (rate_hz := self._log_mel.rate_hz):
            raise InputError(f"the sound is at {sound.rate_hz} Hz; resample it to {rate_hz} Hz")
        num_tokens = num_audio_tokens(self._log_mel.num_frames(len(sound.samples)))
        if num_tokens == 0:
            raise InputError(f"a sound of {len(sound.samples)} samples is too short to hear")
        if num_tokens > max_tokens:
            raise InputError(
                f"a sound of {len(sound.samples) / rate_hz:.1f} s needs {num_tokens:,} tokens, but "
                f"there is room for {max_tokens:,}; shorten it, or raise model.media_tokens"
            )
        mel = self._log_mel(torch.from_numpy(sound.samples.astype(np.float32)))
        pieces = [
            Piece.of("audio", chunk, count)
            for chunk in mel.split(self._config.audio.chunk_frames, dim=1)
            if (count := num_audio_tokens(chunk.shape[1]))
        ]
        positions = np.tile(np.arange(num_tokens, dtype=np.int32), (3, 1))
        return _Track(self._config.audio_token, pieces, positions)

    def _interleave(self, frames: _Track, sound: _Track) -> Media:
        """Frames and sound take turns, between the marks of a sound and within those of a video."""
        config = self._config
        turn_positions = int(config.turn_s * config.positions_per_s)
        turns = np.concatenate(
            [_turns(track.positions[0] // turn_positions) for track in (frames, sound)]
        )
        order = turns.argsort(kind="stable")
        tokens, spans, positions = _arrange([frames, sound], order, start=1)

        # Each of the sound's marks shares the position of the video's. The closing ones follow
        # the last turn, even if an earlier one reached further.
        is_sound = order >= frames.positions.shape[1]
        is_last_turn = (turns[order] == turns.max()) & (is_sound == is_sound[-1])
        end = int(positions[:, is_last_turn].max()) + 1
        positions = np.pad(positions, ((0, 0), (1, 1)), constant_values=(-1, end))
        tokens = [config.audio_start_token, *tokens, config.audio_end_token]
        return Media("video", config.video_token, tokens, spans, positions, end)

    def _grid(self, pixels: np.ndarray, least: int, most: int) -> tuple[int, int]:
        """The rows and columns of tokens nearest to the picture's size, within those counts."""
        sides, px = pixels.shape[:2], self._token_px
        area_px = math.prod(sides)
        rows, columns = (round(side / px) for side in sides)
        if rows * columns < least:
            growth = math.sqrt(least * px**2 / area_px)
            rows, columns = (math.ceil(side * growth / px) for side in sides)
        if rows * columns > most:
            shrinkage = math.sqrt(area_px / (most * px**2))
            rows, columns = (min(max(1, int(side / shrinkage / px)), most) for side in sides)
        return rows, columns

    def _scaled(self, frames: np.ndarray, rows: int, columns: int) -> Tensor:
        pixels = torch.from_numpy(frames.copy()).permute(0, 3, 1, 2)  # a view may be reversed
        return resize(pixels, rows * self._token_px, columns * self._token_px, "bicubic")


def _alone(kind: Literal["image", "audio", "video"], track: _Track) -> Media:
    tokens, spans, positions = _arrange([track], np.arange(track.positions.shape[1]), start=0)
    return Media(kind, track.token, tokens, spans, positions, int(positions.max()) + 1)


def _turns(due: Indices) -> Indices:
    """As in the stock processor no turn is skipped: sparse frames catch up by one turn a token."""
    index = np.arange(len(due), dtype=np.int32)
    return np.minimum.accumulate(due - index) + index


def _arrange(
    tracks: list[_Track], order: np.ndarray, start: int
) -> tuple[list[int], list[Span], Indices]:
    """The tracks' tokens, laid end to end and then taken in that order, from index `start` on."""
    rows = [
        (t.token, piece, i) for t in tracks for piece in t.pieces for i in range(piece.num_tokens)
    ]
    tokens: list[int] = []
    spans: list[Span] = []
    for index, row in enumerate(order.tolist(), start):
        token, piece, offset = rows[row]
        tokens.append(token)
        if not spans or spans[-1].piece is not piece:
            spans.append(Span(piece, index, index, offset))
        spans[-1].stop += 1
    return tokens, spans, np.hstack([track.positions for track in tracks])[:, order]
