"""A block's operations as Triton kernels. None of them waits for the device."""

from collections.abc import Callable, Sequence

from torch import Tensor

from magus_engines.layers.decoder import Decoder
from magus_engines.layers.weight_loader import RMSNorm
from magus_engines.runners.fused.step_tensors import StepTensors
from magus_kernels.attention import attend
from magus_kernels.norm import add_rms_norm
from magus_kernels.rotary import rotate_and_store
from magus_kernels.swiglu import swiglu


class FusedOps:
    """Each layer's attention goes into `attended`, (tokens, heads, head_size).

    The rows that `batch.work` leaves out are for `attend_rest`, which gets a layer and its queries.
    """

    def __init__(
        self,
        model: Decoder,
        pool: Sequence[Tensor],
        batch: StepTensors,
        attended: Tensor,
        attend_rest: Callable[[int, Tensor], None],
    ) -> None:
        self._config, self._pool, self._batch = model.config, pool, batch
        self._attended, self._attend_rest = attended, attend_rest
        self._cos, self._sin = model.rotary(batch.positions)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: RMSNorm) -> tuple[Tensor, Tensor]:
        return add_rms_norm(x, residual, norm.weight, norm.eps)

    def attend(self, layer: int, qkv: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        batch, (keys, values) = self._batch, self._pool[2 * layer : 2 * layer + 2]
        qkv = qkv.unflatten(1, (-1, self._config.head_size))
        rotate_and_store(qkv, self._cos, self._sin, batch.new_slots, keys, values)
        queries = qkv[:, : self._config.num_heads]
        if len(batch.work.items):
            attend(queries, keys, values, batch.work, self._attended)
        self._attend_rest(layer, queries)
        return self._attended.flatten(1), residual

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return swiglu(gate_up)
