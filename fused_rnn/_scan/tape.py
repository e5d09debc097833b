"""Runs one real step of a cell, and notes the torch functions that it applies to its input and state.

Whatever depends on neither is left to torch and autograd, and enters the tape as a constant.
"""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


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


_new: Any = tuple.__new__  # a third of the time of a NamedTuple's own constructor
_METADATA = {"shape", "size", "dim", "ndim", "ndimension", "len", "numel", "dtype", "device", "layout"}
_METADATA |= {"is_floating_point", "is_complex", "is_cuda", "is_cpu", "is_nested", "is_sparse", "is_meta"}
_METADATA |= {"untyped_storage"}  # our own checks ask for it
# These take no values from their tensors, and these only from the first.
_FACTORIES = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_ADAPTERS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_MUTATORS = {"setitem", "set", "batch_norm", "instance_norm", "backward", "register_hook"}
_AUGMENTED = {
    f"i{name}": f"{name}_" for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor")
}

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
    if function not in PRIMITIVES and (getattr(owner, "__module__", "") or "torch").split(".")[0] != "torch":
        return f"{owner.__module__}.{name}"
    if name.startswith("__"):
        return _AUGMENTED.get(name.strip("_"), name.strip("_"))
    is_method = owner is not function
    return "where_method" if name == "where" and is_method else name.removeprefix("special_").lstrip("_")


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
        self.tensors: list[Tensor] = []  # by number. Holding them keeps their ids apart
        self.foreign: list[Tensor] = []  # those that no function here has made
        self.objection = ""  # why the step cannot stand for all steps
        self._slots: dict[int, Slot] = {}
        self._grad_enabled = torch.is_grad_enabled()
        self._varies = False
        self.arguments = tuple([self._add(tensor, True) for tensor in arguments])

    def run(self, step: Callable[..., Any], *arguments: Any) -> Any:
        taping_threads.append(threading.get_ident())
        try:
            with self:
                return step(*arguments)
        finally:
            taping_threads.remove(threading.get_ident())

    def slot_of(self, tensor: Tensor) -> Slot:
        slot = self._slots.get(id(tensor))
        if slot is None:
            self.foreign.append(tensor)
            slot = self._add(tensor, False)
        return slot

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in _METADATA or self.objection:
            return function(*args, **kwargs)
        if function in DECOMPOSITIONS:
            with self:
                return DECOMPOSITIONS[function](*args, **kwargs)
        self.names.append(name)
        self._varies = False
        arguments: tuple[Any, ...] = (tuple, *map(self._encode, args))
        keywords = tuple([(key, self._encode(value)) for key, value in kwargs.items()]) if kwargs else ()
        varies = self._varies and name not in _FACTORIES
        if name in _ADAPTERS:
            varies = arguments[1].varies
        result = function(*args, **kwargs)

        results: tuple[Slot, ...] = ()
        if isinstance(result, Tensor):
            results = (self._add(result, varies),)
        elif isinstance(result, tuple | list):
            results = tuple([self._add(part, varies) for part in result if isinstance(part, Tensor)])
        if kwargs.get("inplace"):
            name += "_"
        if "generator" in kwargs:
            self.objection = f"draws random numbers at each step, with {name}"
        elif (
            name in _MUTATORS
            or kwargs.get("out") is not None
            or (name[-1:] == "_" and not self._owns(arguments))
        ):
            self.objection = f"changes a tensor in place at each step, with {name}"
        elif varies and torch.is_grad_enabled() != self._grad_enabled:
            self.objection = f"calls {name} in an autograd.Function or with another grad mode"
        elif varies:
            self.entries.append(_new(Entry, (name, arguments, keywords, results)))
        return result

    def _owns(self, arguments: tuple[Any, ...]) -> bool:
        return len(arguments) > 1 and isinstance(arguments[1], Slot) and arguments[1].varies

    def _add(self, tensor: Tensor, varies: bool) -> Slot:
        if (
            type(tensor) not in (Tensor, nn.Parameter)
            or tensor.layout is not torch.strided
            or tensor.is_nested
        ):
            self.objection = f"uses a {type(tensor).__name__} that is not an ordinary dense tensor"
            return Slot(-1, torch.Size(), tensor.dtype, varies)
        slot = self._slots[id(tensor)] = _new(Slot, (len(self.tensors), tensor.shape, tensor.dtype, varies))
        self.tensors.append(tensor)
        return slot

    def _encode(self, value: Any) -> tuple[Any, ...]:
        if (slot := self._slots.get(id(value))) or isinstance(value, Tensor):
            slot = slot or self.slot_of(value)
            self._varies |= slot.varies
            return slot
        if isinstance(value, tuple | list):
            return (list if isinstance(value, list) else tuple, *map(self._encode, value))
        if isinstance(value, slice):
            return (slice, *map(self._encode, (value.start, value.stop, value.step)))
        return type(value), value
