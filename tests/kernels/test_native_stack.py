"""The native stack's fp32 operations, each alone and so to a tolerance that W8A8 would hide."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from magus_kernels.delta_net import NO_STATE, DeltaNetWeights, gated_delta_net_torch
from tests.helpers.native import each_instruction_set, pytestmark  # noqa: F401


def every_row(x):
    return np.arange(len(x), dtype=np.int32)


def recurrence(kernels, key_heads, heads, key_size, value_size, conv_width):
    """A stack of one DeltaNet, its weights, a step's projections, and five states."""
    torch.manual_seed(0)
    channels = 2 * key_heads * key_size + heads * value_size
    rates = torch.logspace(-2, 1.5, heads)
    small = torch.randn(conv_width, channels), rates, torch.randn(heads), torch.randn(value_size)
    projected = torch.randn(80, channels + heads * (value_size + 2))
    stack = kernels.Stack(projected.shape[1])
    stack.output(stack.recur(stack.input, *(x.numpy() for x in small), 1e-5, key_heads, key_size))
    pools = torch.randn(5, conv_width - 1, channels), torch.randn(5, heads, key_size, value_size)
    return stack, DeltaNetWeights(*small, 1e-5, key_heads), projected, pools


def recur(stack, projected, chunks, pools):
    states = np.array(chunks, np.int32), *(pool[None].numpy() for pool in pools)
    return stack(projected.numpy(), every_row(projected), [], [], 3, states=states)[0]


@pytest.mark.parametrize("shape", [(2, 2, 128, 128, 4), (2, 6, 20, 72, 4), (1, 3, 7, 5, 2)])
def test_delta_net_equals_its_twin(kernels, shape):
    stack, weights, projected, pools = recurrence(kernels, *shape)
    chunks = [(0, 70, NO_STATE, 0), (70, 1, 1, 1), (71, 2, 2, 3), (73, 6, 2, NO_STATE)]
    chunks.append((79, 1, NO_STATE, 4))
    want_pools = [pool.clone() for pool in pools]
    want = gated_delta_net_torch(projected, weights, *want_pools, torch.tensor(chunks))
    got = torch.from_numpy(recur(stack, projected, chunks, pools))
    torch.testing.assert_close([got, *pools], [want, *want_pools], atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("shape", [(2, 2, 128, 128, 4), (2, 6, 20, 72, 4)])
def test_delta_net_gives_the_same_bits_wherever_its_chunks_end(kernels, shape):
    stack, _, projected, pools = recurrence(kernels, *shape)
    whole = recur(stack, projected, [(0, 80, NO_STATE, 0)], pools)
    parts = [
        recur(stack, part, [(0, len(part), 1 if i else NO_STATE, 1)], pools)
        for i, part in enumerate(projected.split([1, 1, 40, 1, 37]))
    ]
    assert np.array_equal(np.concatenate(parts), whole)
    assert all(torch.equal(pool[0], pool[1]) for pool in pools)


@pytest.mark.parametrize(
    "chunks",
    [[(0, 80, 5, 0)], [(0, 80, 0, -2)], [(0, 81, 0, 0)], [(0, 79, 0, 0)], [(1, 80, 0, 0)]],
)
def test_chunks_outside_the_step_or_the_states_are_refused(kernels, chunks):
    stack, _, projected, pools = recurrence(kernels, 1, 1, 4, 4, 4)
    with pytest.raises(ValueError, match="unfit"):
        recur(stack, projected, chunks, pools)


@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize(("heads", "size", "turning"), [(8, 256, 32), (2, 512, 256), (6, 72, 36)])
def test_gated_attention_with_norms_and_a_partial_rope(kernels, rows, heads, size, turning):
    torch.manual_seed(0)
    x, gains = torch.randn(rows, (2 * heads + 4) * size), torch.randn(size)
    pool, angles = torch.randn(2, 100, 2, size), torch.randn(rows, turning)
    slots, new_slots = torch.randperm(100).int().split([100 - rows, rows])
    mask = torch.rand(rows, 100) < 0.3

    def turned(x):
        low, high, rest = x.split([turning, turning, size - 2 * turning], dim=2)
        cos, sin = angles.cos()[:, None], angles.sin()[:, None]
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)

    q_gates, k, v = x.view(rows, -1, size).split([2 * heads, 2, 2], dim=1)
    q, new_kv = turned(F.rms_norm(q_gates[:, ::2], [size], gains, 0.1)), torch.stack([turned(k), v])
    kv = torch.cat([pool[:, slots], new_kv], dim=1).transpose(1, 2)
    want = F.scaled_dot_product_attention(q.transpose(0, 1), *kv, mask, scale=0.1, enable_gqa=True)
    want = want.transpose(0, 1) * q_gates[:, 1::2].sigmoid()

    stack = kernels.Stack(x.shape[1])
    queries, keys_and_values = stack.input[: 2 * heads * size], stack.input[2 * heads * size :]
    stack.normalise(queries, gains.tolist(), 0.1, 2 * size)
    stack.output(stack.attend(queries, keys_and_values, heads, 2, size, 0.1, is_gated=True))
    groups = [[(every_row(x), slots.numpy(), mask.numpy(), None)]]
    ropes = [(angles.cos().numpy(), angles.sin().numpy())]
    (got,) = stack(x.numpy(), every_row(x), groups, ropes, 3, ([pool.numpy()], new_slots.numpy()))
    torch.testing.assert_close(torch.from_numpy(got), want.flatten(1), atol=1e-4, rtol=0)
    torch.testing.assert_close(pool[:, new_slots], new_kv)


