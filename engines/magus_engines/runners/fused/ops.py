"""The layers of `graphs.decoder.Decoder`, with the fused kernels between their products."""

from collections.abc import Callable, Sequence

from torch import Tensor

from magus_engines.layers.decoder import Block, Decoder
from magus_engines.runners.fused.step_tensors import StepTensors
from magus_kernels.attention import attend
from magus_kernels.norm import add_rms_norm
from magus_kernels.rotary import rotate_and_store
from magus_kernels.swiglu import swiglu


def run_layers(
    model: Decoder,
    pool: Sequence[Tensor],
    embeddings: Tensor,
    batch: StepTensors,
    attended: Tensor,
    attend_rest: Callable[[int, Tensor], None],
) -> Tensor:
    """Writes the tokens' KV into the pool, and returns what the head reads. It waits for nothing.

    Each layer's attention goes into `attended`, (tokens, heads, head_size). The rows that
    `batch.work` leaves out are for `attend_rest` to fill, which gets the layer and its queries.
    """
    config = model.config
    cos, sin = model.rotary(batch.positions)
    x, residual = embeddings, None
    for layer, block in enumerate(model.blocks):
        assert isinstance(block, Block)
        keys, values = pool[2 * layer], pool[2 * layer + 1]
        x, residual = add_rms_norm(x, residual, block.attention_norm.weight, config.norm_eps)
        qkv = block.qkv(x).unflatten(1, (-1, config.head_size))
        rotate_and_store(qkv, cos, sin, batch.new_slots, keys, values)

        queries = qkv[:, : config.num_heads]
        if len(batch.work.items):
            attend(queries, keys, values, batch.work, attended)
        attend_rest(layer, queries)
        x = block.attention_out(attended.flatten(1))

        x, residual = add_rms_norm(x, residual, block.mlp_norm.weight, config.norm_eps)
        x = block.down(swiglu(block.gate_up(x)))
    return add_rms_norm(x, residual, model.norm.weight, config.norm_eps)[0]
