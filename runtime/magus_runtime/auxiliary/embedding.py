"""`embed`: frames and texts as unit vectors in one space, by CLIP or SigLIP."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from tokenizers import Encoding, Tokenizer
from torch import Tensor

from magus_engines.backends import load_graph
from magus_engines.errors import MagusError
from magus_engines.layers.graph_spec import Graph, GraphSpec
from magus_engines.layers.weight_loader import Weights
from magus_engines.models import clip
from magus_engines.models.clip_config import ClipCheckpoint
from magus_engines.placement import Placement
from magus_engines.storage.cache import EngineCache, digest_of
from magus_engines.utils.pretrained import explained, loading
from magus_engines.utils.tf32 import fp32_convolutions
from magus_engines.utils.transfer import to_device
from magus_runtime.auxiliary.fifo_lock import FifoLock
from magus_runtime.auxiliary.model_pool import MemoryNeed, ModelPool
from magus_runtime.core.memory_budget import encoder_bytes, weight_bytes
from magus_runtime.media.clips import Frames
from magus_runtime.media.picture import Picture
from magus_runtime.multimodal.processors.base import normalise, stock_settings

_TOWER_PREFIXES = {"frames": "vision_model.", "text": "text_model."}
_MAX_TEXT_CHARS = 2000  # far more than a text tower reads
_MAX_ASPECT = 4  # of a frame as it is decoded; CLIP then takes its middle
# Similarities have no scale of their own, so a query is measured against texts that fit anything.
_COMMONPLACES = (
    *("a photo", "a video", "something else", "an indoor scene", "an outdoor scene", "people"),
    *("an animal", "an object", "a vehicle", "a landscape", "What is this?", "What colour is it?"),
)

_Hook = Callable[[], None] | None


class Embedder:
    """Each tower is loaded on first need. All methods block, and any thread may call them."""

    def __init__(
        self, name: str, placement: Placement, cache: EngineCache, model_pool: ModelPool
    ) -> None:
        self.name, self.placement = name, placement
        self._cache, self._model_pool = cache, model_pool
        wanted = 4 * torch.get_num_threads() if placement.device.type == "cpu" else clip.MAX_BATCH
        self.batch_size = min(wanted, clip.MAX_BATCH)
        self._running = FifoLock()  # a TensorRT context takes one call at a time

    @cached_property
    def digest(self) -> str:
        """Of all that decides a frame's vector."""
        moments = [self._settings[key] for key in ("image_mean", "image_std")]
        return digest_of(self._checkpoint.digest(self._cache), moments, self.placement.precision)

    @cached_property
    def logit_scale(self) -> float:
        """What a difference of 1 in similarity is worth in log odds."""
        return float(self._checkpoint.tensor("logit_scale").float().exp())

    @cached_property
    def logit_bias(self) -> float | None:
        """With it, SigLIP gives the log odds that a text is a frame's caption. CLIP has none."""
        is_siglip = self._checkpoint.config.is_siglip
        return float(self._checkpoint.tensor("logit_bias").float()) if is_siglip else None

    def frame_size(self, width: int, height: int) -> tuple[int, int]:
        """To decode a video at. SigLIP takes it stretched to a square, and CLIP unstretched."""
        config = self._checkpoint.config
        aspect = 1 if config.is_siglip else min(max(width / height, 1 / _MAX_ASPECT), _MAX_ASPECT)
        return int(config.frame_px * max(1, aspect)), int(config.frame_px * max(1, 1 / aspect))

    def frame_of(self, picture: Picture) -> Frames:
        size = self.frame_size(picture.width, picture.height)
        small = picture.within(4 * size[0] * size[1])
        return np.asarray(Image.fromarray(small.pixels()).resize(size))

    def embed_picture(self, picture: Picture) -> Tensor:
        return self.embed_frames([self.frame_of(picture)])

    def embed_frames(self, frames: Sequence[Frames], between_batches: _Hook = None) -> Tensor:
        """Of frames that have their `frame_size`."""
        side_px = self._checkpoint.config.frame_px

        def middle(frame: Frames) -> Tensor:
            top, left = ((size - side_px) // 2 for size in frame.shape[:2])
            square = frame[top : top + side_px, left : left + side_px]
            return torch.from_numpy(square.transpose(2, 0, 1).copy())

        def inputs(batch: Sequence[Frames]) -> list[Tensor]:
            return [normalise(list(map(middle, batch)), self._settings, self.placement)]

        return self._run(clip.frame_spec, "frames", frames, inputs, between_batches)

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Of the first `context_tokens` of each."""
        return self._embed_tokens(self._tokenize([text[:_MAX_TEXT_CHARS] for text in texts]))

    def embed_whole_texts(
        self, texts: Sequence[str], between_batches: _Hook = None
    ) -> tuple[Tensor, list[int]]:
        """With the tokens read of each. A long one gets the mean of its pieces, by their length."""
        pieces = [[first, *first.overflowing] for first in self._tokenize(texts)]
        flat, counts = [piece for own in pieces for piece in own], list(map(len, pieces))
        lengths = torch.tensor([sum(piece.attention_mask) for piece in flat])
        weighted = self._embed_tokens(flat, between_batches) * lengths[:, None]
        sums = torch.stack([own.sum(dim=0) for own in weighted.split(counts)])
        return F.normalize(sums), [int(own.sum()) for own in lengths.split(counts)]

    @cached_property
    def context_tokens(self) -> int:
        return clip.context_tokens(self._checkpoint)

    def _tokenize(self, texts: Sequence[str]) -> list[Encoding]:
        # All were trained on lower case, but SigLIP2's tokenizer does not see to that.
        return self._tokenizer.encode_batch([text.lower() for text in texts])

    def _embed_tokens(self, pieces: Sequence[Encoding], between_batches: _Hook = None) -> Tensor:
        def inputs(encodings: Sequence[Encoding]) -> list[Tensor]:
            is_siglip = self._checkpoint.config.is_siglip  # it reads through its padding
            ends = [len(e.ids) if is_siglip else sum(e.attention_mask) for e in encodings]
            rows = [encoding.ids for encoding in encodings], [end - 1 for end in ends]
            device = self.placement.device
            return [to_device(torch.tensor(row, dtype=torch.int32), device) for row in rows]

        return self._run(clip.text_spec, "text", pieces, inputs, between_batches)

    def require_room(self) -> None:
        """Downloads no weights."""
        for need in self._needs.values():
            self._model_pool.require(need)

    def warm_up(self) -> None:
        self.embed_texts(_COMMONPLACES[:1])
        self.embed_frames([np.zeros((*self.frame_size(1, 1), 3), np.uint8)])

    def log_odds(self, frame: Tensor, query: Tensor) -> float:
        """That the frame shows the query, and not merely something or other. Both are vectors."""
        frame = frame.float()
        return self.logit_scale * float(frame @ query - (self._commonplaces @ frame).max())

    @cached_property
    def _commonplaces(self) -> Tensor:
        return self.embed_texts(_COMMONPLACES)

    def _run(
        self,
        make_spec: Callable[[clip.ClipWeights], GraphSpec],
        tower: str,
        items: Sequence[Any],
        inputs: Callable[[Sequence[Any]], list[Tensor]],
        between_batches: _Hook,
    ) -> Tensor:
        """Float32, on the host."""
        spec = make_spec(Weights(self._checkpoint, self.placement))

        def load(resources: ExitStack) -> Graph:
            with loading(self.name, ClipCheckpoint.setting):
                return load_graph(spec, self._cache, resources)

        vectors = []
        with self._model_pool.use(self._needs[tower], load) as graph:
            for start in range(0, len(items), self.batch_size):
                if start and between_batches:
                    between_batches()
                with (
                    self._running.turn(),
                    torch.inference_mode(),
                    fp32_convolutions(self.placement),
                ):
                    (output,) = graph(*inputs(items[start : start + self.batch_size]))
                    vectors.append(F.normalize(output.float()).cpu())
        if not (stacked := torch.cat(vectors)).isfinite().all():
            raise MagusError(
                f"model {self.name} overflowed in {self.placement.precision}; "
                "set long_video.precision to fp32"
            )
        return stacked

    @cached_property
    def _needs(self) -> dict[str, MemoryNeed]:
        outline, needs = ClipCheckpoint.outline(self.name), {}
        for tower, prefix in _TOWER_PREFIXES.items():
            shapes = {k: v for k, v in outline.tensor_shapes().items() if k.startswith(prefix)}
            length, width = outline.shape(f"{prefix}embeddings.position_embedding.weight")
            mlp_width, _ = outline.shape(f"{prefix}encoder.layers.0.mlp.fc1.weight")
            itemsize = self.placement.dtype.itemsize
            working_bytes = encoder_bytes(self.batch_size * length, width, mlp_width, itemsize)
            needs[tower] = MemoryNeed(
                f"retrieval {tower}", weight_bytes(shapes, self.placement), working_bytes
            )
        return needs

    @cached_property
    def _checkpoint(self) -> ClipCheckpoint:
        self.require_room()
        return ClipCheckpoint.open(self.name)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return stock_settings(self._checkpoint, "image_processor")

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return query_tokenizer(self._checkpoint)


def query_tokenizer(checkpoint: ClipCheckpoint) -> Tokenizer:
    with explained(checkpoint.name, checkpoint.setting):
        tokenizer = Tokenizer.from_str(checkpoint.text("tokenizer.json"))
        pad = checkpoint.json("tokenizer_config.json").get("pad_token", "")
    length = clip.context_tokens(checkpoint)
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=tokenizer.token_to_id(str(pad)) or 0)
    tokenizer.encode_special_tokens = True  # as the text that they spell
    return tokenizer
