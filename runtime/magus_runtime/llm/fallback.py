"""The slow path: a model that no family runs goes through Transformers, one call at a time.

Transformers only computes the logits. Prompts, sampling, schemas and thoughts are magus's own.
"""

import asyncio
import math
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from magus_engines.errors import InputError, MagusError, ModelError, first_few, first_line
from magus_engines.models.registry import UnsupportedModelError, parse_config
from magus_engines.placement import Placement
from magus_engines.storage.cache import EngineCache
from magus_engines.utils.pretrained import loading
from magus_engines.utils.thread_isolation import own_default_dtype
from magus_engines.weights.checkpoint import CheckpointFiles
from magus_kernels.confidence import pick_tokens
from magus_runtime.core.call import Call, EncodedPrompt, R
from magus_runtime.core.priority import PriorityGate
from magus_runtime.core.sampling import pack
from magus_runtime.llm.local import LocalModel, ModelOptions
from magus_runtime.llm.messages import ChatTokenizer, Message, Prompt
from magus_runtime.media import Picture
from magus_runtime.multimodal.pieces import Media

if TYPE_CHECKING:
    from magus_runtime.llm.remote import RemoteModel

_NO_CODE: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_MIN_PIXELS = 224**2
_FRAME_SIZE = (448, 252)  # of a video's frame, where many share a prompt


class FallbackCheckpoint(CheckpointFiles):
    setting = "model.name"

    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name, folder)
        stated, self.reason = self.json("config.json"), "magus cannot run it itself"
        refusal = f"model {name} has an unsupported architecture"
        try:
            parse_config(name, stated)
        except UnsupportedModelError as error:
            refusal, self.reason = str(error), str(error.__context__)
        if stated.get("model_type") not in transformers.CONFIG_MAPPING:
            raise _needing_code(name) if "auto_map" in stated else UnsupportedModelError(refusal)
        with loading(name, self.setting):
            self.stock_config = config = transformers.AutoConfig.from_pretrained(folder, **_NO_CODE)
        sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if not (sees or (is_causal and not config.is_encoder_decoder)):
            raise UnsupportedModelError(refusal)
        self.modalities = ("image",) if sees else ()
        self.text_config = config.get_text_config(decoder=True)
        self.context_tokens = getattr(self.text_config, "max_position_embeddings", 0) or sys.maxsize


