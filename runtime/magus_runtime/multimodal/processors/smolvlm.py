"""SmolVLM: a picture becomes square tiles and the tokens that frame them."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from magus_engines.models.registry import Checkpoint
from magus_engines.models.smolvlm import SmolVLM
from magus_engines.placement import Placement
from magus_runtime.media import Picture
from magus_runtime.multimodal.pieces import Media, Piece, Span
from magus_runtime.multimodal.processors.base import Source, normalise, resize, stock_settings

_FRAME_TOKEN = "<fake_token_around_image>"
_MAX_TILES_PER_SIDE = 6  # the tokenizer names 6 rows and 6 columns
# The stock processor makes the same choice: torch has had Lanczos since 2.12.
_FILTER = "lanczos" if TorchVersion(torch.__version__) >= "2.12" else "bicubic"


class SmolVLMProcessor:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: SmolVLM,
        encode_markup: Callable[[str], list[int]],
        image_tokens: int,
    ) -> None:
        self._config, self._encode_markup = config.vision, encode_markup
        self._image_tokens = image_tokens
        self._settings = stock_settings(checkpoint, "image_processor")

    def prepare(self, source: Source, max_tokens: int) -> Media:
        assert isinstance(source, Picture)
        return self._media(source, min(max_tokens, self._image_tokens))

    def prepare_tiles(self, picture: Picture, max_tokens: int) -> list[tuple[Media, Picture]]:
        tiles_per_side = math.ceil(max(picture.width, picture.height) / self._config.tile_px)
        enough_tokens = (tiles_per_side**2 + 1) * self._config.tokens_per_tile
        return [(self._media(picture, min(max_tokens, enough_tokens)), picture)]

    def _media(self, source: Picture, max_tokens: int) -> Media:
        config = self._config
        max_tiles = max(1, max_tokens // config.tokens_per_tile)
        tiles_per_side = min(math.isqrt(max_tiles - 1), _MAX_TILES_PER_SIDE)
        reduction = max(source.width, source.height) / (max(1, tiles_per_side) * config.tile_px)

        tokens: list[int] = []
        spans = []
        for label, tile in self._cut(source, tiles_per_side):
            tokens += self._encode_markup(label)
            piece = Piece.of("vision", tile[0], config.tokens_per_tile)
            spans.append(Span(piece, len(tokens), len(tokens) + piece.num_tokens))
            tokens += [config.image_token] * piece.num_tokens
        tokens += self._encode_markup(_FRAME_TOKEN)
        positions = np.arange(len(tokens), dtype=np.int32)[None]
        return Media(
            "image", config.image_token, tokens, spans, positions, len(tokens), reduction=reduction
        )

    def tower_inputs(self, pieces: Sequence[Piece], placement: Placement) -> Sequence[Tensor]:
        return [normalise([piece.data for piece in pieces], self._settings, placement)]

    def _cut(self, picture: Picture, tiles_per_side: int) -> list[tuple[str, Tensor]]:
        """A grid of tiles, if it may have more than one a side, then the whole picture in one."""
        tile_px = self._config.tile_px
        pixels = torch.from_numpy(picture.pixels())[None].permute(0, 3, 1, 2)
        tiles, gap = [], ""
        if tiles_per_side < 2:
            pixels = resize(pixels, *_fit(picture, self._settings["size"]["longest_edge"]), _FILTER)
        else:
            height, width = _fit(picture, tiles_per_side * tile_px)
            rows, columns = math.ceil(height / tile_px), math.ceil(width / tile_px)
            pixels = resize(pixels, height, width, _FILTER)
            pixels = resize(pixels, rows * tile_px, columns * tile_px, _FILTER)
            for row, strip in enumerate(pixels.split(tile_px, dim=2), 1):
                for column, tile in enumerate(strip.split(tile_px, dim=3), 1):
                    gap = "\n" if column == 1 and row > 1 else ""
                    tiles.append((f"{gap}{_FRAME_TOKEN}<row_{row}_col_{column}>", tile))
            gap = "\n\n"
        whole = resize(pixels, tile_px, tile_px, _FILTER)
        return [*tiles, (f"{gap}{_FRAME_TOKEN}<global-img>", whole)]


def _fit(picture: Picture, edge_px: int) -> tuple[int, int]:
    """The size with that longer edge. The shorter is rounded down, then up to an even number."""
    aspect = picture.width / picture.height
    short_px = int(edge_px / aspect if aspect >= 1 else edge_px * aspect)
    short_px = max(1, short_px + short_px % 2)
    return (short_px, edge_px) if aspect >= 1 else (edge_px, short_px)
