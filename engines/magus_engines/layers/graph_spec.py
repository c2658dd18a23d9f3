"""What a backend needs to know about a graph in order to build, check and run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn

from magus_engines.placement import Placement
from magus_engines.storage.cache import EngineCache

# A loaded graph, on any backend: tensors in, in the order of its example; tensors out.
Graph = Callable[..., Sequence[Tensor]]
# For the name of a dynamic axis: its least, usual and greatest size.
AxisSizes = dict[str, tuple[int, int, int]]

ALIGNMENT_BYTES = 256  # an input that starts elsewhere is copied for TensorRT


class WeightSource(Protocol):
    """A dataclass, so that a copy can be given another placement."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def placement(self) -> Placement: ...

    def digest(self, cache: EngineCache) -> str: ...


@dataclass(frozen=True)
class GraphSpec:
    name: str
    weights: WeightSource
    module: Callable[[Any], nn.Module]  # from `weights`
    # Inputs to trace with, by name. The tracer would fix an axis of size 1, and tie equal ones.
    example: Callable[[], dict[str, Tensor]]
    # Runs a graph at other sizes than the example's, for outputs that a build must reproduce.
    probe: Callable[[Graph], Sequence[Tensor]]
    # For each input, the names of its dynamic axes. Axes of one name have one size.
    dynamic_axes: dict[str, dict[int, str]]
    # TensorRT builds for these and refuses other sizes, so they must cover the probe's.
    axis_sizes: AxisSizes
    outputs: tuple[str, ...]
    # If all axes cannot be greatest at once: what each kind of call changes in `axis_sizes`.
    regimes: tuple[AxisSizes, ...] = ({},)
    key: object = None  # what decides its export, besides the weights and the code in this folder
    row_per_core: bool = False  # whether onnxruntime on a CPU runs each row of a batch by itself
    calibrates_on_probe: bool = False  # whether `native` fits its rounding to the probe's inputs
    # The sizes of the dynamic axes that a tower gets CUDA graphs for; each also with a batch of 1.
    buckets: Sequence[dict[str, int]] = ()
    when_padded: dict[str, Any] = field(default_factory=dict)  # keywords for the module there

    @property
    def max_batch(self) -> int:
        """Of a tower, whose first axis is its batch."""
        if self.weights.placement.backend == "native":  # torch's part may round by the batch's size
            return 1
        return self.axis_sizes[next(iter(self.dynamic_axes.values()))[0]][2]

    @property
    def profiles(self) -> list[AxisSizes]:
        return [self.axis_sizes | regime for regime in self.regimes]
