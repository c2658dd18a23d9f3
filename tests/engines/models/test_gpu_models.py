"""Every language model on the stand-in card, against itself on the CPU."""

import asyncio
import json
import shutil
from functools import cache, partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from bench import calibrate, random_omni
from magus import Magus
from magus_engines.runners.fused.runner import FusedDecoder
from magus_runtime.core.sampling import SamplingParams
from magus_runtime.llm.calls import TokenCallback
from magus_runtime.llm.messages import Message, Prompt
from magus_runtime.media.clips import Video
from tests.engines.models.test_qwen2_5_omni import frames, picture, sound

SMALL = {"kv_pool_tokens": 2048, "step_tokens": 160}
PICTURE = picture(90, 130)
MEDIA = {
    "smolvlm": [[], [PICTURE]],
    "omni": [[], [PICTURE], [sound(20_000)], [Video(frames(4, 56, 84), 2.0, sound(30_000))]],
    "qwen2": [[]],
    "llama": [[]],
}
# Of log-probabilities. Apart from fp32, the card's activations are in bf16.
TOLERANCE = {"fp32": 1e-4, "bf16": 0.15, "int8": 0.15, "int4": 0.15}


def in_one_file(source, target):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    shards = map(load_file, source.glob("*.safetensors"))
    tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
    save_file(tensors, target / "model.safetensors")
    return tensors


def save_llama(qwen2, folder):
    """Qwen2 without its biases."""
    tensors = in_one_file(qwen2, folder)
    save_file({k: v for k, v in tensors.items() if "bias" not in k}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_gptq(source, folder):
    covariances = {
        name.removesuffix(".weight"): torch.eye(weight.shape[1])
        for name, weight in in_one_file(source, folder / "whole").items()
        if "model.layers." in name and name.endswith("_proj.weight")
    }
    calibrate.save_gptq(folder / "whole", folder / "rounded", covariances, 32)
    return folder / "rounded"


@pytest.fixture(scope="module")
def checkpoint(tiny_vlm, tiny_qwen2, tmp_path_factory):
    @cache
    def folder(family, is_gptq=False):
        new = tmp_path_factory.mktemp(family)
        if is_gptq:
            return save_gptq(folder(family), new)
        if family == "omni":
            return random_omni.save(new, "tiny")
        if family == "llama":
            return save_llama(tiny_qwen2, new / "model")
        return tiny_vlm if family == "smolvlm" else tiny_qwen2

    return folder


def prompt_of(model, media=(), text="What is it?"):
    return Prompt([Message("user", [*map(model.prepare, media), text])])


def together(*calls):
    async def gather():
        return await asyncio.gather(*calls)

    return asyncio.run(gather())


def log_probabilities(model, media):
    """Of forced replies and of options, for siblings on a prefix that takes several steps."""
    request, preamble = model.session(), "Look at it, and take your time. " * 20
    prompts = [prompt_of(model, media, preamble + end) for end in ("Why?", "Where is it?")]
    *replies, choice = together(
        *(request.generate(prompt, 5, {"const": "a red kite in the wind"}) for prompt in prompts),
        request.choose(prompts[0], "ABC"),
    )
    return np.log([p for r in replies for p in r.probabilities] + choice.raw_probabilities)


def assert_same_scores(on_card, on_cpu, family, tolerance):
    for media in MEDIA[family]:
        got, want = (log_probabilities(model, media) for model in (on_card, on_cpu))
        np.testing.assert_allclose(got, want, atol=tolerance, rtol=0)
        assert want.std() > 2 * tolerance


# These hold each family and each precision. The other pairs are slow.
_QUICK = {
    "fused": ["smolvlm fp32", "omni bf16", "qwen2 int4", "llama int8"],
    "plain": ["smolvlm bf16", "omni fp32", "qwen2 int8"],
}


@pytest.mark.parametrize(
    ("decoder", "family", "precision"),
    [
        pytest.param(d, f, p, marks=[] if f"{f} {p}" in _QUICK[d] else [pytest.mark.slow])
        for d in _QUICK
        for f in MEDIA
        for p in TOLERANCE
    ],
)
def test_a_model_scores_as_on_the_cpu(checkpoint, fast_cuda, load, decoder, family, precision):
    keys = SMALL | {"name": checkpoint(family, precision == "int4"), "precision": precision}
    on_card = load(**keys, device="cuda", fused_decoder=decoder == "fused")
    assert_same_scores(on_card, load(**keys), family, TOLERANCE[precision])
    assert (set(on_card.backends.values()), on_card.warnings) == ({f"torch cuda {precision}"}, [])
    assert isinstance(on_card.loop.executor.decoder, FusedDecoder) == (decoder == "fused")


def every_kind_of_call(model, num_tokens, media=()):
    """The replies, and the likeliest tokens at each place of the last with their scores."""
    request, prompt, top = model.session(), prompt_of(model, media), []
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 50}
    sampled = partial(request.generate, prompt, num_tokens, ignore_eos=True)
    on_token = TokenCallback(lambda *seen: top.append(seen), num_alternatives=3)
    replies = together(
        request.generate(prompt, num_tokens, ignore_eos=True),
        request.generate(prompt, num_tokens, schema),
        request.generate(prompt, num_tokens, schema, sampling=SamplingParams(0.8, 0.7)),
        *(sampled(sampling=SamplingParams(0.8, 0.3, s)) for s in (1, 2)),
        sampled(sampling=SamplingParams(0.8), on_token=on_token),
    )
    return [reply.tokens for reply in replies], top


