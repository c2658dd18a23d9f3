"""fp32 means fp32: no reference and no fp32 convolution is left to a card's TF32."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from torch import nn

from magus_engines.backends.building import keep_export
from magus_engines.diffusion.components import Components
from magus_engines.diffusion.repository import Repository
from magus_engines.diffusion.stable_diffusion import decode
from magus_engines.placement import Placement
from magus_engines.storage.cache import EngineCache
from magus_engines.utils.tf32 import without_tf32


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 3, stride=2, padding=1, dilation=2, groups=2), (2, 4, 11)),
        (nn.Conv2d(4, 6, (3, 2), stride=(1, 2), bias=False), (2, 4, 7, 9)),
        (nn.Conv3d(4, 6, 3, padding=(0, 1, 2)), (1, 4, 5, 5, 5)),
        (nn.ConvTranspose1d(4, 6, 4, 3, 1, output_padding=2, groups=2, dilation=3), (2, 4, 11)),
    ],
)
def test_a_convolution_refuses_tf32_by_itself_and_gives_the_same(layer, shape, monkeypatch):
    def record(*args, allow_tf32, **kwargs):
        flags.append((allow_tf32, torch.backends.cudnn.allow_tf32))
        return convolve(*args, allow_tf32=allow_tf32, **kwargs)

    x, flags, convolve = torch.randn(shape), [], torch._convolution
    wanted = layer(x)
    monkeypatch.setattr(torch, "_convolution", record)
    without_tf32(nn.Sequential(layer))
    torch.testing.assert_close(layer(x), wanted)
    assert flags == [(False, True)]


def test_the_reference_for_a_vae_engine_is_not_computed_on_the_card(
    generators, tmp_path, monkeypatch
):
    def export(spec, cache, resources):
        def module(weights):
            devices.append(weights.placement.device.type)
            return spec.module(weights)

        keep_export(replace(spec, module=module), cache)

    monkeypatch.setattr("magus_engines.diffusion.components.load_graph", export)
    placement, devices = Placement("tensorrt", torch.device("cuda"), "bf16"), []
    cache, repository = EngineCache(2**30, tmp_path), Repository(str(generators["image"]))
    components = Components(repository, "image.name", placement, cache, ExitStack(), placement)
    components.graph("VAE decoder", "vae", decode, {"latents": (1, 4, 4, 4)}, ["pixels"])
    assert devices == ["cpu"]
    assert list(tmp_path.glob("*/reference.safetensors"))
