"""Stream: frame-by-frame inference on the CPU."""

import copy
import operator
import pickle
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit import is_tracing

from .._native import _C, spec_of
from .._ops import schema
from .._ops.call import Call
from .._ops.checks import check_storage, is_recorded
from .._ops.frontend import State, join_state
from .._ops.packed import PackedWeight, as_tensor, round_to_int8
from .._scan.frames import fuse_layers, run_layers
from .._scan.layers import run_with_activations
from .._torch import is_transformed, is_watched
from .snapshot import describe, what_a_call_adds

Frame = TypeVar("Frame", Tensor, np.ndarray)
_PRECISIONS = ("float32", "tf32", "bfloat16", "int8")


class Stream:
    """A snapshot of a unidirectional layer or a cell that takes one frame at a time and carries the state.

    It computes what the layer does in eval mode, in float32 (a float64 layer stays in float64). Later edits
    to the layer do not reach it.

    Args:
        layer: one of this package's six classes, or one of torch.nn's, on any device.
        batch_size: the number of independent rows in every frame.
        precision: "bfloat16" and "int8" store the weights in a half and a quarter of the bytes, and "tf32"
            allows int16 products. Frames and the state stay in float32. A quantized layer stays in int8.

    `copy.copy` gives a Stream with a state of its own that shares the weights, also between threads.
    """

    _activations: Any = None  # the layer's own, with which it runs through scan

    def __init__(self, layer: nn.Module, batch_size: int = 1, precision: str = "float32") -> None:
        if precision not in _PRECISIONS:
            raise ValueError(f"precision must be one of {_PRECISIONS}, got {precision!r}")
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        call = describe(layer)
        if added := what_a_call_adds(layer):
            raise ValueError(
                f"a Stream runs only a layer's weights, so it cannot stream one that has {added}"
            )
        if call.flags & schema.BIDIRECTIONAL:
            raise ValueError("a bidirectional layer cannot be streamed: its output depends on later frames")
        if any(weight.is_meta for weight in call.weights):
            raise ValueError("the layer is on the meta device, so it has no weights to stream")
        self._layer_dtype = call.weights[0].dtype
        if isinstance(call.weights[0], PackedWeight) and precision not in ("float32", "int8"):
            raise ValueError(f"a quantized layer streams in int8, so precision cannot be {precision!r}")
        dtype = (
            torch.promote_types(self._layer_dtype, torch.float32) if precision == "float32" else torch.float32
        )
        self._is_cell = bool(call.flags & schema.SINGLE_STEP)
        self._options = call.cell, call.flags & ~(schema.SINGLE_STEP | schema.RECOMPUTE), call.zoneout
        with torch.inference_mode(False), torch.no_grad():  # or the state could be set only in that mode
            self._weights = _snapshot(call, batch_size, dtype, precision)
            if activations := getattr(layer, "_activations", None):
                self._activations = {name: _frozen(function, dtype) for name, function in activations.items()}
                self._weights = tuple(as_tensor(weight).to(dtype) for weight in self._weights)
            self._state = [
                torch.zeros(call.layers(), batch_size, w, dtype=dtype, device="cpu")
                for w in call.state_widths()
            ]
        self._start()

    def _start(self) -> None:
        state = tuple(self._state)
        self._native = None if self._activations else _C.open_stream(self._weights, *self._options, state)
        self._fused: Any = None  # the layers' kernels, once a frame has come, or False

    def __call__(self, frame: Frame, rows: Any = None) -> Frame:
        """Takes (B, I), or (T, B, I) whatever the layer's `batch_first`, and returns the layer's output.

        With `rows`, distinct row numbers or a boolean mask, only those step, and `frame` has a row for each.
        """
        is_usual = type(frame) is np.ndarray or not (is_watched(frame) or is_tracing() or is_transformed())
        output = _C.step_stream(self._native, frame, rows) if is_usual and self._native else None
        return self._convert_and_run(frame, rows) if output is None else output

    def _convert_and_run(self, frame: Any, rows: Any) -> Any:
        """For what the kernels cannot take as it is: says what is wrong with it, or converts it."""
        if isinstance(frame, np.ndarray):
            native = frame.astype(frame.dtype.newbyteorder("="), order="C")
            return self._convert_and_run(torch.from_numpy(native), rows).numpy()
        if not isinstance(frame, Tensor):
            raise TypeError(f"a Stream's frame must be a tensor or a NumPy array, got {type(frame).__name__}")
        if is_recorded():
            raise RuntimeError(
                "a Stream keeps its state to itself, so it cannot be traced, exported or transformed: "
                "call the layer, and pass it the state"
            )
        h = self._state[0]
        numbers = None if rows is None else self._numbers_of(rows)
        if numbers and len(set(numbers)) < len(numbers):
            raise ValueError(f"rows must name each row at most once, got {numbers}")
        shape = (h.shape[1] if numbers is None else len(numbers), self._weights[0].shape[1])
        if frame.dim() not in (2, 3) or frame.shape[-2:] != shape or 0 in frame.shape[:-2]:
            raise ValueError(
                f"expected a frame of shape {shape}, or a chunk of one or more such frames, "
                f"got shape {tuple(frame.shape)}"
            )
        if frame.dtype not in (torch.float32, self._layer_dtype):
            raise ValueError(f"a frame must have dtype {h.dtype}, got {frame.dtype}")
        if not frame.is_cpu:
            raise ValueError(f"a Stream runs on the CPU, but the frame is on {frame.device}")
        if numbers == []:
            return frame.new_empty(*frame.shape[:-1], h.shape[2])
        # Through NumPy, so that no mode sees the kernels allocate.
        plain = torch.empty(frame.shape, dtype=h.dtype, device="cpu")
        plain.copy_(check_storage(frame, "the frame").detach().to_dense())
        if self._activations:
            output = self._run_with_activations(plain, slice(None) if numbers is None else numbers)
        else:
            output = torch.from_numpy(_C.step_stream(self._native, plain.numpy(), numbers))
        return output.to(frame.dtype, copy=True)

    def _run_with_activations(self, frame: Tensor, rows: Any) -> Tensor:
        if self._fused:
            output = run_layers(self._fused, frame.view(-1, *frame.shape[-2:]), self._state, rows)
            return output.view(*frame.shape[:-1], -1)
        (cell, flags, zoneout), state = self._options, tuple(part[:, rows] for part in self._state)
        call = Call(frame.view(-1, *frame.shape[-2:]), self._weights, cell, flags, state, zoneout=zoneout)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            output, *state_after = run_with_activations(self._activations, call)
            if self._fused is None:
                self._fused = fuse_layers(self._activations, call) or False
        for part, after in zip(self._state, state_after, strict=True):
            part[:, rows] = after
        return output.view(*frame.shape[:-1], -1)

    @property
    def state(self) -> State:
        """A copy of the state, shaped as the layer returns it. Setting it copies too; None zeroes it."""
        return join_state([part.clone() for part in self._shaped_state()])

    @state.setter
    def state(self, state: Any) -> None:
        if state is None:
            return self.reset()
        targets = self._shaped_state()
        if len(targets) == 2 and not (isinstance(state, tuple | list) and len(state) == 2):
            raise ValueError("an LSTM's state is a pair, (h, c)")
        parts = []
        for name, target, part in zip("hc", targets, state if len(targets) == 2 else [state], strict=False):
            if not isinstance(part, Tensor | np.ndarray):
                raise TypeError(f"{name} must be a tensor or a NumPy array, got {type(part).__name__}")
            part = (
                check_storage(part, name).detach()
                if isinstance(part, Tensor)
                else torch.from_numpy(part.copy())
            )
            if part.shape != target.shape or not part.is_floating_point():
                raise ValueError(
                    f"{name} must be floating-point with shape {tuple(target.shape)}, "
                    f"got {part.dtype} with shape {tuple(part.shape)}"
                )
            parts.append(part.to(target))
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part)

    def _shaped_state(self) -> list[Tensor]:
        return [part[0] for part in self._state] if self._is_cell else self._state

    def reset(self, rows: Any = None) -> None:
        """Zeroes the state of all rows, or of `rows`: an index, several, or a boolean mask."""
        chosen = slice(None) if rows is None else self._numbers_of(rows)
        for part in self._state:
            part[:, chosen] = 0

    def _numbers_of(self, rows: Any) -> list[int]:
        if isinstance(rows, Tensor):  # NumPy would read a mask of one row, or of bytes, as row numbers
            rows = (rows.bool() if rows.dtype == torch.uint8 else check_storage(rows, "rows")).tolist()
        numbers = np.arange(self._state[0].shape[1])
        try:
            return np.ravel(numbers[list(rows) if isinstance(rows, tuple | set) else rows]).tolist()
        except IndexError as error:
            raise IndexError(f"rows must be numbers or a mask of the {len(numbers)} rows: {error}") from None

    def __copy__(self) -> "Stream":
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _state=_copies(self._state))
        twin._start()
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A stored format. The kernels hold the tensors' addresses, so only copies go out or come in."""
        state = {name: value for name, value in self.__dict__.items() if name not in ("_native", "_fused")}
        return state | {"_weights": tuple(_copies(self._weights)), "_state": _copies(self._state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(
            state, _weights=tuple(_copies(state["_weights"])), _state=_copies(state["_state"])
        )
        cell, flags, _ = self._options
        first = self._weights[0]
        if isinstance(first, Tensor) and first.dtype != torch.bfloat16 and not self._activations:  # older
            call = Call(first, self._weights, cell, flags)
            self._weights = _snapshot(call, self._state[0].shape[1], first.dtype, "float32")
        self._start()

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        ForkingPickler.register(cls, _by_value)


def _snapshot(call: Call, batch: int, dtype: torch.dtype, precision: str) -> tuple[Any, ...]:
    """The weights, packed for a frame's plan. bfloat16 stays a tensor: the kernels widen it as they read."""
    plans = []
    for index in range(call.layers()):
        spec = spec_of(call.cell, call.flags, dtype, *call.layer(index, call.input).sizes())
        plan = _C.plan(
            spec, 1, batch, batch, False, torch.get_num_threads(), getattr(_C.Precision, precision)
        )
        plans += [(plan["unit_slices"], plan["block_rows"])] * (len(call.weights) // call.layers())

    def snapshot(weight: Any, stem: str, plan: tuple[int, int]) -> Any:
        if isinstance(weight, PackedWeight):
            return weight
        if precision == "bfloat16" or weight.dim() != 2:
            stored = torch.bfloat16 if precision == "bfloat16" else dtype
            return torch.empty(weight.shape, dtype=stored, device="cpu").copy_(weight)
        parts = round_to_int8(weight) if precision == "int8" else [weight.to("cpu", dtype)]
        return PackedWeight(parts, call.cell, stem, precision == "tf32", plan)

    return tuple(map(snapshot, call.weights, call.stems(), plans))


def _copies(items: Iterable[Any]) -> list[Any]:
    with torch.inference_mode(False):
        return [item.clone() if isinstance(item, Tensor) else item for item in items]


def _frozen(activation: Any, dtype: torch.dtype) -> Any:
    is_module = isinstance(activation, nn.Module)
    return copy.deepcopy(activation).to("cpu", dtype).eval() if is_module else activation


def _by_value(stream: Stream) -> tuple[Any, ...]:
    """multiprocessing would move the copies to shared memory, which is gone before a new process reads it."""
    return pickle.loads, (pickle.dumps(stream),)


ForkingPickler.register(Stream, _by_value)
