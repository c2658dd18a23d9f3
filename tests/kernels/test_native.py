"""The C++ kernels, in each instruction set that this processor has, and the backend on them."""

import asyncio
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bench.forced import forced_logits, mean_kl, user_prompt
from magus import MagusError
from magus_engines.layers.encoder import ACTIVATIONS
from magus_kernels import native
from magus_kernels.native import Norm
from tests.engines.layers.test_linear import FORCED, relative_error
from tests.helpers import tiny
from tests.helpers.native import each_instruction_set, pytestmark  # noqa: F401

NATIVE = {"backend": "native", "precision": "int8"}


def product(kernels, packed, x, norm=Norm.NONE, then=native.IDENTITY, num_threads=3):
    linear = kernels.Linear(*(t.numpy() for t in packed), x.shape[1], norm, 1e-5, then)
    return torch.from_numpy(linear(x.numpy(), num_threads))


@pytest.mark.parametrize(
    ("rows", "width"), [(1, 3), (3, 960), (13, 100), (301, 256), (2, 2560), (5, 3070)]
)
@pytest.mark.parametrize(
    ("norm", "activation"),
    [(Norm.NONE, None), (Norm.RMS, "swiglu"), *((Norm.LAYER, name) for name in ACTIVATIONS)],
)
def test_a_product_equals_its_twin_and_is_close_to_fp32(kernels, rows, width, norm, activation):
    torch.manual_seed(0)
    x, gains = torch.randn(rows, width) + 0.3, 1 + 0.2 * torch.randn(width)
    weight, bias = torch.randn(70, width) / width**0.5, torch.randn(70)
    then = {None: native.IDENTITY, "swiglu": native.SWIGLU, **native.ACTIVATIONS}[activation]
    packed = native.pack(weight, bias, gains, then.is_gated)
    got = product(kernels, packed, x, norm, then)
    assert relative_error(got, native.linear_torch(x, packed, norm, 1e-5, then)) < 1e-3

    normalise = {Norm.NONE: lambda x, *_, **__: x, Norm.RMS: F.rms_norm, Norm.LAYER: F.layer_norm}
    want = F.linear(normalise[norm](x, [width], eps=1e-5) * gains, weight, bias)
    if activation:
        want = (
            F.silu(want[:, :35]) * want[:, 35:] if then.is_gated else ACTIVATIONS[activation](want)
        )
    assert relative_error(got[:, : want.shape[1]], want) < 0.03
    assert torch.equal(got[-1:], product(kernels, packed, x[-1:], norm, then, num_threads=1))


@pytest.mark.parametrize("rows", [1, 301])
def test_a_product_is_aligned_and_the_same_on_any_number_of_threads(kernels, rows):
    torch.manual_seed(0)
    packed = native.pack(torch.randn(6400, 100), torch.randn(6400), torch.ones(100), False)
    x = torch.randn(rows, 100)
    products = [product(kernels, packed, x, num_threads=count) for count in (1, 16, 64)]
    assert all(torch.equal(got, products[0]) and got.data_ptr() % 64 == 0 for got in products)


@pytest.mark.parametrize("outputs", [1536, 1600, 1666])
@pytest.mark.parametrize("then", [native.IDENTITY, native.SWIGLU])
def test_a_few_rows_read_in_streams_equal_those_of_many(kernels, outputs, then):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(outputs, 100), torch.randn(outputs), torch.randn(20, 100)
    packed = native.pack(weight, bias, torch.ones(100), then.is_gated)
    many = product(kernels, packed, x, then=then)
    for rows in range(1, 8):
        few = product(kernels, packed, x[:rows], then=then, num_threads=2)
        assert torch.equal(few, many[:rows])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("pattern", [[1] * 64, [1, -1] * 32, [1, 1], [1, -1, 0, 0, 1, -1]])
def test_the_largest_sums_do_not_overflow(kernels, pattern, sign):
    """Weights and inputs that the rotation turns into the same pattern."""
    signs = native.pack(torch.ones(1, 64), torch.zeros(1), torch.ones(64)).gains
    rotated = F.pad(torch.tensor([pattern], dtype=torch.float32), (0, 64 - len(pattern)))
    x = native.rotate(rotated) * signs
    packed = native.pack(torch.cat([x, torch.eye(64) * 1e3]), torch.zeros(65), torch.ones(64))
    assert torch.equal((packed.codes[0, :, 0].flatten() - 128.0).sign(), rotated[0])
    got = product(kernels, packed, sign * x)[0, 0]
    assert got == pytest.approx(sign * float(rotated.square().sum()), rel=0.03)


