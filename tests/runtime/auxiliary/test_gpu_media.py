"""Retrieval, hearing and the generators on the stand-in card, against themselves on the CPU."""

import asyncio
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from magus import Magus, open_media
from magus.library import Library
from magus.pipeline.trace import RequestTrace
from magus_engines.diffusion import offload
from magus_runtime.media import dali
from magus_runtime.media.clips import Sound
from tests.engines.models.test_gpu_models import prompt_of, together
from tests.helpers import tiny_diffusion, videos

PRODUCT = [Path(__file__).parents[3] / name for name in ("magus", "runtime", "engines", "kernels")]
# These tests are not about the decoder, which loads soonest like this.
PLAIN = {"fused_decoder": False, "cuda_graphs": False}
DEVICES = ("cuda", "cpu")
STEPS = 4
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def _without_dali(monkeypatch):
    monkeypatch.setattr("magus_runtime.media.has_dali", lambda: False)


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    scenes = videos.scenes(("red", 6), ("green", 4), ("blue", 8), ("yellow", 4))
    return videos.write(tmp_path_factory.mktemp("story") / "a.mp4", scenes, "libvpx-vp9")


@pytest.fixture
def find(service, index_keys, story, tmp_path, monkeypatch):
    def ranges(device, **keys):
        monkeypatch.setenv("MAGUS_CACHE", str(tmp_path / device))  # or they would share an index
        own, trace = service(**index_keys | keys, device=device), RequestTrace()
        found, *outcome = Library(own).find("green", [story], own.settings({}), trace, top=3)
        assert (outcome, trace.warnings) == ([1, []], [])
        return [(each.start_s, each.end_s, each.score) for each in found]

    return ranges


@pytest.mark.parametrize("retrieval", ["tiny_siglip", "tiny_clip"])
def test_an_index_is_built_and_searched(request, retrieval, fake_cuda, find):
    keys = {"long_video__retrieval": request.getfixturevalue(retrieval)}
    want = find("cpu", **keys)
    assert fake_cuda.num_launches == 0
    np.testing.assert_allclose(find("cuda", **keys, long_video__precision="fp32"), want, atol=1e-3)
    assert fake_cuda.num_launches > 0


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_retrieval_in_fewer_bits_scores_alike(fast_cuda, find, precision):
    got, want = find("cuda", long_video__precision=precision), find("cpu")
    assert 0 < abs(got[0][2] - want[0][2]) < 0.02


def test_dali_is_given_the_card(fast_cuda, find, monkeypatch):
    pytest.importorskip("nvidia.dali")
    asked, pipeline = [], dali._pipeline
    monkeypatch.setattr("magus_runtime.media.has_dali", lambda: True)
    monkeypatch.setattr(dali, "_pipeline", lambda device: asked.append(device) or pipeline("cpu"))
    got, want = find("cuda", long_video__precision="fp32"), find("cpu")
    assert asked == ["cuda", "cuda"]  # for its frames, and for its print
    assert got[0][2] == pytest.approx(want[0][2], abs=0.02)


def test_a_long_video_is_answered(fast_cuda, profile, index_keys, story, tmp_path, monkeypatch):
    keys = index_keys | {"task": "long-video", "long_video__precision": "fp32"}
    results = []
    for device in DEVICES:
        monkeypatch.setenv("MAGUS_CACHE", str(tmp_path / device))
        with Magus(profile(**keys, device=device, long_video__max_actions=3)) as magus:
            results.append(magus.ask("What is in the green scene?", story))
    got, want = ((r.text, [(e.start_s, e.end_s) for e in r.evidence], r.warnings) for r in results)
    assert got == want
    assert results[0].evidence
    assert results[0].usage.backends["retrieval"] == "torch cuda fp32"


@pytest.fixture
def hear(fast_cuda, service, hearing_keys):
    def text_on_both(source):
        perceptions = (service(**hearing_keys, **PLAIN, device=d).models()[1] for d in DEVICES)
        got, want = (perception.perceive(source) for perception in perceptions)
        assert (got.parts, got.warnings) == (want.parts, [])
        assert got.backends == dict.fromkeys(["speech", "sound"], "torch cuda fp32")
        return "".join(got.parts)

    return text_on_both


