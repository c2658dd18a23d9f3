"""A CUDA card that computes on the CPU, so that the GPU branches run in any test.

It keeps CUDA's rules and takes the worst case that they allow: what the device may not have
written yet holds poison. It knows nothing of speed, of cuBLAS's rounding or of running out of
memory, it does not notice that a graph's input was freed, and `torch.compile` does nothing on it.

card.py       streams, events, and the record of what ran and who waited
tensors.py    which tensors are on the card, and what each operator may do with them
graphs.py     capture and replay
kernels.py    Triton's launches
"""

import threading
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch._dynamo  # on import it checks that torch.cuda has the real classes
from torch.nn.attention.bias import CausalBias

from tests.helpers.fake_cuda import graphs, kernels
from tests.helpers.fake_cuda.card import Event, Stream, card, on_the_host
from tests.helpers.fake_cuda.tensors import intercepting

_PROPERTIES = SimpleNamespace(
    name="Fake GPU",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=2,  # few programs, which keeps the interpreter quick
)

_TORCH_CUDA = {
    "is_available": lambda: True,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "device": nullcontext,
    "device_of": nullcontext,
    "get_device_properties": lambda device=None: _PROPERTIES,
    "get_device_name": lambda device=None: _PROPERTIES.name,
    "get_device_capability": lambda device=None: (_PROPERTIES.major, _PROPERTIES.minor),
    "mem_get_info": lambda device=None: (_PROPERTIES.total_memory, _PROPERTIES.total_memory),
    "empty_cache": lambda: None,
    "_sleep": lambda cycles: None,
    "get_rng_state": lambda device=None: torch.get_rng_state(),  # for the exporter
    "set_rng_state": lambda state, device=None: None,
    "synchronize": card.synchronize,
    "Stream": Stream,
    "Event": Event,
    "stream": card.using,
    "current_stream": lambda device=None: card.stream,
    "default_stream": lambda device=None: card.default_stream,
    "is_current_stream_capturing": lambda: card.stream.graph is not None,
    "CUDAGraph": graphs.CUDAGraph,
    "graph": graphs.graph,
    "graph_pool_handle": graphs.Pool,
}


@contextmanager
def installed(twins=False):
    """The card, for this thread and those that start meanwhile.

    Triton's kernels run in its interpreter, or with `twins` are replaced by their torch twins.
    """
    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_with_card(thread):
        with intercepting():
            bootstrap(thread)

    patches = [
        patch.multiple(torch.cuda, **_TORCH_CUDA),
        patch.object(threading.Thread, "_bootstrap_inner", bootstrap_with_card),
        *(kernels.twins() if twins else [kernels.interpreter()]),
        # These three do not work under a dispatch mode.
        patch.object(torch, "compile", lambda function, **_: function),
        patch.object(torch.onnx, "export", on_the_host()(torch.onnx.export)),
        patch.object(CausalBias, "__new__", on_the_host()(torch.Tensor.__new__)),
    ]
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        stack.enter_context(card.plugged_in())
        stack.enter_context(intercepting())
        yield card
