"""Which tensors are on the card, and what each operator may do with them.

The mark is on the storage and not in the tensor's class, so that it follows views, `nn.Parameter`
and the assignment to `.data` with which `Module.to` moves a weight. One mode sees torch's Python
calls and answers for the device; the other sees the operators that they come down to.
"""

import threading
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from tests.helpers.fake_cuda.card import DEVICE, Sighting, card

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class _Call(threading.local):
    wants_card = False  # whether the Python call in progress makes its tensors there


_call = _Call()


def is_on_card(tensor):
    return hasattr(tensor.untyped_storage(), "is_on_card")


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "is_pinned_memory")


def _pinned(tensor):
    tensor.untyped_storage().is_pinned_memory = True
    return tensor


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return (
        [t for each in value for t in tensors_in(each)] if isinstance(value, list | tuple) else []
    )


def poison(tensors, integer=0):
    """Integers may be indices, and a capture goes on computing with them."""
    for tensor in tensors:
        tensor.fill_(torch.nan if tensor.is_floating_point() else integer)


def launch(what, function, args, kwargs, written=(), rehearse=None):
    """Runs one piece of work on the current stream, or adds it to the stream's capture.

    A capture calls `rehearse` instead, which makes the outputs and changes nothing else.
    """
    used = {tensor.untyped_storage() for tensor in tensors_in((args, kwargs))}
    if graph := card.stream.graph:  # a CPU scalar is passed by value
        args = [a.clone() if isinstance(a, Tensor) and not is_on_card(a) else a for a in args]
    run = partial(function, *args, **kwargs)
    returned = rehearse() if graph and rehearse else run()
    outputs = tensors_in(returned)
    results = [tensor for tensor in outputs if tensor.untyped_storage() not in used]
    for tensor in results:
        tensor.untyped_storage().is_on_card = True
    written = [tensor.untyped_storage() for tensor in (*written, *results)]
    if graph:
        graph.keep(run, outputs, results, used, written)
    else:
        card.enqueue(what, used, written)
    return returned


def mixed_devices(what):
    return RuntimeError(
        f"Expected all tensors to be on the same device, but {what} found cuda:0 and cpu"
    )


