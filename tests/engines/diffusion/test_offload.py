"""What of a generator is on the card, and in which precision it computes there."""

import shutil
from contextlib import ExitStack

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from magus import MagusError
from magus_engines.diffusion import components, load
from magus_engines.diffusion.recipe import Recipe, SampleBatch
from magus_engines.diffusion.repository import Repository
from magus_engines.diffusion.sampling import Sampler
from magus_engines.storage.cache import EngineCache
from tests.helpers import fake_cuda, tiny_diffusion


def sample(modality, folder, device, precision="fp32", batches=1, **options):
    keys = tiny_diffusion.RECIPES[modality] | {"steps": 2}
    recipe = Recipe(modality, str(folder), precision, **keys)
    placement = load.place(recipe, "torch", device)
    generator = load.load_generator(
        Repository(recipe.name), "", placement, EngineCache(0), ExitStack(), **options
    )
    batch = SampleBatch(recipe, ["a kite"], [0], Image.new("RGB", (32, 32), "red"))
    with torch.inference_mode():
        return [generator.sample(batch).arrays[0] for _ in range(batches)][-1]


@pytest.fixture
def loaded(monkeypatch):
    """Each model and pipeline that the libraries give."""

    def record(*args, **options):
        result = from_pretrained(*args, **options)
        models.append(result[0] if options.get("output_loading_info") else result)
        return result

    models, from_pretrained = [], components._from_pretrained
    monkeypatch.setattr(components, "_from_pretrained", record)
    return models


@pytest.mark.parametrize("kind", ["image", "video", "audio", "plug-in"])
def test_on_a_cramped_card(generators, tmp_path, loaded, monkeypatch, kind):
    modality = "image" if kind == "plug-in" else kind
    folder = generators.get(kind) or tiny_diffusion.save_stable_diffusion(
        tmp_path, time_cond_proj_dim=8
    )
    wanted = sample(modality, folder, "cpu")
    loaded.clear()
    nums_on_card, without_tf32, convolve = set(), [], torch._convolution

    def before_forward(module, _):
        if isinstance(module, nn.modules.conv._ConvNd) and not module.weight.is_meta:
            without_tf32.append(False)
            nums_on_card.add(sum(model.device.type == "cuda" for model in loaded))

    def record(*args, allow_tf32, **kwargs):
        without_tf32[-1] = not allow_tf32
        return convolve(*args, allow_tf32=allow_tf32, **kwargs)

    monkeypatch.setattr(torch, "_convolution", record)
    with fake_cuda.installed():
        with nn.modules.module.register_module_forward_pre_hook(before_forward):
            got = sample(modality, folder, "cuda", batches=2, takes_turns=True)
        encoder = next(each.text_encoder for each in loaded if hasattr(each, "text_encoder"))
        assert not any(weight.is_cuda for weight in encoder.parameters() if weight.dim() == 2)
    np.testing.assert_allclose(got, wanted, atol=2e-4)
    assert nums_on_card == {1}
    assert without_tf32
    assert all(without_tf32)


def test_a_text_encoder_past_the_range_of_fp16_is_right_beside_an_fp16_denoiser(
    generators, tmp_path
):
    folder = shutil.copytree(generators["video"], tmp_path / "wan")
    path = folder / "text_encoder/model.safetensors"
    weights = {
        name: x * 1e3 if ".wi_" in name else x.clone() for name, x in load_file(path).items()
    }
    save_file(weights, path, {"format": "pt"})
    full, half = (sample("video", folder, "cpu", precision) for precision in ("fp32", "fp16"))
    assert np.abs(half - full).mean() < 0.1 * full.std()


def test_latents_that_overflowed_are_an_error():
    scheduler = diffusers.DDIMScheduler(clip_sample=False)
    sampler = Sampler(scheduler, lambda _: torch.zeros(1, 1), torch.device("cpu"))
    batch, latents = SampleBatch(Recipe("image", "sd", "fp16", 1, 0), ["a"], [0]), torch.zeros(1, 2)
    with pytest.raises(MagusError, match=r"set image\.precision to fp32"):
        sampler.denoise(batch, lambda x, *_: [x + torch.inf], sampler.schedule(1), latents, [])
