"""Tiny random Qwen2.5-VL, Qwen3-VL and Qwen3.5, from pixels to logits, against Transformers."""

import asyncio
import json
import shutil
from contextlib import closing, contextmanager
from functools import cache
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from bench import random_qwen
from bench.forced import forced_logits, mean_kl
from magus import Magus
from magus_engines.backends.building import probe
from magus_engines.errors import ModelError
from magus_engines.layers.weight_loader import Weights
from magus_engines.models.registry import Checkpoint, parse_config
from magus_engines.placement import Placement
from magus_engines.runners.fused.runner import FusedDecoder
from magus_engines.storage.cache import EngineCache
from magus_runtime.llm.local import LocalModel, ModelOptions
from magus_runtime.llm.messages import Message, Prompt
from magus_runtime.media.clips import Video
from tests.engines.models.test_qwen2_5_omni import FORCED, FP32, frames, picture
from tests.helpers import videos
from tests.helpers.tiny_qwen import QWENS, StockQwen, save_qwen

IMAGE_TOKENS, MEDIA_TOKENS = 100, 1000
NATIVE = Placement("native", torch.device("cpu"), "int8")
CASES = {
    "text": ["What is it?"],
    "picture": [picture(230, 330), "What is it?"],
    "pictures scaled up and down": [picture(20, 31), picture(700, 450), "and", picture(30, 900)],
    "video with an odd frame": [Video(frames(5, 90, 130), 3.0), "What happens?"],
    "all kinds": [
        *("Is this ", Video(frames(6, 70, 100), 0.3), picture(150, 430)),
        *(Video(frames(2, 130, 90), 7.0), " the same?"),
    ],
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda name: save_qwen(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def stocks(folders):
    return cache(lambda name: StockQwen(folders(name), IMAGE_TOKENS))


@pytest.fixture(scope="module")
def wanted(stocks):
    return cache(lambda name, case: stocks(name).logits(CASES[case], FORCED))


def open_model(folder, placement=FP32, pool_tokens=2048, step_tokens=37):
    """By default, a step ends inside each picture."""
    options = ModelOptions(
        IMAGE_TOKENS, MEDIA_TOKENS, pool_tokens, step_tokens, 16, prefix_cache=True
    )
    return closing(LocalModel(Checkpoint.open(str(folder)), placement, options, EngineCache(2**30)))


def prompt_of(model, parts):
    return Prompt([Message("user", [p if isinstance(p, str) else model.prepare(p) for p in parts])])


def logits_of(model, case):
    return forced_logits(model, prompt_of(model, CASES[case]), FORCED)


def assert_close(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "torch") for name in QWENS),
        ("qwen3_vl", "onnx"),
        pytest.param("qwen2_5_vl", "onnx", marks=pytest.mark.slow),
    ],
)
def test_logits_match_transformers(folders, wanted, name, backend):
    with open_model(folders(name), Placement.resolve(backend, "cpu", "fp32")) as model:
        for case in CASES:
            assert_close(logits_of(model, case), wanted(name, case))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize(
    ("backend", "precision"), [("native", "int8"), ("torch", "int8"), ("torch", "bf16")]
)
def test_lower_precisions_stay_close(folders, wanted, name, backend, precision):
    with open_model(folders(name), Placement.resolve(backend, "cpu", precision)) as model:
        assert 1e-8 < mean_kl(wanted(name, "all kinds"), logits_of(model, "all kinds")) < 0.01


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_a_video_encoded_in_one_batch_matches_transformers(folders, wanted, name):
    case = "video with an odd frame"
    with (
        patch.dict("magus_runtime.llm.local._STEP_PIECES", cpu=16),
        open_model(folders(name), step_tokens=1024) as model,
    ):
        assert_close(logits_of(model, case), wanted(name, case))
        assert model.loop.steps_by_size.total() == len(FORCED)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_the_native_tower_differs_only_by_rounding(folders, name):
    checkpoint = Checkpoint.open(str(folders(name)))
    got, want = (
        probe(spec, spec.module(spec.weights))[0].unflatten(2, (-1, 96))  # a tap's features apart
        for placement in (NATIVE, FP32)
        for spec in checkpoint.config.towers(Weights(checkpoint, placement), IMAGE_TOKENS)
    )
    assert 1e-4 < ((got - want).norm(dim=(1, 3)) / want.norm(dim=(1, 3))).max() < 0.03


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_fused_under_cuda_graphs_it_matches_transformers(folders, wanted, fast_cuda, name):
    want = wanted(name, "all kinds")
    with open_model(folders(name), Placement.resolve("torch", "cuda", "fp32")) as model:
        got = logits_of(model, "all kinds").cpu()
        assert isinstance(model.loop.executor.decoder, FusedDecoder)
        assert model.warnings == []
    assert_close(got, want)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_a_video_file_is_shown_with_the_times_of_its_frames(folders, profile, tmp_path, name):
    path, encode, texts = tmp_path / "clip.mp4", LocalModel.encode, []
    videos.write(path, videos.scenes(("red", 8)))

    def encode_and_keep(model, prompt):
        texts.append(model.tokenizer.decode((encoded := encode(model, prompt)).tokens))
        return encoded

    with (
        patch.object(LocalModel, "encode", encode_and_keep),
        Magus(profile(name=folders(name), video_frames=4)) as magus,
    ):
        assert magus.ask("Is there a dog?", [path], threshold=0).text in ("yes", "no")
    assert any("<2.0 seconds><6.0 seconds>" in text for text in texts)  # of 1 and 3, 5 and 7


