import gc
import itertools
import json
import os
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import torch
from PIL import Image

from bench.reference import Reference
from magus.cli.app import main
from magus.profiles import load_profile
from magus.service import Service
from magus_engines.placement import Placement
from magus_kernels import dispatch
from tests.helpers import tiny, tiny_retrieval

collect_ignore = [] if torch.cuda.is_available() else ["gpu"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--real-card", action="store_true", help="run only the stand-in's tests, on the GPU"
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--real-card"):
        items[:] = [item for item in items if {"fake_cuda", "fast_cuda"} & {*item.fixturenames}]


@pytest.fixture(scope="session", autouse=True)
def _own_engine_cache(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    if (
        "PYTEST_XDIST_WORKER" in os.environ
    ):  # one for all workers, so that each engine is built once
        folder = folder.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAGUS_CACHE", str(folder / "cache"))
        yield


@pytest.fixture(scope="session")
def shared_data():
    if not (folder := os.environ.get("MAGUS_TEST_DATA")):
        pytest.skip("MAGUS_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    return tiny.save_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="session")
def tiny_qwen2(tmp_path_factory):
    return tiny.save_qwen2(tmp_path_factory.mktemp("qwen2"))


@pytest.fixture(scope="session")
def generators(tmp_path_factory):
    """A tiny pipeline's folder for each modality."""
    from bench import random_wan  # the GPU host may lack diffusers
    from tests.helpers import tiny_diffusion

    return {
        "image": tiny_diffusion.save_stable_diffusion(tmp_path_factory.mktemp("sd")),
        "video": random_wan.save(tmp_path_factory.mktemp("wan"), "tiny"),
        "audio": tiny_diffusion.save_audioldm(tmp_path_factory.mktemp("audioldm")),
    }


@pytest.fixture(scope="session")
def tiny_clap(tmp_path_factory):
    from tests.helpers import tiny_clap

    return tiny_clap.save(tmp_path_factory.mktemp("clap"))


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    return tiny_retrieval.save(tmp_path_factory.mktemp("siglip"), "siglip")


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    return tiny_retrieval.save(tmp_path_factory.mktemp("clip"), "clip")


@pytest.fixture
def index_keys(tiny_siglip, hearing_keys, tmp_path, monkeypatch):
    """For `profile`. The test has a cache of its own, so that it starts with no index."""
    monkeypatch.setenv("MAGUS_CACHE", str(tmp_path / "cache"))
    return hearing_keys | {"long_video__retrieval": tiny_siglip}


@pytest.fixture(scope="session")
def hearing_keys(tiny_clap):
    return {"hearing__speech": "openai/whisper-tiny", "hearing__sound": tiny_clap}


@pytest.fixture(scope="session")
def generator_keys(generators, hearing_keys):
    """For `profile`: the tiny pipelines, and ears to judge their sound with."""
    from tests.helpers.tiny_diffusion import RECIPES

    sections = {name: keys | {"name": generators[name]} for name, keys in RECIPES.items()}
    keys = {f"{name}__{k}": v for name, section in sections.items() for k, v in section.items()}
    return keys | hearing_keys | {"video_frames": 2}


@pytest.fixture(scope="session")
def reference(tiny_vlm):
    return Reference(str(tiny_vlm))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    sizes = [(200, 150), (93, 171), (64, 64)]
    for seed, size in enumerate(sizes):
        blobs = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
        Image.fromarray(blobs).resize(size).save(folder / f"{seed}.png")
    return sorted(folder.iterdir())


@pytest.fixture
def profile(profile_in, tmp_path):
    return profile_in(tmp_path)


@pytest.fixture(scope="session")
def profile_in(tiny_vlm):
    """Writes a profile of the tiny model in fp32. A keyword is `section__key`, or a bare key."""
    sections = load_profile("small").model_dump(include={"model", "search", "runtime"})
    full_names = {key: f"{section}.{key}" for section, keys in sections.items() for key in keys}
    defaults = {"name": tiny_vlm, "backend": "torch", "device": "cpu", "precision": "fp32"}
    defaults |= {"advice_tokens": 5, "answer_tokens": 6, "rewrite_tokens": 4}
    defaults |= {"task": "answer"}  # random weights make random plans
    defaults |= {"expansion": "selector"}  # so that a question on a few blobs grows a tree
    serial = itertools.count()

    def write(folder, /, **changes):
        path = folder / f"profile{next(serial)}.toml"
        settings = (defaults | changes).items()
        names = {key: full_names.get(key, key.replace("__", ".")) for key, _ in settings}
        path.write_text(
            "".join(f"{names[k]} = {json.dumps(v, default=str)}\n" for k, v in settings)
        )
        return path

    return lambda folder: partial(write, folder)


@pytest.fixture
def service(profile):
    with ExitStack() as stack:
        yield lambda **changes: stack.enter_context(
            closing(Service(load_profile(profile(**changes))))
        )


@pytest.fixture
def load(service):
    """Loads the tiny model, and after the test audits its pool."""
    models = []

    def load_model(**changes):
        models.append(service(**changes).model())
        return models[-1]

    yield load_model
    for model in models:
        model.close()
        assert model.loop.scheduler.tree.violations() == []
        assert model.loop.scheduler.tree.num_held == 0


@pytest.fixture
def as_on_gpu(monkeypatch):
    """The GPU backends on the CPU: TensorRT's stand-in, and I/O binding on the CPU provider."""
    from magus_engines import backends
    from magus_engines.backends import onnx
    from tests.helpers import fake_tensorrt

    cpu = torch.device("cpu")
    monkeypatch.setattr(Placement, "resolve", lambda name, _, bits, *__: Placement(name, cpu, bits))
    monkeypatch.setattr(backends, "tensorrt_module_name", lambda: fake_tensorrt.__name__)
    monkeypatch.setattr(onnx, "OnnxGraph", lambda path, **_: onnx.BoundOnnxGraph(path, cpu))


@pytest.fixture
def run_magus(monkeypatch, capsys):
    """Runs the command in this process, for (exit status, stdout, stderr)."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["magus", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def triton_device(monkeypatch):
    """Where the Triton kernels run: the GPU, or else the CPU through the interpreter."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        return torch.device("cuda")
    monkeypatch.setattr("magus_kernels.dispatch.TRITON_DEVICE_TYPES", {"cpu"})
    return torch.device("cpu")


class _RealCard:
    """A test runs up to where it reads the record that only the stand-in keeps."""

    def reset(self):
        pass

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        pytest.skip(f"only the stand-in card records {name}")


def _fake_card(request, twins):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        if not request.config.getoption("--real-card"):
            pytest.skip("Triton compiles for the real card here")
        yield _RealCard()
        return
    from tests.helpers.fake_cuda import installed

    gc.freeze()  # the GPU branches collect garbage often, which takes a second with all imports
    with installed(twins) as card:
        yield card
    gc.unfreeze()
    assert card.races == []


@pytest.fixture
def fake_cuda(request):
    """A card that computes on the CPU, with Triton's kernels in the interpreter."""
    yield from _fake_card(request, twins=False)


@pytest.fixture
def fast_cuda(request):
    """As `fake_cuda`, with each kernel's torch twin in its place."""
    yield from _fake_card(request, twins=True)


@pytest.fixture(autouse=True)
def _triton_is_trusted_anew():
    yield
    dispatch.FAULTS.clear()