def _names_card(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


@contextmanager
def _making(on_card):
    before, _call.wants_card = _call.wants_card, on_card
    try:
        yield
    finally:
        _call.wants_card = before


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if kwargs.get("device") is None and args and isinstance(args[0], Tensor):
        device = DEVICE if is_on_card(args[0]) else device
    if device is not None and device.type == "meta":
        return tensor.to(device, dtype)
    to_card = is_on_card(tensor) if device is None else _names_card(device)
    form = {"dtype": dtype, "memory_format": memory_format or torch.preserve_format}
    with _making(to_card):
        if to_card == is_on_card(tensor):
            return tensor.to(device=device and "cpu", copy=copy, **form)
        with torch._C._DisableTorchDispatch():
            moved = torch.empty_like(tensor, **form)
        if to_card:
            moved.untyped_storage().is_on_card = True
        elif non_blocking:
            _pinned(moved)
        return moved.copy_(tensor, non_blocking)


def _pin_memory(tensor):
    if is_on_card(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return tensor if is_pinned(tensor) else _pinned(tensor.clone())


def _refuse_numpy(tensor, *args, force=False, **kwargs):
    if force:
        return _to(tensor.detach(), "cpu").numpy()
    raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first")


_OF_ANY_TENSOR = {
    Tensor.to: _to,
    Tensor.cpu: lambda tensor, **kwargs: _to(tensor, "cpu", **kwargs),
    Tensor.cuda: lambda tensor, device=None, **kwargs: _to(tensor, DEVICE, **kwargs),
    Tensor.type_as: _to,
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: is_pinned,
}
_OF_CARD_TENSOR = {
    Tensor.device.__get__: lambda _: DEVICE,
    Tensor.is_cuda.__get__: lambda _: True,
    Tensor.is_cpu.__get__: lambda _: False,
    Tensor.get_device: lambda _: DEVICE.index,
    Tensor.record_stream: lambda _, stream: None,
    Tensor.tolist: lambda tensor: _to(tensor, "cpu").tolist(),
    Tensor.numpy: _refuse_numpy,
    Tensor.__array__: _refuse_numpy,
    Tensor.__deepcopy__: lambda tensor, memo: tensor.clone(),
    Tensor.new_tensor: lambda tensor, data, dtype=None, device=DEVICE: _to(
        torch.tensor(data, dtype=dtype or tensor.dtype), device
    ),
}


class _Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not card.is_plugged_in or function is torch._C._nn._parse_to:
            return function(*args, **kwargs)
        if function in _OF_ANY_TENSOR:
            return _OF_ANY_TENSOR[function](*args, **kwargs)
        if function in _OF_CARD_TENSOR and is_on_card(args[0]):
            return _OF_CARD_TENSOR[function](*args, **kwargs)
        if kwargs.get("pin_memory"):
            made = self.__torch_function__(function, types, args, kwargs | {"pin_memory": False})
            return _pin_memory(made)

        if (device := kwargs.get("device")) is None:
            wants_card = any(map(is_on_card, tensors_in((args, kwargs))))
        elif function in _FROM_DATA and torch.device(device).type != "meta":
            return _to(function(*args, **kwargs | {"device": None}), device)
        elif wants_card := _names_card(device):
            kwargs = kwargs | {"device": "cpu"}
        if wants_card and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        with _making(wants_card):
            return function(*args, **kwargs)


class OperatorMode(TorchDispatchMode):
    """Without the base class's process-wide flags, which threads would leave in any state."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __enter__(self):
        _push_mode(self)

    def __exit__(self, *error):
        _pop_mode()


class _Operators(OperatorMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not card.is_plugged_in:
            return operator(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        on_host = [tensor for tensor in inputs if not is_on_card(tensor)]
        is_factory = not inputs or kwargs.get("device") is not None
        if not (_call.wants_card if is_factory else len(on_host) < len(inputs)):
            return operator(*args, **kwargs)
        if _is_composite(operator):  # inference mode leaves these whole
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)

        name, written = operator.overloadpacket.__name__, written_by(operator, args, kwargs)
        if name == "copy_" and on_host:
            return _transfer(*args, **kwargs)
        if name in _INDEXING:
            _check_indexing(*args[:3])
        elif not is_factory and (
            any(tensor.dim() or name in ("cat", "stack") for tensor in on_host)
            or not all(map(is_on_card, written))
        ):
            raise mixed_devices(name)
        rehearse = partial(as_returned, operator, written) if written else None
        if name not in _INDEXING and _waits(operator) and kwargs.get("output_size") is None:
            card.refuse_in_capture(name)
            returned = launch(name, operator, args, kwargs, written)
            card.wait("item" if name == "_local_scalar_dense" else name)
            return returned
        return launch(name, operator, args, kwargs, written, rehearse)


@cache
def _is_composite(operator):
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE)


@cache
def _waits(operator):
    """The host needs a value from the device: the result, its size, or whether it failed."""
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return bool(tags & set(operator.tags)) or "_linalg_check_errors" in operator.name()


@cache
def _written_arguments(operator):
    arguments = enumerate(operator._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


def written_by(operator, args, kwargs):
    places = _written_arguments(operator)
    return tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in places])


def as_returned(operator, written):
    """What an operator that writes to its arguments returns."""
    returned = tuple(written[: len(operator._schema.returns)])
    return returned if len(returned) > 1 else next(iter(returned), None)


def _check_indexing(tensor, indices, value=None):
    indices = tensors_in(indices)
    is_host_value = value is not None and not is_on_card(value)
    if not is_on_card(tensor) or (is_host_value and value.dim()):
        raise mixed_devices("indexing")
    is_masked = any(index.dtype == torch.bool for index in indices)
    if not all(map(is_on_card, indices)):
        card.wait("upload of an index")
    elif is_masked and not (is_host_value and len(indices) == 1):  # which is a masked_fill_
        card.wait("indexing by a mask")
    elif is_host_value and not is_masked:
        card.wait("upload of a scalar")


def _transfer(target, source, non_blocking=False):
    """Only pinned memory is copied without a wait."""
    is_upload = is_on_card(target)
    what, on_host = ("upload", source) if is_upload else ("download", target)
    if not target.numel():
        return target
    if card.stream.graph:
        card.stream.graph.fail(f"a copy between host and device ({what})")
    launch(what, Tensor.copy_, (target, source), {}, [target] if is_upload else [])
    if not (non_blocking and is_pinned(on_host)):
        card.wait(what)
    elif is_upload:
        race = Sighting.here("pinned memory changed before its upload was sure to have ended")
        card.once_ended(partial(_check_unchanged, source, source.clone(), race))
    else:
        card.once_ended(partial(target.copy_, target.clone()))
        poison([target], integer=113)
    return target


def _check_unchanged(tensor, before, race):
    if not torch.allclose(tensor, before, rtol=0, atol=0, equal_nan=True):
        card.races.append(race)


@contextmanager
def intercepting():
    """For this thread. It does nothing while the card is unplugged, as a thread may outlive it."""
    with _Functions(), _Operators():
        yield