@contextmanager
def counting_rows(model):
    """Yields a list that gets the number of tokens in each step."""
    decoder, counts = model.loop.executor.decoder, []
    run = decoder.run
    with patch.object(decoder, "run", lambda step: counts.append(len(step.new_slots)) or run(step)):
        yield counts


def generate_together(model, stock, turns, num_tokens):
    """Checks each reply against Transformers' on that prompt alone. Returns the prompts."""
    prompts = [prompt_of(model, parts) for parts in turns]

    async def generate_all():
        session = model.session()
        return await asyncio.gather(
            *(session.generate(prompt, num_tokens, ignore_eos=True) for prompt in prompts)
        )

    for parts, reply in zip(turns, asyncio.run(generate_all()), strict=True):
        scores = stock.logits(parts, reply.tokens).log_softmax(1)[range(num_tokens), reply.tokens]
        assert_close(torch.tensor(reply.probabilities).log(), scores)
    return list(map(model.encode, prompts))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("has_root", [True, False], ids=["after their root", "at once"])
def test_siblings_prefill_their_shared_media_once(folders, stocks, name, has_root):
    media = [picture(230, 330), Video(frames(4, 70, 100), 2.0)]
    siblings = [[*media, text] for text in ("\nWho is it?", "\nWho was it?", "\nWhy?")]
    with open_model(folders(name)) as model, counting_rows(model) as counts:
        prompts = generate_together(model, stocks(name), [[*media, "What?"]] * has_root, 3)
        prompts += generate_together(model, stocks(name), siblings, 3)
        assert model.loop.executor.encoder.num_encoded == 3
    shared = prompts[0].spans[-1].stop
    assert sum(counts) <= shared + sum(len(prompt.tokens) - shared + 2 for prompt in prompts)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_a_preempted_batch_of_strangers_matches_transformers(folders, stocks, name):
    turns = [[Video(frames(3, 64 + i, 96), 2.0), "What?"] for i in range(3)]
    with open_model(folders(name)) as model:
        length = len(model.encode(prompt_of(model, turns[0])).tokens)
    with (
        open_model(folders(name), pool_tokens=2 * length + 24) as model,
        counting_rows(model) as counts,
    ):
        generate_together(model, stocks(name), turns, 32)
    assert 2 in counts
    assert sum(counts) > len(turns) * (length + 31)  # some were computed again


