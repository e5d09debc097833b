"""Stream: frame-by-frame inference on the CPU."""

import operator
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit import is_tracing

from .._native import _C
from .._ops import schema
from .._ops.checks import check_storage
from .._ops.frontend import State, join_state
from .._torch import is_transformed, is_watched
from .snapshot import describe, what_a_call_adds

Frame = TypeVar("Frame", Tensor, np.ndarray)
_PRECISIONS = ("float32", "bfloat16")


class Stream:
    """A snapshot of a unidirectional layer or a cell that takes one frame at a time and carries the state.

    It computes what the layer does in eval mode, in float32 (a float64 layer stays in float64). Later edits
    to the layer do not reach it.

    Args:
        layer: one of this package's six classes, or one of torch.nn's, on any device.
        batch_size: the number of independent rows in every frame.
        precision: "bfloat16" stores the weights in half the bytes. Frames and the state stay in float32.
    """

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
        narrow = precision == "bfloat16"
        dtype = torch.float32 if narrow else torch.promote_types(self._layer_dtype, torch.float32)
        self._is_cell = bool(call.flags & schema.SINGLE_STEP)
        self._options = call.cell, call.flags & ~(schema.SINGLE_STEP | schema.RECOMPUTE), call.zoneout
        with torch.inference_mode(False), torch.no_grad():  # or the state could be set only in that mode
            self._weights = tuple(
                torch.empty(w.shape, dtype=torch.bfloat16 if narrow else dtype, device="cpu").copy_(w)
                for w in call.weights
            )
            self._state = [
                torch.zeros(call.layers(), batch_size, w, dtype=dtype, device="cpu")
                for w in call.state_widths()
            ]
        self._start()

    def _start(self) -> None:
        self._native = _C.open_stream(self._weights, *self._options, tuple(self._state))

    def __call__(self, frame: Frame) -> Frame:
        """Takes (B, I), or (T, B, I) whatever the layer's `batch_first`, and returns the layer's output."""
        is_usual = type(frame) is np.ndarray or not (is_watched(frame) or is_tracing() or is_transformed())
        output = _C.step_stream(self._native, frame) if is_usual else None
        return self._convert_and_run(frame) if output is None else output

    def _convert_and_run(self, frame: Any) -> Any:
        """For a frame that the kernels cannot take as it is: says what is wrong with it, or converts it."""
        if isinstance(frame, np.ndarray):
            native = frame.astype(frame.dtype.newbyteorder("="), order="C")
            return self._convert_and_run(torch.from_numpy(native)).numpy()
        if not isinstance(frame, Tensor):
            raise TypeError(f"a Stream's frame must be a tensor or a NumPy array, got {type(frame).__name__}")
        if _is_recorded():
            raise RuntimeError(
                "a Stream keeps its state to itself, so it cannot be traced, exported or transformed: "
                "call the layer, and pass it the state"
            )
        h = self._state[0]
        shape = (h.shape[1], self._weights[0].shape[1])
        if frame.dim() not in (2, 3) or frame.shape[-2:] != shape or frame.numel() == 0:
            raise ValueError(
                f"expected a frame of shape {shape}, or a chunk of one or more such frames, "
                f"got shape {tuple(frame.shape)}"
            )
        if frame.dtype not in (torch.float32, self._layer_dtype):
            raise ValueError(f"a frame must have dtype {h.dtype}, got {frame.dtype}")
        if not frame.is_cpu:
            raise ValueError(f"a Stream runs on the CPU, but the frame is on {frame.device}")
        # Through NumPy, so that no mode sees the kernels allocate.
        plain = torch.empty(frame.shape, dtype=h.dtype, device="cpu")
        plain.copy_(check_storage(frame, "the frame").detach().to_dense())
        return torch.from_numpy(_C.step_stream(self._native, plain.numpy())).to(frame.dtype, copy=True)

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
        if isinstance(rows, Tensor):  # NumPy would read a mask of one row, or of bytes, as row numbers
            rows = (rows.bool() if rows.dtype == torch.uint8 else rows).tolist()
        numbers = np.arange(self._state[0].shape[1])
        chosen = numbers if rows is None else numbers[list(rows) if isinstance(rows, tuple | set) else rows]
        for part in self._state:
            part[:, np.ravel(chosen).tolist()] = 0

    def __getstate__(self) -> dict[str, Any]:
        """A stored format. The kernels hold the tensors' addresses, so only copies go out or come in."""
        return _with_copies({name: value for name, value in self.__dict__.items() if name != "_native"})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_with_copies(state))
        self._start()

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        ForkingPickler.register(cls, _by_value)


def _with_copies(state: dict[str, Any]) -> dict[str, Any]:
    with torch.inference_mode(False):
        return state | {
            name: type(state[name])(map(Tensor.clone, state[name])) for name in ("_weights", "_state")
        }


def _by_value(stream: Stream) -> tuple[Any, ...]:
    """multiprocessing would move the copies to shared memory, which is gone before a new process reads it."""
    return pickle.loads, (pickle.dumps(stream),)


def _is_recorded() -> bool:
    if is_tracing() or is_transformed() or torch.compiler.is_exporting():
        return True
    tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")  # importing it takes a second
    return type(torch.empty(0)).__torch_dispatch__ is not Tensor.__torch_dispatch__ or bool(
        tracing and tracing.get_proxy_mode()
    )


ForkingPickler.register(Stream, _by_value)