@pytest.mark.parametrize("window", [5, 70, 1000])
@pytest.mark.parametrize(("heads", "size"), [(1, 64), (2, 96), (3, 64), (4, 256), (5, 20)])
def test_a_query_gets_the_same_bits_alone_and_among_siblings(kernels, heads, size, window):
    """Five branches of 30 keys on a trunk of 130, in any order. Lone ones take the other kernel."""
    rng = np.random.default_rng(0)
    branches = np.repeat(np.arange(6), [130, *[30] * 5])
    depths = np.array([*range(130), *[*range(130, 160)] * 5], np.int32)
    order = rng.permutation(len(depths))
    branches, depths = branches[order], depths[order]
    back = depths[:, None] - depths
    mask = ((branches[:, None] == branches) | (branches == 0)) & (back >= 0) & (back < window)
    x = 2 * rng.standard_normal((len(depths), (heads + 2) * size), np.float32)
    kv = x[:, heads * size :].reshape(-1, 2, 1, size)
    pool = [kv.swapaxes(0, 1).copy()], np.full(len(x), -1, np.int32)
    stack = kernels.Stack(x.shape[1])
    stack.output(stack.attend(stack.input, stack.input[heads * size :], heads, 1, size, size**-0.5))

    def attend(sizes, num_threads):
        groups = []
        for rows in np.split(every_row(x), np.cumsum(sizes)[:-1]):
            keys = np.concatenate([np.setdiff1d(every_row(x), rows), rows])
            groups.append((rows, keys[: -len(rows)], mask[np.ix_(rows, keys)], depths[keys]))
        return stack(x, every_row(x), [groups], [], num_threads, pool)[0]

    alone = attend([1] * len(x), 1)
    assert np.array_equal(attend([len(x)], 16), alone)
    assert np.array_equal(attend([2, 3, 4, 9, 17] * 8, 64), alone)
    q, k, v = torch.from_numpy(x).view(len(x), -1, size).transpose(0, 1).split([heads, 1, 1])
    want = F.scaled_dot_product_attention(q, k, v, torch.from_numpy(mask), enable_gqa=True)
    got = torch.from_numpy(alone)
    torch.testing.assert_close(got, want.transpose(0, 1).flatten(1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("rows", [128, 197, 331])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(3, 3, 64), (4, 2, 72), (1, 1, 10)])
def test_a_towers_attention_in_8_bits(kernels, rows, heads, kv_heads, size):
    """Of two frames. Keys and values lie far from zero, and one key draws most of some queries."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, count, rows, size) for count in (heads, kv_heads, kv_heads))
    k[:, :, 70] *= 4
    k, v = k + 20 * torch.randn(size), v + (offsets := 20 * torch.randn(size))
    x = torch.cat([q, k, v], dim=1).transpose(1, 2).reshape(2 * rows, -1).numpy()
    stack = kernels.Stack(x.shape[1])
    kv = stack.input[heads * size :]
    stack.output(stack.attend(stack.input, kv, heads, kv_heads, size, size**-0.5))

    def attend(x, num_threads):
        frames = [(own, own[:0], None, None) for own in every_row(x).reshape(-1, rows)]
        return stack(x, every_row(x), [frames], [], num_threads)[0]

    got = attend(x, 3)
    assert np.array_equal(got[rows:], attend(x[rows:], 1))
    want = F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2)
    error = torch.from_numpy(got).view_as(want) - want
    assert error.norm() < 0.025 * (want - offsets).norm()
    x[5] = np.nan
    assert np.isnan(attend(x, 1)[:rows]).all()


def test_an_operation_changes_only_its_columns_and_wanted_rows_keep_their_own(kernels):
    x, wanted = torch.randn(9, 45, generator=torch.Generator().manual_seed(0)), [1, 4, 8]
    stack = kernels.Stack(45)
    stack.add(stack.input[:19], stack.input[19:])
    stack.output(stack.input)
    stack.drop_unwanted()
    stack.multiply(stack.input[3:22], stack.input[26:])
    stack.scale(stack.input[40:43], 3)
    stack.output(stack.input)
    before, after = map(torch.from_numpy, stack(x.numpy(), np.array(wanted, np.int32), [], [], 2))
    x[:, :19] += x[:, 19:38]
    assert torch.equal(before, x[wanted])
    x[:, 3:22] *= x[:, 26:]
    x[:, 40:43] *= 3
    assert torch.equal(after, x[wanted])


def test_columns_that_are_too_few_are_refused(kernels):
    stack = kernels.Stack(40)
    with pytest.raises(ValueError, match="unfit columns"):
        stack.add(stack.input[:21], stack.input[21:])
    with pytest.raises(ValueError, match="unfit columns"):
        stack.attend(stack.input[:16], stack.input[16:], 1, 1, 16, 1.0)
