"""Runs one real step of a cell, and notes the torch functions that it applies to its input and state.

Whatever depends on neither is left to torch and autograd, and enters the tape as a constant.
"""

import math
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._native import _C


class Slot(NamedTuple):
    """A tensor on the tape."""

    number: int
    shape: torch.Size
    dtype: torch.dtype
    varies: bool  # from step to step


class Entry(NamedTuple):
    """Hashable: `decode` undoes what has been done to the arguments."""

    name: str
    arguments: tuple[Any, ...]
    keywords: tuple[Any, ...]
    results: tuple[Slot, ...]


class Ledger(NamedTuple):
    """A tape's tensors. csrc/binding/python/tape.cpp enters them."""

    slots: dict[int, Slot]  # by id
    tensors: list[Tensor]  # by number. Holding them keeps their ids apart
    foreign: list[Tensor]  # those that no function here has made
    odd: list[Tensor]  # subclasses, and sparse or nested ones
    slot_type: type = Slot
    tensor_type: type = Tensor
    layout: torch.layout = torch.strided


_new: Any = tuple.__new__  # a third of the time of a NamedTuple's own constructor
_METADATA = {"shape", "size", "dim", "ndim", "ndimension", "len", "numel", "dtype", "device", "layout"}
_METADATA |= {"is_floating_point", "is_complex", "is_cuda", "is_cpu", "is_nested", "is_sparse", "is_meta"}
_METADATA |= {"untyped_storage"}  # our own checks ask for it
_METADATA |= {"get_device", "element_size", "nelement"}
# These take no values from their tensors, and these only from the first.
_FACTORIES = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full"}
_FACTORIES |= {"new_empty"}
_ADAPTERS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_ALLOCATORS = {"zeros", "ones", "full", "empty", "tensor", "clone", "new_tensor", *_FACTORIES}
_MUTATORS = {"setitem", "set", "batch_norm", "instance_norm", "backward", "register_hook", "numpy"}
_MUTATORS |= {"fused_moving_avg_obs_fake_quant"}
_AUGMENTED = {f"i{op}": f"{op}_" for op in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")}
_AUGMENTED |= {f"i{op}": f"{op}_" for op in ("and", "or", "xor", "lshift", "rshift")}

_SPECIAL = {"type", "new_tensor", *_FACTORIES, *_ADAPTERS, *_MUTATORS}

# Functions of this package's that a tape takes as they are
PRIMITIVES: set[Callable[..., Any]] = set()
# torch's that it sees through, each with the same thing in smaller steps
DECOMPOSITIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
# The threads on which a tape is running. Our own cells show it their equations, not their kernels.
taping_threads: list[int] = []


@lru_cache(maxsize=1024)
def name_of(function: Any) -> str:
    """One name for a function, its method and its operator. A final underscore means in place."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return function.__self__.__name__ if hasattr(function.__self__, "__name__") else "a property"
    owner = getattr(function, "__objclass__", function)
    module = getattr(owner, "__module__", "") or "torch"
    if "ops" in module.replace("_", ".").split("."):  # anyone may register one as "relu"
        return f"torch.ops.{function}"
    if function not in PRIMITIVES and module.split(".")[0] != "torch":
        return f"{module}.{name}"
    if name.startswith("__"):
        return _AUGMENTED.get(name.strip("_"), name.strip("_"))
    is_method = owner is not function
    return "where_method" if name == "where" and is_method else name.removeprefix("special_").lstrip("_")


def _is_masked_fill(tensor: Tensor, index: Any, value: Any) -> bool:
    """As in v[v > 1] = 0."""
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.device == tensor.device
    if not (is_mask and index.shape == tensor.shape and type(value) in (int, float)):
        return False
    # masked_fill refuses a number that an assignment rounds to infinity.
    return not (tensor.is_floating_point() and torch.finfo(tensor.dtype).max < abs(value) < math.inf)


def decode(value: tuple[Any, ...]) -> Any:
    if isinstance(value, Slot):
        return value
    kind, *parts = value
    if kind in (tuple, list):
        return kind(map(decode, parts))
    return slice(*map(decode, parts)) if kind is slice else parts[0]


class Tape(TorchFunctionMode):
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self.names: list[str] = []  # of every function called, on constants too
        self.ledger = Ledger({}, [], [], [])
        self.objection = ""  # why the step cannot stand for all steps
        self._unseen: set[int] = set()  # constants that the step has allocated and not viewed
        self._grad_enabled = torch.is_grad_enabled()
        self.arguments: tuple[Slot, ...] = _C.add_to_tape(self.ledger, arguments, True)

    def run(self, step: Callable[..., Any], *arguments: Any) -> Any:
        taping_threads.append(threading.get_ident())
        try:
            with self:
                return step(*arguments)
        finally:
            taping_threads.remove(threading.get_ident())

    def slots_of(self, tensors: Sequence[Tensor]) -> tuple[Slot, ...]:
        return _C.encode_for_tape(self.ledger, tensors)[0][1:]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            self.objection = "is compiled, in whole or in part"
            return function(*args, **kwargs or {})
        name, kwargs = name_of(function), kwargs or {}
        if name in _METADATA or self.objection:
            return function(*args, **kwargs)
        if name == "setitem" and _is_masked_fill(*args):
            function, name = Tensor.masked_fill_, "masked_fill_"
        if function in DECOMPOSITIONS:
            with self:
                return DECOMPOSITIONS[function](*args, **kwargs)
        self.names.append(name)
        arguments, varies = _C.encode_for_tape(self.ledger, args)
        keywords: tuple[Any, ...] = ()
        if kwargs:
            values, any_varies = _C.encode_for_tape(self.ledger, list(kwargs.values()))
            keywords, varies = tuple(zip(kwargs, values[1:], strict=True)), varies or any_varies
            name += "_" * bool(kwargs.get("inplace"))
        if name in _SPECIAL or kwargs or name[-1:] == "_" or "." in name:
            varies = self._examine(name, args, kwargs, varies)
        if varies and torch.is_grad_enabled() != self._grad_enabled:
            self.objection = f"calls {name} in an autograd.Function or with another grad mode"
        result = function(*args, **kwargs)

        results = _C.add_to_tape(self.ledger, result, varies)
        if varies:
            self.entries.append(_new(Entry, (name, arguments, keywords, results)))
        elif name in _ALLOCATORS or name[-1:] == "_":
            self._unseen.update(slot.number for slot in results)
        else:  # it may have made a view
            self._unseen.clear()
        return result

    def _examine(self, name: str, args: Any, kwargs: dict[str, Any], varies: bool) -> bool:
        """Objects to a call that has a side effect. Tells whether its result varies."""
        is_in_place, first = name[-1:] == "_", self.ledger.slots.get(id(args[0])) if args else None
        if is_in_place and first and first.number in self._unseen:
            self.ledger.tensors[first.number] = args[0].clone()  # for the calls that read it as it was
        elif (
            (is_in_place and not (first and first.varies))
            or (name in _MUTATORS and kwargs.get("training", True))
            or kwargs.get("out") is not None
        ):
            self.objection = f"may change a tensor in place at each step, with {name}"
        if "generator" in kwargs:
            self.objection = f"draws random numbers at each step, with {name}"
        if name.startswith("torch.ops."):
            self.objection = f"calls {name}, which scan does not know"

        if name in _FACTORIES or (name == "type" and len(args) + len(kwargs) == 1):
            return False
        if name == "new_tensor":
            return _C.encode_for_tape(self.ledger, [*args[1:], *kwargs.values()])[1]
        return first.varies if name in _ADAPTERS and first else varies
