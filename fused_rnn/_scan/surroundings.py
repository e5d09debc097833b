"""What Python code can reach from a cell, to tell whether a step has changed any of it."""

import gc
import itertools
import operator
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import _torch
from .._native import _C

# The nearest objects are looked at first. The items of a longer container are compared, but not looked into.
_MOST_OBJECTS, _LONGEST, _MOST_COMPARED = 4000, 1000, 100_000
_LIBRARIES = {"torch", "fused_rnn", "numpy", "einops"}
_LIBRARIES |= {"builtins", "collections", "functools", "math", "logging", "typing"}
_INERT = (type(None), bool, int, float, complex, str, bytes, CodeType, FrameType, torch.dtype, torch.device)
# Code that has one of these may reach an attribute without naming it.
_REFLECTION = {"getattr", "attrgetter", "vars", "__dict__", "__getattribute__", "get_submodule", "apply"}
_REFLECTION |= {prefix + name for prefix in ("", "_", "named_") for name in ("children", "modules")}
_UNNAMED_METHODS = {name for name in (*dir(int), *dir(list)) if name.startswith("__")} - {*dir(object)}
_UNNAMED_METHODS |= {f"__{name}__" for name in ("call", "getattr", "setattr", "get", "next", "enter", "exit")}
_UNNAMED_METHODS |= {"__matmul__", "__rmatmul__"}
_STORES = [name for name in vars(nn.Module()) if name.endswith(("hooks", "parameters", "buffers"))]
_BUILT_IN = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


@lru_cache(maxsize=1024)
def _is_a_library_s(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


@lru_cache(maxsize=1024)
def _names_in(code: CodeType, module_name: str | None) -> frozenset[str] | None:
    """None for a library's code, which is not followed."""
    if _is_a_library_s(module_name):
        return None
    inner = [_names_in(part, module_name) or () for part in code.co_consts if isinstance(part, CodeType)]
    return frozenset(code.co_names).union(*inner)


def _numpy_state(source: Any) -> Any:
    is_generator = isinstance(source, np.random.Generator)
    return pickle.dumps(source.bit_generator.state if is_generator else source.get_state(legacy=False))


_ROLES: list[tuple[Any, Any]] = [
    (_INERT, "inert"),
    (Tensor, "tensor"),
    (dict | list | tuple | set | deque, "container"),
    (FunctionType, "function"),
    (type | ModuleType, "namespace"),
    (type(_names_in), "cache"),  # a hit reorders it
    # These keep their state where the garbage collector does not see it.
    (np.ndarray, lambda array: array.tobytes() if array.size <= _MOST_COMPARED else None),
    (np.random.Generator | np.random.RandomState, _numpy_state),
    (random.Random, random.Random.getstate),
    (bytearray, bytes),
    ((itertools.cycle, torch.jit.ScriptFunction), "opaque"),
]


def _is_plain_class(kind: type) -> bool:
    return not (
        _is_a_library_s(str(kind.__module__)) or kind.__flags__ & _BUILT_IN or vars(kind).get("__slots__")
    )


@lru_cache(maxsize=1024)
def _role_of(kind: Any) -> Any:
    """A word for how its instances are walked, or a function that reads their state."""
    for bases, role in _ROLES:
        if issubclass(kind, bases):
            return role
    if kind.__dictoffset__ and all(map(_is_plain_class, set(kind.__mro__) - {nn.Module, object})):
        return "instance"
    if hasattr(kind, "__next__") and not isinstance(kind.__next__, FunctionType):
        return lambda iterator: (operator.length_hint(iterator), repr(iterator))
    return "object"


class Walk(NamedTuple):
    """csrc/binding/python/surroundings.cpp enters tensors, functions, and what merely holds others."""

    seen: dict[int, Any]  # by id
    holders: list[Any]
    lookups: list[tuple[Mapping[str, Any], Iterable[str]]]
    names: set[str]  # that the code has
    role_of: Callable[[Any], Any] = _role_of
    names_in: Callable[..., Any] = _names_in
    longest: int = _LONGEST


class Surroundings:
    def __init__(self, root: Any) -> None:
        self.opaque = ""  # names something whose doings cannot be seen
        self._walked = Walk({}, [], [], {"forward"})
        self._seen, self._holders, lookups, self._names = self._walked[:4]
        self._compared: set[int] = set()  # the ids of long containers' items
        self._probes: list[tuple[Callable[[Any], Any], Any]] = []
        self._namespaces: list[Mapping[str, Any]] = []  # of classes and modules: only what code names counts
        self._attributes: list[Mapping[str, Any]] = []  # of instances: likewise, since models are huge
        self._walk(root)
        lookups += [(namespace, self._names) for namespace in self._namespaces]
        self._objects, self._values = self._read()

    def have(self, item: Any) -> bool:
        return id(item) in self._seen or id(item) in self._compared

    def have_changed(self) -> bool:
        objects, values = self._read()
        return not _C.are_same(objects, self._objects) or values != self._values

    def _read(self) -> tuple[list[Any], list[Any]]:
        return _C.read_walked(self._walked), [read(source) for read, source in self._probes]

    def _walk(self, root: Any) -> None:
        frontier, name_count = [root, *_torch.GLOBAL_HOOKS], 0
        while frontier and len(self._seen) < _MOST_OBJECTS:
            frontier, others = _C.walk_objects(self._walked, frontier)
            for role, item in others:
                if role == "namespace":
                    frontier += self._enter_namespace(item)
                elif role == "instance":
                    frontier += self._enter_instance(item)
                elif role == "cache":
                    frontier += gc.get_referents(item)
                elif role == "container":
                    self._enter_long_container(item)
                elif role == "opaque":
                    self.opaque = "TorchScript" if callable(item) else "itertools.cycle"
                else:
                    self._probes.append((role, item))
                    if hasattr(item, "__next__"):
                        self._holders.append(item)
                        frontier += gc.get_referents(item)
            if (self._namespaces or self._attributes) and (others or len(self._names) > name_count):
                frontier += self._named()
                name_count = len(self._names)

    def _named(self) -> list[Any]:
        spaces = self._namespaces + self._attributes
        named = [space[name] for space in spaces for name in space.keys() & self._names]
        if not self._names.isdisjoint(_REFLECTION):
            named += [item for space in self._attributes for item in space.values()]
        return named

    def _enter_instance(self, instance: Any) -> list[Any]:
        """Its attributes are used by code that names them, but for a module's hooks and weights."""
        attributes = vars(instance)
        children = _torch.children_by_name(instance) if isinstance(instance, nn.Module) else {}
        self._attributes += [attributes, children]
        self._holders += [attributes, children]
        return [type(instance), *map(attributes.get, _STORES)]

    def _enter_long_container(self, container: Any) -> None:
        self._probes.append((len, container))
        if len(container) <= _MOST_COMPARED:
            self._holders.append(container)
            self._compared.update(map(id, gc.get_referents(container)))

    def _enter_namespace(self, space: Any) -> list[Any]:
        if space is np and "random" in self._names:
            return [np.random.random.__self__]  # type: ignore[attr-defined]
        if not _is_a_library_s(str(space.__name__ if isinstance(space, ModuleType) else space.__module__)):
            self._namespaces.append(vars(space))
            if isinstance(space, type):
                return [*space.__bases__, *map(vars(space).get, vars(space).keys() & _UNNAMED_METHODS)]
        return []
