"""A pipeline's models as graphs, on any backend.

A profile fixes the size of what is made, so only the batch and Wan's frames are dynamic axes. Every
graph takes and gives fp32, whatever its precision inside, so that the latents are never rounded.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest.mock import patch

import accelerate  # type: ignore[import-untyped]
import diffusers
import torch
import transformers
from torch import Tensor, nn

from magus_engines.backends import load_graph
from magus_engines.diffusion.offload import stream_weights
from magus_engines.diffusion.recipe import FP32_COMPONENTS, MAX_SAMPLES, is_text_encoder
from magus_engines.diffusion.repository import Repository
from magus_engines.errors import ModelError
from magus_engines.layers.graph_spec import AxisSizes, Graph, GraphSpec
from magus_engines.placement import Placement
from magus_engines.storage.cache import EngineCache, digest_of, file_digest
from magus_engines.utils.pretrained import loading
from magus_engines.utils.tf32 import without_tf32
from magus_engines.utils.thread_isolation import (
    in_this_thread,
    own_default_dtype,
    own_empty_parameters,
)

ROWS: AxisSizes = {"rows": (1, 2, 2 * MAX_SAMPLES)}  # guidance gives each sample two

Shape = tuple[int | str, ...]  # a name stands for a dynamic axis
Forward = Callable[..., Sequence[Tensor]]  # (model, *inputs)


@dataclass(frozen=True)
class Component:
    repository: Repository
    name: str
    placement: Placement

    def digest(self, cache: EngineCache) -> str:
        return self.repository.digest(self.name, cache)

    @property
    def model_class(self) -> Any:
        library, class_name = self.repository.index[self.name]
        return getattr({"diffusers": diffusers, "transformers": transformers}[library], class_name)

    def load(self) -> Any:
        folder = self.repository.folder / self.name
        model, report = _from_pretrained(
            self.model_class, folder, dtype=self.placement.dtype, output_loading_info=True
        )
        if missing := report["missing_keys"]:  # the libraries would leave them random
            raise ModelError(f"{folder} lacks the weight {min(missing)}; use a whole checkpoint")
        return model.to(self.placement.device).eval().requires_grad_(False)

    def outline(self) -> Any:
        """The model on the meta device: its configuration and shapes, at no cost."""
        model_class, config = self.model_class, self.repository.config(self.name)
        with own_default_dtype(), torch.device("meta"):
            if issubclass(model_class, diffusers.ModelMixin):
                return model_class.from_config(config)
            return model_class(model_class.config_class.from_dict(config))


def _from_pretrained(cls: Any, folder: Path, **options: Any) -> Any:
    """Left to itself, diffusers would empty the parameters that any thread makes meanwhile."""
    modeling = diffusers.models.modeling_utils
    own_empty = in_this_thread(own_empty_parameters, accelerate.init_empty_weights)
    with (
        own_default_dtype(),
        patch.object(accelerate, "init_empty_weights", own_empty),
        patch.object(modeling, "no_init_weights", nullcontext),  # empty ones cost nothing to fill
    ):
        return cls.from_pretrained(folder, **options)


class _Applied(nn.Module):
    def __init__(self, model: nn.Module, forward: Forward) -> None:
        super().__init__()
        self.model, self._forward = model, forward

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.float() for output in self._forward(self.model, *inputs))


class Components:
    """Loads each graph when it is first asked for. They are valid until `resources` closes."""

    def __init__(
        self,
        repository: Repository,
        setting: str,
        placement: Placement,
        cache: EngineCache,
        resources: ExitStack,
        on_torch: Placement,
        takes_turns: bool = False,
    ) -> None:
        """`on_torch` is for what is never exported: text encoders, and pipelines that plug in.

        With `takes_turns`, only the model whose graph ran last is on the device.
        """
        self.repository, self.placement, self.device = repository, placement, placement.device
        self._setting, self._cache, self._resources = setting, cache, resources
        self.on_torch, self._takes_turns = on_torch, takes_turns
        self._on_device: str | None = None
        self.backends: dict[str, str] = {}
        self._graphs: dict[str, Graph] = {}
        self._models: dict[str, nn.Module] = {}  # on torch, a model's graphs share its weights

    def __getitem__(self, name: str) -> Component:
        precision = "fp32" if name in FP32_COMPONENTS else self.placement.precision
        return Component(self.repository, name, replace(self.placement, precision=precision))

    def pipeline(self, pipeline_class: Any, without: Sequence[str]) -> Any:
        """For its tokenizer, text encoder, scheduler and processors."""
        text = self.on_torch
        if text.precision == "fp16":  # past whose range the activations of a T5 go
            text = replace(text, precision="bf16")
        self.backends["text encoder"] = str(text)
        dtypes = {"text_encoder": text.dtype, "default": self.on_torch.dtype}
        pipeline = self.load_pipeline(pipeline_class, dtype=dtypes, **dict.fromkeys(without))
        pipeline.tokenizer.split_special_tokens = True  # a prompt that spells one stays text
        return pipeline

    def load_pipeline(self, pipeline_class: Any, **options: Any) -> Any:
        pipeline = _from_pretrained(pipeline_class, self.repository.folder, **options)
        for name, model in pipeline.components.items():
            if isinstance(model, nn.Module) and self.device.type != "cpu":
                if is_text_encoder(name):
                    stream_weights(model, self.device)
                else:
                    self._keep_fp32(model.to(self.device))
        return pipeline

    def _keep_fp32(self, model: nn.Module) -> None:
        """Beside a 16-bit denoiser, a VAE is in fp32 for its range, which TF32 has too."""
        if self.device.type == "cuda" and self.on_torch.precision == "fp32":
            without_tf32(model)

    def graph(
        self,
        name: str,
        component: str,
        forward: Forward,
        inputs: dict[str, Shape],
        outputs: Sequence[str],
        axis_sizes: AxisSizes | None = None,
        tune: Callable[[Any], None] = lambda model: None,
    ) -> Graph:
        """`tune` may change the model in any way that the torch backend alone is to see."""
        if (key := digest_of(name, inputs, axis_sizes)) in self._graphs:
            return self._graphs[key]

        def module(weights: Component) -> nn.Module:
            if weights.placement.backend != "torch":
                return _Applied(weights.load(), forward)
            if component not in self._models:
                self._take_turn(component)
                tune(model := weights.load())
                self._keep_fp32(model)
                self._models[component] = model
            applied = _Applied(self._models[component], forward)
            applied.register_forward_pre_hook(lambda *_: self._take_turn(component))
            return applied

        sizes = axis_sizes or {}
        spec = GraphSpec(
            name=name,
            weights=self[component],
            module=module,
            example=lambda: _noise(inputs, {axis: 2 + i for i, axis in enumerate(sizes)}),
            probe=lambda graph: graph(*_noise(inputs, dict.fromkeys(sizes, 1)).values()),
            dynamic_axes={
                input_name: {i: size for i, size in enumerate(shape) if isinstance(size, str)}
                for input_name, shape in inputs.items()
            },
            axis_sizes=sizes,
            outputs=tuple(outputs),
            key=[inputs, _code_digest()],
        )
        with loading(self.repository.name, self._setting):
            self._graphs[key] = load_graph(spec, self._cache, self._resources)
        self.backends[component] = str(spec.weights.placement)
        return self._graphs[key]

    def _take_turn(self, component: str) -> None:
        if not self._takes_turns or self._on_device == component:
            return
        self._on_device = None  # until the move has ended, since it may run out of memory
        for name, model in self._models.items():
            if name != component:
                model.to("cpu")
        if component in self._models:
            self._models[component].to(self.device)
        self._on_device = component


def _noise(shapes: dict[str, Shape], axes: dict[str, int]) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(
            [axes[n] if isinstance(n, str) else n for n in shape], generator=generator
        )
        for name, shape in shapes.items()
    }


def _code_digest() -> str:
    sources = map(file_digest, sorted(Path(__file__).parent.glob("*.py")))
    return digest_of(*sources, *map(metadata.version, ("diffusers", "transformers")))
