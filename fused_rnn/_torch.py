"""Every private name of torch's that the package uses. Where one is missing, a slower way takes over."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.jit import is_tracing
from torch.overrides import has_torch_function_unary

from ._native import _C

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _private(path: str, fallback: Any = None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return fallback


class _Identity(torch.autograd.Function):
    """Lacks setup_context and jvp, so torch.func refuses it."""

    @staticmethod
    def forward(ctx: Any) -> None:
        pass


def _probe_transforms() -> bool:
    if is_compiling():
        return True  # what is right under a transform is right without one
    try:
        _Identity.apply()
    except RuntimeError:
        return True
    try:
        forward_ad.make_dual(_ZERO, _ZERO)
    except (RuntimeError, NameError):
        return False
    return True


_ZERO = torch.zeros((), device="cpu")
_functorch_active = _private("_C._are_functorch_transforms_active")
_interpreter_stack = _private("_C._functorch.get_interpreter_stack")
_can_ask = _functorch_active is not None and _private("autograd.forward_ad._current_level") is not None


def is_transformed() -> bool:
    """Under a torch.func transform or forward-mode AD."""
    return (_functorch_active() or forward_ad._current_level >= 0) if _can_ask else _probe_transforms()


def is_eager() -> bool:
    """Nothing transforms or records the call."""
    return not (is_compiling() or is_transformed() or is_tracing())


@cache
def _kind_of(key: Any) -> str:
    return key.name.lower()  # pybind11 searches for a name


def transforms() -> list[str]:
    """Those at work, outermost first: "duals" for plain forward-mode AD, "vmap", "grad", "jvp" and so on."""
    if not _can_ask or _interpreter_stack is None:
        return ["unknown"] if is_transformed() else []
    kinds = [_kind_of(level.key()) for level in _interpreter_stack() or ()]
    return ["duals", *kinds] if forward_ad._current_level >= 0 and "jvp" not in kinds else kinds


# Each of these may say yes in error.
may_autocast: Callable[[], bool] = _private("_C._is_any_autocast_enabled", lambda: True)
will_execute: Callable[[Any], bool] = _private("_C._will_engine_execute_node", lambda node: True)
_dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 1)
_top_hooks = _private("_C._autograd._top_saved_tensors_default_hooks", lambda _: (_private,))


def is_watched(input: Any) -> bool:
    """A mode, a subclass or the profiler may want to see the ops that run."""
    is_profiled = getattr(profiler, "_is_profiler_enabled", True)
    return is_profiled or has_torch_function_unary(input) or _dispatch_modes() > 0


def is_making_graph() -> bool:
    """make_fx records the ops that run."""
    if _dispatch_modes() == 0:
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # imports SymPy

    return get_proxy_mode() is not None


_PYTHON_DISPATCHER = _private("DispatchKey.PythonDispatcher")


def present_kernel(op: Any, key: str) -> Callable[..., Any]:
    """What a composite op now does at a dispatch key, as a function of the keys and its arguments."""
    kernel = torch.library.get_kernel(op, key)

    def call(keys: Any, *arguments: Any) -> Any:
        if key == "BackendSelect":  # it has no kernel, and falls through
            return op.redispatch(keys.remove(getattr(torch.DispatchKey, key)), *arguments)
        if key.startswith("Autograd") and _PYTHON_DISPATCHER is not None and keys.has(_PYTHON_DISPATCHER):
            return op.decompose(*arguments)  # Python's version, which takes symbolic sizes
        return kernel.call_boxed(keys, *arguments)

    return call


def forget_dispatch(op: Any) -> None:
    """Python's dispatcher remembers which of an op's kernels it chose."""
    getattr(op, "_dispatch_cache", {}).clear()


def hooks_may_alter_saved_tensors() -> bool:
    """torch's own hooks, for checkpointing and offloading, give every bit back."""
    hooks = _top_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", "") not in (
        "torch.utils.checkpoint",
        "torch.autograd.graph",
    )


_below_autograd = _private("_C._AutoDispatchBelowAutograd")


def call_below_autograd(op: Callable[..., list[Tensor]], *arguments: Any) -> list[Tensor]:
    with _below_autograd() if _below_autograd else torch.inference_mode():
        results = op(*arguments)
    return results if _below_autograd else [result.clone() for result in results]


def _assert_now(condition: Tensor, message: str) -> None:
    if not condition:
        raise ValueError(message)


assert_without_waiting: Callable[[Tensor, str], None] = _private("_assert_async", _assert_now)
_get_tracing_state = _private("_C._get_tracing_state", lambda: None)
_set_tracing_state = _private("_C._set_tracing_state", lambda state: None)


@contextmanager
def jit_tracing_paused() -> Iterator[None]:
    """Spares a trace the nodes and warnings of what it has no use for."""
    state = _get_tracing_state()
    if state is not None:
        _set_tracing_state(None)
    try:
        yield
    finally:
        if state is not None:
            _set_tracing_state(state)


def compiled_only_inline(function: _Function) -> _Function:
    """Dynamo may trace through `function`, but after a graph break it and all it calls run eagerly.

    Otherwise each helper would be compiled on its own, and again for every layer's shapes.
    """
    set_strategy = _private("_C._dynamo.eval_frame.set_code_exec_strategy")
    strategy = _private("_C._dynamo.eval_frame._FrameExecStrategy")
    skip = _private("_C._dynamo.eval_frame._FrameAction.SKIP")
    if None not in (set_strategy, strategy, skip):
        set_strategy(function.__code__, strategy(skip, skip))
    return function


