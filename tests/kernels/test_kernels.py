"""Each kernel against its twin, and the twin against plain arithmetic in float64.

With no GPU, Triton's interpreter runs the kernels.
"""

import itertools
import json

import pytest
import torch

from bench import kernels as benchmark
from magus_kernels.norm import add_rms_norm, add_rms_norm_torch
from magus_kernels.rotary import rotate_and_store, rotate_and_store_torch
from magus_kernels.segment_similarity import segment_similarity, segment_similarity_torch
from magus_kernels.swiglu import swiglu, swiglu_torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture
def random(triton_device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype: torch.randn(shape, generator=generator).to(triton_device, dtype)


def assert_close(got, want):
    """Within a few roundings: the interpreter truncates to bf16, and a twin may round twice."""
    tolerance = max(3 * torch.finfo(got.dtype).eps, 1e-5)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance / 4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 3584), (5, 77)])
@pytest.mark.parametrize("has_residual", [True, False])
def test_add_rms_norm(random, has_residual, tokens, hidden, dtype):
    x = random(tokens, hidden + 3, dtype=dtype)[:, 3:]
    x[-1] *= 300  # its squares are past the range of fp16
    residual = random(tokens, hidden, dtype=dtype) if has_residual else None
    weight, eps, x_before = random(hidden, dtype=dtype), 0.25, x.clone()
    twin = add_rms_norm_torch(x, residual, weight, eps)
    assert_close(add_rms_norm(x, residual, weight, eps)[0], twin[0])
    assert_close(add_rms_norm(x, residual, weight, eps)[1], twin[1])
    assert torch.equal(x, x_before)

    total = x.double() + (residual.double() if has_residual else 0)
    normed = total / (total.square().mean(1, keepdim=True) + eps).sqrt() * weight.double()
    assert_close(twin[0], normed.to(dtype))
    assert_close(twin[1], total.to(dtype))


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "width"), [(1, 18_944), (3, 1025), (2, 3)])
def test_swiglu(random, tokens, width, dtype):
    gate_up = 3 * random(tokens, 2 * width + 1, dtype=dtype)
    gate_up = gate_up[:, 1:]
    gate_up[0, 0], gate_up[0, 1] = -200, 200  # past the range of exp
    twin = swiglu_torch(gate_up)
    assert_close(swiglu(gate_up), twin)

    gate, up = gate_up[:, :width].double(), gate_up[:, width:].double()
    assert_close(twin, (gate / (1 + (-gate).exp()) * up).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(28, 4, 128), (15, 5, 12), (1, 1, 2)])
def test_rotate_and_store(random, heads, kv_heads, head_size, dtype):
    qkv = random(3, heads + 2 * kv_heads + 1, head_size, dtype=dtype)  # and a head to leave alone
    pools = random(7, 2, kv_heads, head_size, dtype=dtype)  # keys and values side by side
    angles = 3 * random(3, head_size // 2, dtype=torch.float32)
    slots = torch.tensor([6, 0, 3], dtype=torch.int32, device=qkv.device)

    def run(form):
        new_qkv, new_pools = qkv.clone(), pools.clone()
        form(new_qkv[:, :-1], angles.cos(), angles.sin(), slots, *new_pools.unbind(1))
        stored = new_qkv[:, heads:-1].unflatten(1, (2, kv_heads))
        assert torch.equal(new_pools, pools.index_copy(0, slots.long(), stored))
        return new_qkv

    twin = run(rotate_and_store_torch)
    assert_close(run(rotate_and_store), twin)

    rotated = heads + kv_heads
    points = torch.complex(*qkv[:, :rotated].double().chunk(2, dim=2))
    points = points * (1j * angles.double()[:, None]).exp()
    assert_close(twin[:, :rotated], torch.cat([points.real, points.imag], dim=2).to(dtype))
    assert torch.equal(twin[:, rotated:], qkv[:, rotated:])


def test_rotate_and_store_refuses_a_layout_that_it_would_scramble(random):
    qkv, cos = random(1, 6, 4, dtype=torch.float32), random(1, 2, dtype=torch.float32)
    slots = torch.zeros(1, dtype=torch.int32, device=qkv.device)
    pool = random(4, 2, 4, dtype=torch.float32)
    with pytest.raises(ValueError, match="contiguous"):
        rotate_and_store(qkv, cos, cos, slots, pool, pool.transpose(0, 2))
    with pytest.raises(ValueError, match="same layout"):
        rotate_and_store(qkv, cos, cos, slots, pool[:2], pool[::2])


@pytest.mark.parametrize(
    ("num_queries", "width", "dtype", "lengths", "is_shuffled"),
    [
        (8, 768, torch.float16, [1, 3, 0, 60, 150, 1, 1, 2, 0], False),  # one ends with a tile
        (17, 130, torch.float16, [63, 2, 5], False),
        (1, 5, torch.float32, [30, 1, 40], True),
        (2, 16, torch.float16, [0, 0], False),
    ],
)
def test_segment_similarity(random, monkeypatch, num_queries, width, dtype, lengths, is_shuffled):
    monkeypatch.setattr("magus_kernels.segment_similarity._FRAMES_AT_ONCE", 50)
    queries = random(num_queries, width, dtype=dtype)
    frames = random(sum(lengths), width, dtype=dtype)
    queries[0], frames = -queries[0].abs(), frames.abs()  # so that its best scores are negative
    ids = torch.repeat_interleave(torch.tensor(lengths)).to(frames.device, torch.int32)
    if is_shuffled:
        ids = ids[random(len(ids), dtype=torch.float32).argsort()]
    twin = segment_similarity_torch(queries, frames, ids, len(lengths))
    got = segment_similarity(queries.float(), frames, ids, len(lengths))
    torch.testing.assert_close(got, twin, rtol=1e-4, atol=1e-4)

    want = torch.full((num_queries, len(lengths)), -torch.inf)
    similarities = (queries.double() @ frames.double().T).tolist()
    for query, (frame, segment) in itertools.product(range(num_queries), enumerate(ids.tolist())):
        want[query, segment] = max(want[query, segment], similarities[query][frame])
    torch.testing.assert_close(twin.cpu(), want, rtol=1e-4, atol=1e-4)


def test_segment_similarity_refuses_shapes_that_disagree(random):
    vectors = random(3, 16, dtype=torch.float16)
    ids = torch.zeros(3, dtype=torch.int32, device=vectors.device)
    with pytest.raises(ValueError, match="one width"):
        segment_similarity(vectors[:, :8], vectors, ids, 1)
    with pytest.raises(ValueError, match="one segment id"):
        segment_similarity(vectors, vectors, ids[:2], 1)


def test_the_benchmark_reports_the_bytes_that_each_kernel_moves(triton_device):
    results = json.loads(json.dumps(benchmark.measure(triton_device, tiny=True)))
    assert all(results[name][0]["share_of_bandwidth"] > 0 for name in benchmark.CASES)
    assert results["swiglu"][0]["bytes_moved"] == 2 * 3 * 128 * 2
    assert results["confidence"][0]["eager_ms"] > 0
