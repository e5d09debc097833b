"""What Python code can reach from a cell, to tell whether a step has changed any of it."""

import gc
import operator
import random
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._native import _C

# The nearest objects are looked at first. Of a longer container, only the length is.
_MOST_OBJECTS, _LONGEST = 4000, 1000
_LIBRARIES = ("torch", "fused_rnn", "numpy", "builtins", "collections", "functools", "math", "logging")
_INERT = (type(None), bool, int, float, complex, str, bytes, CodeType, FrameType, torch.dtype, torch.device)
_ENTRIES = frozenset({"forward", "__call__", "__getattr__", "__getitem__"})


def _is_a_library_s(module_name: Any) -> bool:
    return str(module_name).split(".")[0] in _LIBRARIES


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(code.co_names).union(*inner)


def _numpy_state(source: Any) -> Any:
    return (
        str(source.bit_generator.state) if isinstance(source, np.random.Generator) else source.get_state()[2:]
    )


_ROLES: list[tuple[Any, Any]] = [
    (_INERT, "inert"),
    (Tensor, "tensor"),
    (dict | list | tuple | set | deque, "container"),
    (FunctionType, "function"),
    (type | ModuleType, "namespace"),
    # These keep their state where the garbage collector does not see it.
    (np.ndarray, lambda array: array.tobytes() if array.size <= _LONGEST else None),
    (np.random.Generator | np.random.RandomState, _numpy_state),
    (random.Random, random.Random.getstate),
    (bytearray, bytes),
]


@lru_cache(maxsize=1024)
def _role_of(kind: Any) -> Any:
    """A word for how its instances are walked, or a function that reads their state."""
    for bases, role in _ROLES:
        if issubclass(kind, bases):
            return role
    if hasattr(kind, "__next__") and not isinstance(kind.__next__, FunctionType):
        return lambda iterator: (operator.length_hint(iterator), repr(iterator))
    return "object"


class Surroundings:
    def __init__(self, root: Any) -> None:
        self.tensors: set[int] = set()  # by id
        self._holders: list[Any] = []
        self._probes: list[tuple[Callable[[Any], Any], Any]] = []
        self._lookups: list[tuple[Mapping[str, Any], Iterable[str]]] = []
        self._namespaces: list[Mapping[str, Any]] = []  # of classes and modules: only what code names counts
        self._names = set(_ENTRIES)
        self._walk(root)
        self._lookups += [(namespace, self._names) for namespace in self._namespaces]
        self._objects, self._values = self._read()

    def have_changed(self) -> bool:
        objects, values = self._read()
        return not _C.are_same(objects, self._objects) or values != self._values

    def _read(self) -> tuple[list[Any], list[Any]]:
        named = [namespace.get(name) for namespace, names in self._lookups for name in names]
        return gc.get_referents(*self._holders) + named, [read(source) for read, source in self._probes]

    def _walk(self, root: Any) -> None:
        seen: dict[int, Any] = {}
        frontier = [root]
        while frontier and len(seen) < _MOST_OBJECTS:
            holders, following = [], []
            for item in frontier:
                role = _role_of(type(item))  # type: ignore[arg-type]
                if role == "inert" or id(item) in seen:
                    continue
                seen[id(item)] = item
                if role == "object" or (role == "container" and len(item) <= _LONGEST):
                    holders.append(item)
                elif role == "tensor":
                    self.tensors.add(id(item))
                elif role == "function":
                    following += self._enter_function(item)
                elif role == "namespace":
                    following += self._enter_namespace(item)
                else:
                    self._probes.append((len if role == "container" else role, item))
                    holders += [item] if hasattr(item, "__next__") else []
            self._holders += holders
            frontier = following + gc.get_referents(*holders)
            if not frontier:
                named = [space[name] for space in self._namespaces for name in self._names if name in space]
                frontier = [item for item in named if id(item) not in seen and not isinstance(item, _INERT)]

    def _enter_function(self, function: FunctionType) -> list[Any]:
        reached = [function.__closure__, function.__defaults__, function.__kwdefaults__]
        if _is_a_library_s(function.__globals__.get("__name__")):
            return reached
        names = _names_in(function.__code__)
        self._names |= names
        self._lookups.append((function.__globals__, names))
        return [*reached, function.__dict__, *map(function.__globals__.get, names)]

    def _enter_namespace(self, space: Any) -> list[Any]:
        if space is np and "random" in self._names:
            return [np.random.random.__self__]  # type: ignore[attr-defined]
        if not _is_a_library_s(space.__name__ if isinstance(space, ModuleType) else space.__module__):
            self._namespaces.append(vars(space))
            return list(getattr(space, "__bases__", ()))
        return []