def constant_when_compiled(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_precision_getter = _private("_C._get_fp32_precision_getter")


@constant_when_compiled
def cpu_rnn_precision() -> str:
    """The public attribute takes half as long as a small step."""
    if _precision_getter is None:
        return torch.backends.mkldnn.rnn.fp32_precision  # type: ignore[attr-defined]
    return _precision_getter("mkldnn", "rnn")


@constant_when_compiled
def may_break_graph() -> bool:
    """False under `fullgraph=True` and a strict export."""
    current = _private("_dynamo.symbolic_convert.InstructionTranslator.current_tx", lambda: None)()
    return not (getattr(current, "one_graph", False) or torch.compiler.is_exporting())


GLOBAL_HOOKS = [_private(f"nn.modules.module._global_forward_{kind}") for kind in ("hooks", "pre_hooks")]


def children_by_name(module: nn.Module) -> dict[str, Any]:
    children = vars(module).get("_modules")
    return dict(module.named_children()) if children is None else children


_module_getattr = nn.Module.__getattr__


def read_weights(module: Any) -> Sequence[Tensor]:
    """What attribute access gives now for each of the module's `_weight_names`."""
    if is_dynamo_compiling():
        return [getattr(module, name) for name in module._weight_names]
    return _C.read_attributes(_module_getattr, "_parameters", module, module._weight_names)


class FlatWeights(nn.RNNBase):
    """torch.nn's lists of a layer's weights and of their names, which outside code reads and edits.

    An edit of the weights holds, as it does there, until a weight is replaced by name.
    """

    OWN_ATTRIBUTES = ("_listed_weights",)
    LIST_OF_NAMES = "_flat_weights_names"
    _weight_names: list[str]
    _listed_weights: Any  # what the list held when we last made it

    def _list_weights(self, names: list[list[str]]) -> None:
        """`names` has a list for each layer and direction."""
        self._all_weights = names
        self.__dict__[self.LIST_OF_NAMES] = [name for group in names for name in group]
        self._init_flat_weights()

    def _take_over_list(self, names: list[list[str]]) -> None:
        """From torch.nn's own class, with any edit that holds there."""
        if not self.__dict__.keys() >= {"_flat_weights", self.LIST_OF_NAMES}:
            return self._list_weights(names)
        given, references = self._flat_weights, getattr(self, "_flat_weight_refs", [])
        self._init_flat_weights()
        if _C.are_same([reference and reference() for reference in references], self._listed_weights):
            self._flat_weights = list(given)

    def _init_flat_weights(self) -> None:
        # torch.nn evaluates a parametrization here, which leaves a non-leaf tensor and breaks deepcopy.
        stored: dict[str, Any] = dict(self.named_parameters(recurse=False, remove_duplicate=False))
        stored |= dict(self.named_buffers(recurse=False, remove_duplicate=False)) | self.__dict__
        names = self._flat_weights_names
        absent = None if stored.keys() >= set(names) else next(self.parameters(), _ZERO).new_empty(0)
        self._set_list([stored.get(name, absent) for name in names])
        self._flat_weight_refs = [None] * len(names)
        self.flatten_parameters()

    def _refresh_list(self) -> None:
        """For what runs torch's kernels: TorchScript, or a subclass, which calls this first."""
        if self._edited_weights() is None:
            self._set_list([getattr(self, name, None) for name in self._flat_weights_names])

    _update_flat_weights = _refresh_list

    def _set_list(self, weights: list[Any]) -> None:
        self.__dict__.update(_flat_weights=weights, _listed_weights=tuple(weights))

    def _replace_in_list(self, name: str, weight: Any) -> None:
        if "_listed_weights" in self.__dict__ and name in self._flat_weights_names:
            pairs = zip(self._flat_weights_names, self._listed_weights, strict=False)
            self._set_list([weight if listed_name == name else listed for listed_name, listed in pairs])

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        FlatWeights._replace_in_list(self, name, value)  # `revert` sets __class__

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._replace_in_list(name, param)

    def _edited_weights(self) -> list[Any] | None:
        weights, listed = self._flat_weights, self._listed_weights
        if is_dynamo_compiling():
            if len(weights) == len(listed) and all(a is b for a, b in zip(weights, listed, strict=True)):
                return None
        elif _C.are_same(weights, listed):
            return None
        pairs = zip(self._flat_weights_names, listed, strict=False)
        return weights if all(getattr(self, name, weight) is weight for name, weight in pairs) else None

    def _read_weights(self) -> Sequence[Tensor]:
        edited = self._edited_weights()
        if edited is not None and len(edited) != len(self._weight_names):
            raise RuntimeError(f"_flat_weights has {len(edited)} entries, for {self._weight_names}")
        return read_weights(self) if edited is None else edited

    def _slow_forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs while tracing. The legacy ONNX exporter passes a bare layer all its arguments by position."""
        if len(args) == 6 and type(self).forward.__module__.startswith("fused_rnn."):
            input, hx, *given, as_tensor = args
            with jit_tracing_paused():
                return_states = bool(as_tensor)
            marks = dict(zip(("lengths", "reset", "mask"), given, strict=True))
            return super()._slow_forward(input, hx, **marks, return_states=return_states)
        return super()._slow_forward(*args, **kwargs)

    def _list_of_weights(self) -> list[Tensor]:
        return self._flat_weights  # type: ignore[return-value]


def hand_back_list(layer: nn.RNNBase) -> None:
    """To a layer that is torch.nn's again."""
    getattr(layer, "_init_flat_weights", lambda: None)()