def test_an_outlier_does_not_cost_the_other_channels_their_precision(kernels):
    torch.manual_seed(0)
    weight, x = torch.randn(64, 960), torch.randn(20, 960)
    x[:, 5], weight[:, 5] = 100, weight[:, 5] / 100
    got = product(kernels, native.pack(weight, torch.zeros(64), torch.ones(960)), x)
    step = 100 / 127
    unrotated = relative_error((x / step).round() * step @ weight.T, x @ weight.T)
    assert relative_error(got, x @ weight.T) < unrotated / 8


@pytest.mark.parametrize(
    ("size", "gain", "weight_size"),
    [(3000, 1e-3, 1), (1, 300, 1 / 300), (1 / 30, 30, 1), (1, 1, 100), (1, 0, 1)],
)
def test_a_norm_with_extreme_gains_folds_in_accurately(kernels, size, gain, weight_size):
    """In a few channels. The first is a massive activation that the norm's gain takes back."""
    torch.manual_seed(0)
    weight, x, gains = torch.randn(64, 2048), torch.randn(20, 2048), torch.ones(2048)
    x[:, :4], gains[:4], weight[:, :4] = x[:, :4] * size, gain, weight[:, :4] * weight_size
    got = product(kernels, native.pack(weight, torch.zeros(64), gains), x, Norm.RMS)
    assert relative_error(got, F.rms_norm(x, [2048], gains, 1e-5) @ weight.T) < 0.025


def test_error_feedback_takes_out_the_bias_of_a_recurring_input(kernels):
    """Neither set of inputs is among the samples, which are of another scale too."""
    torch.manual_seed(0)
    weight, gains = torch.randn(256, 1000), torch.rand(1000) + 0.5
    recurring = torch.randn(1000)
    samples = 50 * (recurring + torch.randn(40, 1000)) * gains
    alike, unlike = (shift + torch.randn(4000, 1000) for shift in (recurring, 0))

    def errors(x, samples):
        packed = native.pack(weight, torch.zeros(256), gains, samples=samples)
        return product(kernels, packed, x) - x * gains @ weight.T

    assert errors(alike, samples).mean(0).norm() < 0.5 * errors(alike, None).mean(0).norm()
    assert errors(unlike, samples).norm() < 1.1 * errors(unlike, None).norm()


@pytest.mark.parametrize(("count", "width"), [(1, 64), (3, 4096), (84, 128), (500, 64)])
def test_error_feedback_keeps_the_weights_within_sums_of_16_bits(count, width):
    torch.manual_seed(0)
    samples = torch.randn(count, width) * (torch.arange(count)[:, None] != 1)  # one is all zeros
    layer = torch.randn(2048, width), torch.zeros(2048), torch.ones(width)
    plain, codes = (native.pack(*layer, samples=own).codes.int() for own in (None, samples))
    assert (codes - plain).abs().max() == 1
    assert codes.min() >= 1
    halves = (codes - 128).view(len(codes), -1, 8, 32, 2, 2).square().sum(dim=(2, 5))
    assert 195**2 < halves.max() <= 204**2


def test_a_decoder_is_packed_with_samples_and_a_tower_without(service, tmp_path, monkeypatch):
    monkeypatch.setenv("MAGUS_CACHE", str(tmp_path))
    with patch.object(native, "pack", wraps=native.pack) as pack:
        config = service(**NATIVE).model().loop.executor.decoder.config
    sampled = [call.args[4] is not None for call in pack.call_args_list]
    assert sum(sampled) == 4 * config.num_layers + 1 < len(sampled)


def test_wide_sums_round_the_inputs_more_finely(monkeypatch):
    if "avx512_vnni" not in native.instruction_sets():
        pytest.skip("needs VNNI")
    torch.manual_seed(0)
    weight, x = torch.randn(64, 960), torch.randn(200, 960)
    packed = native.pack(weight, torch.zeros(64), torch.ones(960))
    fine = relative_error(product(native.kernels(), packed, x), x @ weight.T)
    monkeypatch.setattr(native, "instruction_sets", lambda: ["avx2"])
    assert fine < 0.9 * relative_error(product(native.kernels(), packed, x), x @ weight.T)


