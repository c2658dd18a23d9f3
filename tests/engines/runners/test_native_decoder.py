"""Each dense family on the native backend, against Transformers and the plain decoder."""

from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch

from magus_engines.errors import MagusError
from magus_engines.layers import native_decoder
from magus_engines.layers.rotary import parse_rope
from magus_engines.layers.step import Step
from magus_engines.models import registry
from magus_engines.weights.checkpoint import CheckpointFiles
from tests.helpers.forked_search import Branch, load, rounds, run_steps, search
from tests.helpers.native import each_instruction_set, pytestmark  # noqa: F401
from tests.helpers.tiny_decoders import assert_as_transformers, save_decoder

# Of the logits' mean relative error. Rounding gives two thirds of each, and a norm, scale, window
# or activation that is left out gives more. DeltaNet's random weights magnify rounding, which
# hides faults of the attention between them, so that also runs alone.
TOLERANCES = {"llama3": 0.08, "qwen3": 0.065, "qwen3_5": 0.18, "qwen3_5 attention": 0.055}
TOLERANCES |= {"gemma3": 0.04, "gemma4_e": 0.065, "gemma4": 0.05}
CHANGES = {
    "qwen3_5 attention": {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2},
    "gemma4_e": {"hidden_size_per_layer_input": 40},  # of 8 gates, all may be nearly shut
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def folder_and_stock(name):
        folder = tmp_path_factory.mktemp("decoder")
        return folder, save_decoder(folder, name.split()[0], **CHANGES.get(name, {}))

    return folder_and_stock


class Shadowed:
    """A native decoder whose every step also runs on the plain one in fp32."""

    def __init__(self, folder, **switches):
        self.native = load(folder, "cpu", "int8", 256, backend="native", **switches)
        self.plain = load(folder, "cpu", "fp32", 256, **switches)
        self.errors = []

    def __getattr__(self, name):
        return getattr(self.native, name)

    def run(self, step):
        got, want = self.native.run(step), self.plain.run(step)
        self.errors += ((got - want).norm(dim=1) / want.norm(dim=1)).tolist()
        return got

    def assert_close(self, name):
        assert 1e-4 < np.mean(self.errors) < TOLERANCES[name]
        assert max(self.errors) < 2.5 * TOLERANCES[name]


@pytest.mark.parametrize("name", TOLERANCES)
def test_a_forked_search_in_chunks(kernels, saved, name):
    folder, stock = saved(name)
    decoder = Shadowed(folder)
    for step_tokens in (7, 256):
        branches = search(decoder, rounds(70, forced=11), step_tokens)
        assert_as_transformers(stock, branches, tolerance=4 * TOLERANCES[name])
    decoder.assert_close(name)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_e"])
def test_preempted_calls(saved, name):
    folder, stock = saved(name)
    decoder = Shadowed(folder, recurrent_states=5)
    branches = [Branch([*range(20), 100 + i, 7], 14, forced=200 + i) for i in range(5)]
    plans = list(run_steps(decoder, [branches], 16, pool_tokens=50))
    assert sum(len(plan.row_of_slot) for plan in plans) > 20 + 5 * (2 + 13)
    assert_as_transformers(stock, branches, tolerance=4 * TOLERANCES[name])
    decoder.assert_close(name)


def prefill(decoder, embeddings, positions, bidirectional=()):
    """In two chunks, of which the second holds what is bidirectional."""
    slots = np.arange(len(embeddings), dtype=np.int32)
    for rows, images in zip(np.split(slots, [9]), [(), bidirectional], strict=True):
        path, wanted = slots[: rows[-1] + 1], slots[1 : len(rows)]
        inputs = embeddings[rows], positions[:, rows], [path], [len(rows)], rows, wanted
        decoder.run(Step(*inputs, images))


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_an_image_whose_tokens_see_each_other(saved, name):
    decoder, tokens = Shadowed(saved(name)[0]), torch.arange(30)
    prefill(decoder, decoder.embed(tokens), tokens[None].int().numpy(), [range(1, 19)])
    decoder.assert_close(name)


def test_deepstack_and_interleaved_m_rope(tmp_path):
    save_decoder(tmp_path, "qwen3", num_hidden_layers=3)
    config = registry.Checkpoint.open(str(tmp_path)).config
    block, rope = config.decoder.blocks[0], {"rope_theta": 50.0, "mrope_section": [6, 5, 5]}
    block = replace(block, mixer=replace(block.mixer, rope=parse_rope(rope, 32, interleaves=True)))
    config = replace(
        config, decoder=replace(config.decoder, blocks=(block,) * 3, deepstack_layers=2)
    )
    with patch.object(registry, "parse_config", return_value=config):
        decoder = Shadowed(tmp_path)
    torch.manual_seed(0)
    prefill(decoder, torch.randn(30, 3 * 96), torch.randint(50, (3, 30)).int().numpy())
    decoder.assert_close("qwen3")


def test_a_model_that_magnifies_rounding_is_kept(tmp_path):
    kinds = ["linear_attention"] * 11 + ["full_attention"]
    save_decoder(tmp_path, "qwen3_5", num_hidden_layers=12, layer_types=kinds)
    decoder = Shadowed(tmp_path)
    search(decoder, rounds(20, forced=11), 256)
    assert 0.15 < np.mean(decoder.errors) < 0.5


def test_a_fault_that_rounding_does_not_explain_is_not_kept(tmp_path):
    save_decoder(tmp_path, "gemma3", intermediate_size=64)
    with (
        patch.object(native_decoder._StackBuilder, "_normalise"),
        pytest.raises(MagusError, match=r"differ from torch's by \d\d\.\d%"),
    ):
        load(tmp_path, "cpu", "int8", 16, backend="native")


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_e"])
def test_a_warm_start_reads_no_matrix_but_the_embeddings(saved, name):
    folder, _ = saved(name)
    load(folder, "cpu", "int8", 16, backend="native")
    tensor = CheckpointFiles.tensor
    with patch.object(CheckpointFiles, "tensor", autospec=True, side_effect=tensor) as read:
        load(folder, "cpu", "int8", 16, backend="native")
    matrices = [call.args[1] for call in read.call_args_list if tensor(*call.args).ndim == 2]
    assert matrices
    assert all("embed_tokens" in matrix for matrix in matrices)