def as_modules_name_them(tensors, stock):
    return {key: weight.data for key, weight in stock.model.named_parameters()}


def with_experts_transposed(tensors, stock):
    return {k: x.mT.contiguous() if ".experts." in k else x for k, x in tensors.items()}


def with_fused_experts_and_a_draft_layer(tensors, stock):
    return as_modules_name_them(tensors, stock) | {"mtp.fc.weight": torch.zeros(2, 2)}


def with_repeated_prefixes(tensors, stock):
    def nested(key):
        key = key.replace("language_model.", "language_model." * 3)
        return key.replace("model.visual.", "model.language_model.visual.")

    return {nested(key): x for key, x in as_modules_name_them(tensors, stock).items()}


@pytest.mark.parametrize(
    ("name", "rewrite"),
    [
        ("qwen2_5_vl", as_modules_name_them),
        ("qwen3_vl_moe", with_experts_transposed),
        ("qwen3_5", with_repeated_prefixes),
        ("qwen3_5_moe", with_fused_experts_and_a_draft_layer),
    ],
)
def test_the_other_layout_reads_the_same(folders, stocks, wanted, tmp_path, name, rewrite):
    """Of the tensors, and of the processor, which Transformers now saves in one file."""
    copy = shutil.copytree(folders(name), tmp_path / "copy")
    saved = load_file(folders(name) / "model.safetensors")
    other = rewrite(saved, stocks(name))
    assert any(key not in other or other[key].shape != x.shape for key, x in saved.items())
    save_file(other, copy / "model.safetensors")
    for path in copy.glob("*preprocessor_config.json"):
        path.unlink()
    stocks(name).processor.save_pretrained(copy)
    with open_model(copy) as model:
        assert_close(logits_of(model, "all kinds"), wanted(name, "all kinds"))
    assert not Checkpoint.open(str(copy)).has_tensor("mtp.fc.weight")


def test_the_flat_config_that_qwen2_5_vl_was_released_with_means_the_same(folders):
    config = json.loads((folders("qwen2_5_vl") / "config.json").read_text())
    want = parse_config("", config)
    flat = config.pop("text_config") | config
    rope = flat.pop("rope_parameters")
    flat["rope_theta"] = rope["rope_theta"]
    flat["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    del flat["vision_config"]["rope_parameters"]
    assert parse_config("", flat) == want


@pytest.mark.parametrize("name", QWENS)
def test_what_a_config_leaves_out_is_transformers_default(name):
    stock = transformers.AutoConfig.for_model(name).to_dict()
    stock["text_config"].pop("tie_word_embeddings", None)  # it goes by the top level's
    assert parse_config("", {"model_type": name}) == parse_config("", stock)


@pytest.mark.parametrize(
    "change", [{"hidden_act": "relu"}, {"in_channels": 4}, {"deepstack_visual_indexes": [2, 0]}]
)
def test_a_tower_that_is_not_implemented_is_refused(change):
    with pytest.raises(ModelError, match=f"{next(iter(change))} is"):
        parse_config("some/model", {"model_type": "qwen3_vl", "vision_config": change})


@pytest.mark.parametrize("name", ["qwen3-vl-tiny", "qwen3.5-tiny"])
def test_a_benchmarks_checkpoint_is_one_model_to_both_sides(tmp_path, name):
    with patch.object(random_qwen, "_SHARD_WEIGHTS", 500_000):
        folder = random_qwen.save(tmp_path, name)
    assert len(list(folder.glob("*.safetensors"))) > 1
    want = StockQwen(folder, IMAGE_TOKENS).logits(CASES["all kinds"], FORCED)
    assert 0.5 < want.std() < 2
    with open_model(folder) as model:
        assert_close(logits_of(model, "all kinds"), want)
    with open_model(folder, NATIVE) as model:
        assert 1e-8 < mean_kl(want, logits_of(model, "all kinds")) < 0.01
