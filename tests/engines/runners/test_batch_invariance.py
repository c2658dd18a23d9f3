"""On the native backend, nothing but a token's own context decides any bit of its logits."""

import asyncio
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch

from bench import random_omni
from magus_engines.backends import load_graph
from magus_engines.layers.encoder import smooth_images
from magus_engines.layers.weight_loader import Weights
from magus_engines.models import clip
from magus_engines.models.clip_config import ClipCheckpoint
from magus_engines.placement import Placement
from magus_engines.storage.cache import EngineCache
from magus_runtime.core.sampling import SamplingParams
from magus_runtime.media.clips import Video
from tests.engines.models.test_qwen2_5_omni import frames, picture, sound
from tests.helpers import tiny, tiny_retrieval
from tests.helpers.forked_search import Branch, load, run_steps
from tests.helpers.gemma_checks import open_model, prompt_of
from tests.helpers.native import each_instruction_set, pytestmark  # noqa: F401
from tests.helpers.tiny_decoders import VOCAB_SIZE, save_decoder
from tests.helpers.tiny_gemma import save_gemma
from tests.helpers.tiny_qwen import save_qwen

# Those that run natively. Attention goes by blocks of 48 keys, which one of the windows spans.
DECODERS = {name: {} for name in ("llama3", "qwen3", "qwen3_5", "gemma4_e", "gemma4")}
DECODERS |= {"gemma3": {"sliding_window": 70}}
WITH_TOWERS = {
    "smolvlm": lambda folder, _: tiny.save_smolvlm(folder),
    "qwen2_5_omni": lambda folder, _: random_omni.save(folder, "tiny"),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_5"), save_qwen),
    **dict.fromkeys(("gemma3", "gemma4_e", "gemma4"), save_gemma),
}
FORCED = 11


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.fixture(scope="module")
def decoder_folder(tmp_path_factory):
    @cache
    def saved(name):
        save_decoder(folder := tmp_path_factory.mktemp(name), name, **DECODERS[name])
        return folder

    return saved


def forked_prompts(rng):
    """Strangers, siblings, prefixes of others, and prompts that end in what others decode."""
    prompts = [rng.integers(VOCAB_SIZE, size=length).tolist() for length in (1, 45, 140)]
    for _ in range(7):
        parent = prompts[rng.integers(1, len(prompts))]
        shared = parent[: rng.integers(len(parent) // 2, len(parent)) + 1]
        prompts.append(shared + rng.integers(VOCAB_SIZE, size=rng.choice([0, 2, 55])).tolist())
    return prompts + [prompt + [FORCED] * 2 for prompt in prompts[:4]]


def logits_by_context(decoder, rounds, step_tokens, pool_tokens):
    """Yields the tokens up to each row of logits, with that row."""
    rounds = [[Branch(prompt, 5, FORCED) for prompt in prompts] for prompts in rounds]
    run, logits = decoder.run, []
    with patch.object(decoder, "run", lambda step: logits.append(run(step)) or logits[-1]):
        for plan in run_steps(decoder, rounds, step_tokens, pool_tokens):
            for call, row in plan.ready.items():
                context = *call.prompt, *[FORCED] * (len(call.tokens) - 1)
                yield context, logits[-1][plan.logit_rows().index(row)]


def assert_invariant(decoder, seed, loads):
    """Each load is the tokens of a step, the slots of the pool and a number of threads."""
    rng = np.random.default_rng(seed)
    prompts = forked_prompts(rng)
    with threads(1):
        runs = (logits_by_context(decoder, [[prompt]], 512, 2048) for prompt in prompts)
        alone = {context: logits for run in runs for context, logits in run}
    for step_tokens, pool_tokens, num_threads in loads:
        arrivals = [prompts[i] for i in rng.permutation(len(prompts))]
        rounds = arrivals[:3], arrivals[3:] + arrivals[:1]
        with threads(num_threads):
            crowded = list(logits_by_context(decoder, rounds, step_tokens, pool_tokens))
        assert {context for context, _ in crowded} == alone.keys()
        differing = [len(c) for c, logits in crowded if not torch.equal(logits, alone[c])]
        assert not differing, (step_tokens, pool_tokens, num_threads)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(DECODERS)))
def test_logits_are_the_same_however_they_are_scheduled(kernels, decoder_folder, seed, name):
    decoder = load(decoder_folder(name), "cpu", "int8", 512, backend="native")
    assert_invariant(decoder, seed, [(512, 2048, 1), (37, 2048, 2), (13, 320, 1)])


@pytest.mark.parametrize("num_threads", [16, 64])
@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_e"])
def test_more_threads_than_cores_give_the_same_logits(decoder_folder, name, num_threads):
    decoder = load(decoder_folder(name), "cpu", "int8", 512, backend="native")
    assert_invariant(decoder, num_threads, [(200, 2048, num_threads)])


@pytest.mark.parametrize("name", WITH_TOWERS)
def test_replies_about_media_are_the_same_alone_and_together(tmp_path, name):
    folder, shared = WITH_TOWERS[name](tmp_path, name), picture(60, 90)
    media = [[shared], [shared, picture(61, 90)], [picture(59, 90)], []]

    async def replies(model, is_together):
        others = {"audio": sound(9_000), "video": Video(frames(4, 60, 90), 1.0)}
        parts = media + [[others[kind]] for kind in others if kind in model.modalities]
        prompts = [prompt_of(model, [*some, "What is it?"]) for some in parts]
        session, sampling = model.session(), SamplingParams(0.8, top_p=0.9)
        calls = (session.generate(prompt, 6, sampling=sampling) for prompt in prompts)
        done = await asyncio.gather(*calls) if is_together else [await call for call in calls]
        return [(reply.tokens, reply.probabilities) for reply in done]

    with open_model(folder, "native", "int8", step_tokens=512, prefix_cache=False) as model:
        alone = asyncio.run(replies(model, is_together=False))
    with (
        patch.dict("magus_runtime.llm.local._STEP_PIECES", cpu=16),
        open_model(folder, "native", "int8", step_tokens=150) as model,
    ):
        for _ in ("new", "cached"):
            assert asyncio.run(replies(model, is_together=True)) == alone


@pytest.mark.parametrize("family", ["siglip", "clip"])
@torch.inference_mode()
def test_a_vector_is_the_same_alone_and_in_a_batch(tmp_path, family):
    checkpoint = ClipCheckpoint.open(str(tiny_retrieval.save(tmp_path, family)))
    weights = Weights(checkpoint, Placement.resolve("native"))
    pixels = smooth_images(9, tiny_retrieval.FRAME_PX, torch.float32)
    tokens = torch.arange(9 * tiny_retrieval.CONTEXT_TOKENS).view(9, -1)
    for spec, inputs in ((clip.frame_spec, [pixels]), (clip.text_spec, [tokens, torch.arange(9)])):
        with ExitStack() as resources:
            tower = load_graph(spec(weights), EngineCache(2**30), resources)
            alone = [tower(*one)[0] for one in zip(*(x.split(1) for x in inputs), strict=True)]
            assert torch.equal(tower(*inputs)[0], torch.cat(alone))
            with threads(64):  # by which torch's share of a tower may round
                assert torch.cosine_similarity(tower(*inputs)[0], torch.cat(alone)).min() > 0.999