def test_grammars_nuclei_and_alternatives_pick_as_on_the_cpu(fast_cuda, load):
    (got, got_top), (want, want_top) = (
        every_kind_of_call(load(**SMALL, device=device), 5) for device in ("cuda", "cpu")
    )
    assert got == want
    assert len(set(map(tuple, got))) > 4
    np.testing.assert_allclose(got_top, want_top, atol=1e-4, rtol=0)
    assert np.shape(got_top) == (5, 2, 4)


@pytest.mark.parametrize(
    ("family", "keys"), [("smolvlm", {}), ("omni", {}), ("smolvlm", {"fused_decoder": False})]
)
def test_the_host_waits_once_a_step(checkpoint, fast_cuda, load, family, keys):
    """Whatever the calls ask for, and though the first step runs the towers."""
    model = load(name=checkpoint(family), device="cuda", precision="bf16", **keys)
    media = [source for case in MEDIA[family] for source in case]
    every_kind_of_call(model, 1, media)  # whatever is done only once
    unseen = [picture(90, 131), *([sound(20_001)] if family == "omni" else [])]
    fast_cuda.reset()
    earlier_steps = sum(model.loop.steps_by_size.values())
    every_kind_of_call(model, 6, unseen)
    num_steps = sum(model.loop.steps_by_size.values()) - earlier_steps  # a call may join late
    assert {sync.what for sync in fast_cuda.syncs} == {"Event.synchronize"}, fast_cuda.syncs
    assert 6 <= len(fast_cuda.syncs) <= num_steps
    assert (fast_cuda.num_replays > 6) == (keys == {})
    assert fast_cuda.num_captures == 0


def test_a_search_takes_the_cpus_way(fast_cuda, profile, photos):
    results = []
    for device in ("cuda", "cpu"):
        with Magus(profile(**SMALL, device=device, depth=2)) as magus:
            results.append(magus.ask("What is it?", photos[0]))
    got, want = ([(n.actions, n.text, n.notes) for n in r.trace.nodes] for r in results)
    assert got == want
    assert len(got) > 3
    assert results[0].confidence == pytest.approx(results[1].confidence, rel=1e-3)
    assert results[0].usage.backends["decoder"] == "torch cuda fp32"