def test_noise_is_named_and_not_transcribed(hear):
    text = hear(Sound(np.random.default_rng(0).normal(0, 0.1, 48_000).astype(np.float32), 48_000))
    assert "sounds like" in text
    assert "no clear speech" in text


@SLOW
def test_speech_is_transcribed(shared_data, hear):
    folder = shared_data / "data/audio"
    rows = map(json.loads, (folder / "clips.jsonl").read_text().splitlines())
    row = min((row for row in rows if "transcript" in row), key=lambda r: len(r["transcript"]))
    assert "Transcript of the recording" in hear(open_media(folder / row["file"]))


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    """Our own loop does not take a UNet that is told its guidance."""
    return tiny_diffusion.save_stable_diffusion(
        tmp_path_factory.mktemp("lcm"), time_cond_proj_dim=8
    )


@pytest.fixture
def studio(generator_keys, plugin, fast_cuda, service, photos):
    """Gives a function that makes two samples, as numbers from -1 to 1, and says what ran."""

    def load(generator, device, precision):
        modality = generator.replace("plugin", "image")
        recipe = {"precision": precision, "steps": STEPS}
        recipe |= {"name": plugin} if generator == "plugin" else {}
        keys = generator_keys | {f"{modality}__{key}": value for key, value in recipe.items()}
        synthesizer = service(**keys, **PLAIN, device=device).models().synthesizer

        def make(from_picture):
            picture = open_media(photos[0]) if from_picture and modality != "audio" else None
            made = asyncio.run(synthesizer.synthesize(modality, ["a cat", "rain"], [1, 2], picture))
            return np.stack([numbers_of(each) for each in made.outputs]), {*made.backends.values()}

        return make

    return load


def numbers_of(output):
    if output.kind == "audio":
        return output.samples
    return (output.pixels() if output.kind == "image" else output.frames) / 127.5 - 1


@pytest.mark.parametrize("generator", ["image", "video", "audio", "plugin"])
def test_a_generator_makes_the_same_and_we_add_no_wait_to_its_steps(studio, fast_cuda, generator):
    on_card, on_cpu = (studio(generator, device, "fp32") for device in DEVICES)
    for from_picture in (True, False):
        fast_cuda.reset()
        (got, backends), (want, _) = on_card(from_picture), on_cpu(from_picture)
        assert backends == {"torch cuda fp32"}
        np.testing.assert_allclose(
            got, want, atol=0.01 * (want.std() if generator == "audio" else 1)
        )
        assert np.abs(want[0] - want[1]).mean() > 0.1 * want.std()

    # Of the second run, which loaded nothing. The schedulers of diffusers wait in every step, and
    # a text encoder for each of its weights, before the first.
    ours = Counter(
        (sync.file, sync.line)
        for sync in fast_cuda.syncs
        if any(map(Path(sync.file).is_relative_to, PRODUCT)) and sync.file != offload.__file__
    )
    assert len(fast_cuda.syncs) > STEPS > max(ours.values(), default=0), ours


@pytest.mark.parametrize(
    "generator", ["image", *(pytest.param(g, marks=SLOW) for g in ("video", "audio", "plugin"))]
)
def test_a_generator_in_the_cards_own_precision_is_close(studio, generator):
    got, backends = studio(generator, "cuda", "auto")(from_picture=True)
    want, _ = studio(generator, "cpu", "fp32")(from_picture=True)
    assert "torch cuda bf16" in backends
    assert 0 < np.abs(got - want).mean() < 0.2 * want.std()


@pytest.mark.parametrize("stream_priority", [True, pytest.param(False, marks=SLOW)])
def test_answers_have_priority_over_diffusion_and_indexing(
    generator_keys, index_keys, story, fast_cuda, service, stream_priority
):
    keys = generator_keys | index_keys | PLAIN | {"image__steps": 2, "image__precision": "fp32"}
    shared = service(**keys, device="cuda", stream_priority=stream_priority)
    model, _, synthesizer = shared.models()
    fast_cuda.reset()
    together(
        model.session().generate(prompt_of(model), 4),
        synthesizer.synthesize("image", ["a cat"], [1]),
        asyncio.to_thread(shared.indexer.frames, story),
    )
    assert fast_cuda.priorities.pop("magus-steps") == {-1 if stream_priority else 0}
    assert list(fast_cuda.priorities.values()) == [{0}, {0}]
