"""Compiling the kernels for each target, exactly as the product launches them for each model."""

from dataclasses import replace

import pytest
import torch
import triton
from triton.runtime.jit import mangle_type

from bench.kernels import CASES, Setting, small
from magus_kernels.attention import attend
from magus_kernels.attention_plan import Tiling, Work
from magus_kernels.norm import add_rms_norm
from magus_kernels.quantized_matmul import int4_matmul
from tests.gpu_build.compiling import SMS, assert_compiles

SEVEN_B = Setting(torch.device("meta"))


@pytest.fixture
def launches(monkeypatch):
    """Records launches in place of running them: one entry for each kernel that they compile."""
    recorded = {}

    def record(kernel, *arguments, grid, warmup, **keywords):
        types, constants, unaligned = {}, {}, []
        for param, value in zip(kernel.params, arguments, strict=False):
            is_specialized = isinstance(value, int) and not param.do_not_specialize
            if value is None or (is_specialized and value == 1):
                constants[param.name] = value
            else:
                types[param.name] = mangle_type(value)
            if is_specialized and value % 16:
                unaligned.append(param.name)
        constants |= {name: keywords.pop(name) for name in kernel.arg_names if name in keywords}
        launch = (kernel, types, constants, {"unaligned": unaligned, **keywords})
        recorded[repr(launch)] = launch

    monkeypatch.setattr(triton.JITFunction, "run", record)
    monkeypatch.setattr("magus_kernels.dispatch.TRITON_DEVICE_TYPES", {"meta"})
    return recorded.values()


def launch_cases(name, setting):
    for case in CASES[name](setting):
        case.kernel(*case.arguments)


def assert_all_compile(launches, sm):
    assert launches
    for kernel, types, constants, options in launches:
        assert_compiles(kernel, types, constants, sm, **options)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("sm", SMS)
def test_the_kernel_compiles_without_spills(sm, name, launches):
    launch_cases(name, SEVEN_B)
    assert_all_compile(launches, sm)


@pytest.mark.parametrize("sm", SMS)
def test_the_forms_that_the_benchmark_leaves_out_compile_too(sm, launches):
    add_rms_norm(SEVEN_B.random(1, SEVEN_B.hidden), None, SEVEN_B.random(SEVEN_B.hidden), 1e-6)
    launch_cases("confidence", replace(SEVEN_B, dtype=torch.float32))
    for block in (32, 64):
        shape = (SEVEN_B.hidden, SEVEN_B.hidden // block)
        codes, zeros = SEVEN_B.integers(256, *shape, block // 2), SEVEN_B.integers(16, *shape)
        for tokens in (1, 2048):
            int4_matmul(SEVEN_B.random(tokens, SEVEN_B.hidden), codes, zeros.float(), zeros)
    assert_all_compile(launches, sm)


def test_the_kernels_compile_at_the_small_profiles_shapes(launches):
    """For one target, since no tile is larger than at the 7B shapes."""
    setting = small(SEVEN_B.device)
    for name in CASES.keys() - {"segment_similarity"}:  # which does not depend on the model
        launch_cases(name, setting)
    heads, kv_heads = setting.heads, setting.kv_heads
    pool = setting.random(64, kv_heads, setting.head_size)
    for tokens in (1, 8, 16):  # one for each height of a tile
        tiling = Tiling.choose(tokens, heads, kv_heads, setting.dtype, setting.device)
        shapes = (1, 2 + tiling.tile_size), (tokens, 3), (64, 2)
        work = Work(*(setting.integers(1, *shape, dtype=torch.int32) for shape in shapes))
        qkv = setting.random(tokens, heads + 2 * kv_heads, setting.head_size)
        attend(qkv[:, :heads], pool, pool, work)
    assert_all_compile(launches, sm=90)


@pytest.mark.parametrize("name", CASES)
def test_a_new_batch_size_compiles_nothing(name, launches):
    launch_cases(name, SEVEN_B)
    compiled = len(launches)
    sizes = (2, 7, 32, 33, 64, 65, 1001)
    launch_cases(name, replace(SEVEN_B, tokens=sizes, logit_rows=sizes, frames=4001))
    assert len(launches) == compiled > 0
