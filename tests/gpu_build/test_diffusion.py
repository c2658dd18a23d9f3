"""Building a real TensorRT-RTX engine from every graph that a generator runs."""

from contextlib import ExitStack

import pytest
import tensorrt_rtx_bindings as trt
import torch
from PIL import Image

from magus_engines.backends.onnx_export import export_onnx
from magus_engines.backends.tensorrt_build import build_engine
from magus_engines.diffusion import components, load
from magus_engines.diffusion.recipe import Recipe, SampleBatch
from magus_engines.diffusion.repository import Repository
from magus_engines.placement import Placement
from tests.helpers import tiny_diffusion

NUM_GRAPHS = {"image": 3, "video": 5, "audio": 3}


@pytest.mark.parametrize("modality", NUM_GRAPHS)
def test_every_graph_builds(generators, tmp_path, monkeypatch, modality):
    specs = []

    def record(spec, *_):
        specs.append(spec)
        return spec.module(spec.weights)

    monkeypatch.setattr(components, "load_graph", record)
    recipe = Recipe(modality, str(generators[modality]), "auto", **tiny_diffusion.RECIPES[modality])
    placement = Placement("tensorrt", torch.device("cpu"), "bf16")
    generator = load.load_generator(Repository(recipe.name), "", placement, None, ExitStack())
    with torch.no_grad():
        generator.sample(SampleBatch(recipe, ["a kite"], [0], Image.new("RGB", (32, 32))))

    assert len(specs) == NUM_GRAPHS[modality]
    for spec in specs:
        export_onnx(spec, spec.module(spec.weights), tmp_path / "graph.onnx")
        build_engine(
            trt, spec, tmp_path / "graph.onnx", tmp_path / "graph.engine", tmp_path / "timings"
        )
        assert (tmp_path / "graph.engine").stat().st_size > 0