def _needing_code(name: str) -> ModelError:
    return ModelError(
        f"model {name} needs the code in its repository, which magus never runs; "
        "use a conversion that Transformers itself supports, often named with -hf"
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class _Still(Media):
    """Its tokens only say how many it will take."""

    picture: Picture


class _StockPrompt(EncodedPrompt):
    inputs: Any  # all that the processor made


class _Stock(NamedTuple):
    """Transformers' processor, on what magus's tokenizer has rendered."""

    processor: Any
    tokenizer: ChatTokenizer

    def inputs(self, prompt: Prompt) -> Any:
        text, bos = self.tokenizer.render(prompt), self.tokenizer.named("bos_token")
        stills = [media.picture for media in prompt.media if isinstance(media, _Still)]
        images = [[Image.fromarray(still.pixels()) for still in stills]] if stills else None
        options = {"add_special_tokens": False} if bos and text.startswith(bos) else {}
        try:
            return self.processor(text=[text], images=images, return_tensors="pt", **options)
        except ValueError as error:
            raise InputError(f"the model's processor refuses: {first_line(error)}") from error

    def prepare(self, picture: Picture, max_tokens: int) -> Media:
        """Halved until it fits, as far as that saves tokens: many models have only one size."""
        best = still = self._measured(picture, picture)
        while len(best.tokens) > max_tokens and _area(still.picture) >= 2 * _MIN_PIXELS:
            still = self._measured(picture.within(_area(still.picture) / 2), picture)
            best = still if len(still.tokens) < len(best.tokens) else best
        return best

    def prepare_tiles(self, picture: Picture, max_tokens: int) -> list[tuple[Media, Picture]]:
        return [(self.prepare(picture, max_tokens), picture)]

    def _measured(self, picture: Picture, original: Picture) -> _Still:
        still = _Still("image", -1, (), (), np.empty((1, 0), np.int32), 0, picture=picture)
        shown = self.inputs(Prompt([Message("user", [still, "?"])]))
        bare = self.inputs(Prompt([Message("user", ["?"])]))
        num_tokens = max(1, shown["input_ids"].shape[1] - bare["input_ids"].shape[1])
        sizes = (value.numel() // 3 for value in shown.values() if isinstance(value, Tensor))
        reduction = math.sqrt(_area(original) / min(_area(picture), max(1, *sizes)))
        return replace(still, tokens=range(num_tokens), reduction=reduction)


def _area(picture: Picture) -> int:
    return picture.width * picture.height


class _CallEnded(Exception):
    """The way out of Transformers' loop."""


class TransformersModel(LocalModel):
    loop: Any = None

    def __init__(
        self,
        checkpoint: FallbackCheckpoint,
        placement: Placement,
        options: ModelOptions,
        cache: EngineCache,
        priority: PriorityGate | None = None,
        remotes: "Mapping[str, RemoteModel] | None" = None,
    ) -> None:
        self.remotes, self.modalities = remotes or {}, checkpoint.modalities
        self.context_tokens, self._placement = checkpoint.context_tokens, placement
        self.backends = {"decoder": f"transformers {placement.device} {placement.precision}"}
        self.warnings = [
            f"model {checkpoint.name} runs through Transformers ({checkpoint.reason}); "
            "that is the slow path, with no batching and no prefix cache"
        ]
        checkpoint.tensor_shapes()  # refuses all but safetensors
        with loading(checkpoint.name, checkpoint.setting):
            checkpoint.text("tokenizer.json")
            auto: Any = (
                transformers.AutoProcessor if self.modalities else transformers.AutoTokenizer
            )
            try:
                processor = auto.from_pretrained(checkpoint.folder, **_NO_CODE)
            except ValueError as error:
                raise (
                    _needing_code(checkpoint.name) if "remote_code" in str(error) else error
                ) from None
            backend = (processor.tokenizer if self.modalities else processor).backend_tokenizer
            tokenizer = ChatTokenizer(checkpoint, backend.to_str())
            tokenizer.protect(backend)
            self._describe(checkpoint, options, cache, tokenizer, checkpoint.text_config.vocab_size)
            self._processor: Any = _Stock(processor, tokenizer) if self.modalities else None
            if self._processor:  # the agents count their frames by these two
                frame = self._processor.prepare(Picture(Image.new("RGB", _FRAME_SIZE)), 1)
                media_tokens = min(options.media_tokens, self.max_length * 3 // 4)
                self.options = replace(
                    options, image_tokens=len(frame.tokens), media_tokens=media_tokens
                )
            self._model = _load_weights(checkpoint, placement)
        self._thread, self._is_closed = ThreadPoolExecutor(1, "magus-transformers"), False

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown()
        self._model = None

    def is_slow_to_encode(self, prompt: Prompt) -> bool:
        return True

    def _tokenize(self, prompt: Prompt) -> EncodedPrompt:
        if not self._processor:
            return self.tokenizer.encode(prompt)
        inputs = self._processor.inputs(prompt)
        encoded = _StockPrompt(inputs["input_ids"][0].tolist())
        encoded.inputs = inputs
        return encoded

    async def run(self, call: Call[R], prompt: EncodedPrompt) -> R:
        self._require_open()
        if isinstance(prompt, _StockPrompt):
            inputs = prompt.inputs
        else:
            ids = torch.tensor([prompt.tokens])
            inputs = transformers.BatchFeature(
                {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            )
        self._thread.submit(self._work, call, inputs)
        return await asyncio.wrap_future(call.future)

    def _work(self, call: Call[R], inputs: Any) -> None:
        def pick(_: Sequence[int], logits: Tensor) -> Tensor:
            """As a logits processor, which leaves Transformers one token to choose."""
            picks = call.picks()
            tokens, scores = pick_tokens(logits, pack(picks, [0] * len(picks), logits, 1))
            if scores.isnan().any():
                raise MagusError(
                    f"the model gave non-finite logits in {self._placement.precision}; "
                    "check its weights, or set the precision to fp32"
                )
            if (result := call.accept(tokens.tolist(), scores.tolist())) is not None:
                call.num_prefilled = call.prompt_length
                call.finish(result)
            go_on()
            return torch.full_like(logits, -torch.inf).index_fill_(1, tokens[:1].long(), 0)

        def go_on() -> None:
            if call.is_over:
                raise _CallEnded
            self._require_open()

        try:
            go_on()
            self._model.generate(
                **inputs.to(device=self._placement.device, dtype=self._placement.dtype),
                logits_processor=transformers.LogitsProcessorList([pick]),
                max_new_tokens=len(call.keys) - call.prompt_length + 1,
            )
            raise MagusError("Transformers ended the reply early")
        except Exception as error:
            call.fail(error)

    def _require_open(self) -> None:
        if self._is_closed:
            raise MagusError("the model is closed")


def _load_weights(checkpoint: FallbackCheckpoint, placement: Placement) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    if checkpoint.modalities:
        auto = transformers.AutoModelForImageTextToText
    with own_default_dtype():
        model, report = auto.from_pretrained(
            checkpoint.folder,
            dtype=placement.dtype,
            device_map=placement.device,
            use_safetensors=True,
            output_loading_info=True,
            # config.json could name kernels on the hub for these, which are code too.
            attn_implementation=None,
            experts_implementation=None,
            **_NO_CODE,
        )
    if missing := sorted(report["missing_keys"]):  # Transformers has made them up
        raise ModelError(
            f"model {checkpoint.name} lacks {first_few(missing)}; use a whole checkpoint"
        )
    # Without its penalties, its sampling and its end tokens: the call decides those.
    starts = ("bos_token_id", "decoder_start_token_id")
    kept = {name: getattr(model.generation_config, name) for name in starts}
    model.generation_config = transformers.GenerationConfig(**kept)
    return model