def test_a_matrix_in_16_bits_packs_as_in_32_and_in_several_parts():
    torch.manual_seed(0)
    weight, bias, gains = torch.randn(1100, 70).bfloat16(), torch.randn(1100), torch.rand(70)
    packed, x = native.pack(weight, bias, gains), torch.randn(3, 70)
    assert all(map(torch.equal, packed, native.pack(weight.float(), bias, gains)))
    got = product(native.kernels(), packed, x)[:, :1100]
    assert relative_error(got, F.linear(x * gains, weight.float(), bias)) < 0.03


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_broken_input_stays_visible_and_in_its_row(kernels, broken):
    x = torch.ones(2, 100)
    x[0, 7] = broken
    got = product(kernels, native.pack(torch.ones(32, 100), torch.zeros(32), torch.ones(100)), x)
    assert got.isfinite().sum(dim=1).tolist() == [0, 32]


def test_logits_are_close_to_transformers(kernels, load, reference, photos):
    model, text = load(**NATIVE, step_tokens=37), "What is this? " * 20
    got = forced_logits(model, user_prompt(model, text, photos[:2]), FORCED)
    want = reference.logits(reference.inputs(text, photos[:2]), FORCED)
    assert 1e-8 < mean_kl(want, got) < 0.01


def test_biases_and_a_tied_head(load, tiny_qwen2):
    ours, exact = load(**NATIVE, name=tiny_qwen2), load(name=tiny_qwen2)
    got, want = (forced_logits(m, user_prompt(m, "Hello"), FORCED) for m in (ours, exact))
    assert 1e-8 < mean_kl(want, got) < 0.01


@pytest.mark.parametrize("sharing", [1, 2, 3, 4])
def test_a_lone_branch_with_keys_for_lanes(kernels, load, tmp_path, sharing):
    """Heads of 32 channels fill two vectors in every instruction set."""
    heads = {"num_attention_heads": 2 * sharing, "hidden_size": 64 * sharing}
    folder = tiny.save_qwen2(tmp_path, **heads)
    ours, exact = load(**NATIVE, name=folder), load(name=folder)
    got, want = (forced_logits(m, user_prompt(m, "Hello " * 30), FORCED) for m in (ours, exact))
    assert 1e-8 < mean_kl(want, got) < 0.02


def test_a_crowd_changes_no_ones_result(kernels, load, photos):
    texts = [f"{'Look closely. ' * (i % 3 * 9)}What is {i}?" for i in range(20)]

    async def generate(model, indices):
        prompts = [user_prompt(model, texts[i], photos[: i % 2]) for i in indices]
        return await asyncio.gather(*(model.session().generate(prompt, 3) for prompt in prompts))

    together, lonely = asyncio.run(generate(load(**NATIVE), range(20))), load(**NATIVE)
    for i, got in enumerate(together):
        (want,) = asyncio.run(generate(lonely, [i]))
        assert (got.tokens, got.probabilities) == (want.tokens, want.probabilities)


def test_indices_outside_the_pool_or_the_step_are_refused(load):
    model = load(**NATIVE)
    decoder = model.loop.executor.decoder
    with patch.object(decoder._layers, "run", wraps=decoder._layers.run) as run:
        asyncio.run(model.session().generate(user_prompt(model, "Hi"), 2, ignore_eos=True))
    step, groups, *pools = run.call_args.args
    for indices in (step.new_slots, step.logit_rows, groups[0].slots, groups[0].rows):
        with pytest.raises(ValueError, match="unfit"):  # noqa: PT012
            kept, indices[0] = indices[0], np.int32(10**6)
            try:
                decoder._layers.run(step, groups, *pools)
            finally:
                indices[0] = kept


def test_weights_are_packed_once(service):
    service(**NATIVE).model()
    with patch.object(native, "pack", side_effect=AssertionError("packed again")):
        assert service(**NATIVE).model().backends["vision"] == "native cpu int8"


def test_weights_that_disagree_with_torch_are_not_published(service, tmp_path, monkeypatch):
    monkeypatch.setenv("MAGUS_CACHE", str(tmp_path))
    monkeypatch.setattr(native, "rotate", lambda x: x)
    with pytest.raises(MagusError, match="decoder engine was not kept"):
        service(**NATIVE).model()
    assert list(tmp_path.rglob("*.pt")) == []
