"""The most that some work holds in tensors at once. On the meta device, at any size."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.scaled_dot_product_attention.default:
            result = torch.empty_like(args[0])  # a card's kernels never store the scores
        else:
            result = func(*args, **kwargs or {})
        given = {x.untyped_storage() for x in tree_leaves(args) if isinstance(x, torch.Tensor)}
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and (storage := x.untyped_storage()) not in given:
                self.sizes[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def peak_bytes(work):
    with torch.inference_mode(), _LiveBytes() as live:
        work()
    return live.peak
