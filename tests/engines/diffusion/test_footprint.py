"""The estimates of activations against the peak of live tensors, at the real shapes."""

from types import SimpleNamespace

import pytest
import torch

from magus.profiles import load_profile
from magus_engines.diffusion import audioldm, stable_diffusion, wan
from magus_engines.diffusion.footprint import footprint
from magus_engines.diffusion.recipe import Recipe
from magus_engines.diffusion.wan_vae import WanVae
from magus_engines.placement import Placement
from magus_runtime.auxiliary.sound import _WINDOW_BYTES
from magus_runtime.auxiliary.speech.whisper import Whisper
from tests.helpers import real_shapes
from tests.helpers.live_bytes import peak_bytes

META = torch.device("meta")


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def estimated(profile, modality, backend="torch"):
    """The recipe, its models with the denoiser in bf16, and its footprint."""
    recipe = Recipe(modality, **load_profile(profile).generators[modality])
    _, models = real_shapes.on_meta(recipe.name)
    for name in models.keys() & {"unet", "transformer"}:
        torch.nn.Module.to(models[name], torch.bfloat16)
    repository = SimpleNamespace(
        num_weights=lambda: {name: model.num_parameters() for name, model in models.items()},
        config=lambda name: models[name].config,
    )
    placement = Placement(backend, torch.device("cuda"), "bf16")
    return recipe, models, footprint(repository, recipe, placement)


def assert_covers(estimate_bytes, work, slack=1.3):
    assert 1 <= estimate_bytes / peak_bytes(work) <= slack


@pytest.mark.parametrize(("profile", "modality"), [("small", "video"), ("paper", "image")])
def test_wan_denoising(profile, modality):
    recipe, models, sizes = estimated(profile, modality)
    shape = 2 + (recipe.frames - 1) // 4, recipe.height // 8, recipe.width // 8  # with a reference
    inputs = empty(2, 16, *shape), empty(2), empty(2, 512, 4096), empty(1, 96, *shape)
    assert_covers(sizes.denoising_bytes, lambda: wan._predict(models["transformer"], *inputs))


@pytest.mark.parametrize(
    ("modality", "backend"), [("image", "torch"), ("video", "torch"), ("video", "tensorrt")]
)
def test_wan_decoding(modality, backend):
    recipe, models, sizes = estimated("paper", modality, backend)

    class Components:
        device, placement = META, SimpleNamespace(backend=backend)

        def __getitem__(self, name):
            return SimpleNamespace(outline=lambda: models[name])

        def graph(self, name, component, forward, *_):
            return lambda *inputs: forward(models[component], *inputs)

    # Chunks after the third repeat it, and only add their frames.
    latents = empty(1, 16, min(3, recipe.frames), recipe.height // 8, recipe.width // 8)
    frames_bytes = 2 * empty(3, recipe.frames - 1, recipe.height, recipe.width).nbytes
    assert_covers(sizes.decoding_bytes - frames_bytes, lambda: WanVae(Components()).decode(latents))


def test_stable_diffusion():
    _, models, sizes = estimated("small", "image")
    latents = empty(1, 4, 64, 64)
    inputs = latents, empty(1), empty(1, 77, 1024)
    assert_covers(sizes.denoising_bytes, lambda: stable_diffusion._predict(models["unet"], *inputs))
    assert_covers(sizes.decoding_bytes, lambda: stable_diffusion.decode(models["vae"], latents))


def test_audioldm():
    _, models, sizes = estimated("paper", "audio")
    inputs = empty(2, 8, 250, 16), empty(2), empty(2, 512)

    def decode():
        audioldm._vocode(models["vocoder"], *stable_diffusion.decode(models["vae"], inputs[0][:1]))

    assert_covers(sizes.decoding_bytes, decode)
    # Its top level has no attention.
    assert_covers(sizes.denoising_bytes, lambda: audioldm._predict(models["unet"], *inputs), 2)


def test_wans_text_encoder():
    _, models, sizes = estimated("paper", "video")
    encoder = models["text_encoder"].bfloat16()
    matrix_bytes = max(m.weight.nbytes for m in encoder.modules() if isinstance(m, torch.nn.Linear))
    assert "text_encoder" not in sizes.weight_bytes
    tokens = empty(1, 512, dtype=torch.long)
    assert_covers(sizes.text_bytes - matrix_bytes, lambda: encoder(tokens), slack=2)


def test_the_listeners():
    whisper = real_shapes.on_meta("openai/whisper-small").model
    said = empty(1, whisper.config.max_target_positions, dtype=torch.long)
    assert_covers(
        Whisper("", None, META)._working_bytes(whisper.config),
        lambda: whisper(empty(1, 80, 3000), decoder_input_ids=said, use_cache=True),
        slack=1.6,
    )
    clap = real_shapes.on_meta("laion/clap-htsat-unfused").eval()
    assert_covers(_WINDOW_BYTES, lambda: clap.get_audio_features(empty(1, 1, 1001, 64)))
