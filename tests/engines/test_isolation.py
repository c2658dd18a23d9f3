"""What another request's thread meets while a model is loaded or exported."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import diffusers
import pytest
import torch
from torch import nn

from magus_engines.backends.onnx_export import export_onnx
from magus_engines.diffusion import load
from magus_engines.diffusion.components import Component
from magus_engines.diffusion.recipe import Recipe, SampleBatch
from magus_engines.diffusion.repository import Repository
from magus_engines.layers.linear import CoarseInt8Linear, Int8Linear
from magus_engines.placement import Placement
from magus_engines.storage.cache import EngineCache
from magus_runtime.multimodal.processors.base import normalise
from tests.helpers import tiny_diffusion

CPU = torch.device("cpu")


def in_another_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


@pytest.mark.parametrize("kind", ["image", "video", "audio", "plug-in"])
def test_loading_a_generator_changes_nothing_for_other_threads(generators, tmp_path, kind):
    modality = "image" if kind == "plug-in" else kind
    folder = generators.get(kind) or tiny_diffusion.save_stable_diffusion(
        tmp_path, time_cond_proj_dim=8
    )
    pixels = torch.arange(255, dtype=torch.uint8).view(3, 5, 17)
    moments = {"image_mean": [0.481] * 3, "image_std": [0.268] * 3}

    def request():
        layer, filled = nn.Linear(2, 2), torch.zeros(1)
        nn.init.constant_(filled, 1)
        preprocessed = normalise([pixels], moments, Placement("torch", CPU, "fp32"))
        return layer.weight.dtype, layer.weight.device, filled.item(), preprocessed.sum().item()

    def look(module, name, part):
        if isinstance(part, nn.LayerNorm | nn.GroupNorm | nn.Embedding):
            seen.add(in_another_thread(request))

    wanted, seen = request(), set()
    recipe = Recipe(modality, str(folder), "bf16", **tiny_diffusion.RECIPES[modality])
    placement = load.place(recipe, "torch", "cpu")
    with nn.modules.module.register_module_module_registration_hook(look), torch.inference_mode():
        generator = load.load_generator(
            Repository(recipe.name), "", placement, EngineCache(0), ExitStack()
        )
        generator.sample(SampleBatch(recipe, ["a kite"], [0]))
    assert seen == {wanted}


@pytest.mark.parametrize("name", ["text_encoder", "transformer", "vae"])
def test_a_model_is_loaded_as_its_library_would(generators, name):
    component = Component(Repository(generators["video"]), name, Placement("torch", CPU, "bf16"))
    stock = component.model_class.from_pretrained(generators["video"] / name, dtype=torch.bfloat16)
    got, want = ({**dict(m.named_buffers()), **m.state_dict()} for m in (component.load(), stock))
    torch.testing.assert_close(got, want, atol=0, rtol=0)


def test_a_load_that_fails_leaves_the_default_dtype(generators, monkeypatch):
    monkeypatch.setattr(diffusers.UNet2DConditionModel, "from_config", lambda *_: 1 / 0)
    unet = Component(Repository(generators["image"]), "unet", Placement("torch", CPU, "bf16"))
    with pytest.raises(ZeroDivisionError):
        unet.load()
    assert torch.get_default_dtype() == torch.float32


def test_an_export_changes_nothing_for_other_threads(generators, tmp_path):
    x = torch.randn(2, 8)
    layers = [kind([torch.randn(4, 8)], None, CPU) for kind in (Int8Linear, CoarseInt8Linear)]
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(generators["image"])
    unet = pipeline.unet

    @torch.inference_mode()
    def request():
        texts = pipeline.encode_prompt("a kite", CPU, 1, False)[0]
        outputs = [unet(torch.ones(1, 4, 4, 4), 1, texts).sample, *(layer(x) for layer in layers)]
        flags = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled
        return [y.tolist() for y in outputs], flags, unet.conv_in

    class Traced(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = self.second = nn.ReLU()  # sharing makes the tracer wrap all submodules

        def forward(self, x):
            seen.append(in_another_thread(request))
            return self.second(self.first(x))

    wanted, seen = request(), []
    spec = SimpleNamespace(example=lambda: {"x": x}, dynamic_axes={"x": {0: "n"}}, outputs=["y"])
    export_onnx(spec, Traced(), tmp_path / "graph.onnx")
    assert seen == [wanted]
