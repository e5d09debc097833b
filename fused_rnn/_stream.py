"""Stream: frame-by-frame inference on the CPU."""

import operator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from . import _schema
from ._frontend import State
from ._modes import has_function_mode
from ._native import _C
from ._snapshot import describe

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
        if call.flags & _schema.BIDIRECTIONAL:
            raise ValueError("a bidirectional layer cannot be streamed: its output depends on later frames")
        if any(weight.is_meta for weight in call.weights):
            raise ValueError("the layer is on the meta device, so it has no weights to stream")
        self._layer_dtype = call.weights[0].dtype
        narrow = precision == "bfloat16"
        dtype = torch.float32 if narrow else torch.promote_types(self._layer_dtype, torch.float32)
        self._is_cell = bool(call.flags & _schema.SINGLE_STEP)
        self._options = call.cell, call.flags & ~(_schema.SINGLE_STEP | _schema.RECOMPUTE), call.zoneout
        widths = (call.output_size(), call.hidden_size())[: 1 + (call.cell == _schema.LSTM)]
        with torch.inference_mode(False), torch.no_grad():  # or the state could be set only in that mode
            self._weights = tuple(
                torch.empty(w.shape, dtype=torch.bfloat16 if narrow else dtype, device="cpu").copy_(w)
                for w in call.weights
            )
            self._state = [
                torch.zeros(call.layers(), batch_size, w, dtype=dtype, device="cpu") for w in widths
            ]
        self._start()

    def _start(self) -> None:
        h, c = self._state[0], self._state[1] if len(self._state) == 2 else None
        self._run = _C.Stream(self._weights, *self._options, h, c).call

    def __call__(self, frame: Frame) -> Frame:
        """Takes (B, I), or (T, B, I) whatever the layer's `batch_first`, and returns the layer's output."""
        output = None if has_function_mode() else self._run(frame)
        return self._convert_and_run(frame) if output is None else output

    def _convert_and_run(self, frame: Any) -> Any:
        """For a frame that the kernels cannot take as it is: says what is wrong with it, or converts it."""
        if isinstance(frame, np.ndarray):
            native = frame.astype(frame.dtype.newbyteorder("="), order="C")
            return self._convert_and_run(torch.from_numpy(native)).numpy()
        if not isinstance(frame, Tensor):
            raise TypeError(f"a frame must be a tensor or a NumPy array, got {type(frame).__name__}")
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
        with torch._C.DisableTorchFunction():
            plain = torch.empty(frame.shape, dtype=h.dtype, device="cpu").copy_(frame.detach())
            return self._run(plain).to(frame.dtype)

    @property
    def state(self) -> State:
        """A copy of the state, shaped as the layer returns it. Setting it copies too; None zeroes it."""
        parts = [part.clone() for part in self._shaped_state()]
        return (parts[0], parts[1]) if len(parts) == 2 else parts[0]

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
            part = part.detach() if isinstance(part, Tensor) else torch.from_numpy(part.copy())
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
        return {name: value for name, value in self.__dict__.items() if name != "_run"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # Private copies: the kernels hold their addresses, and the originals may be shared or moved.
        with torch.inference_mode(False):
            self._weights = tuple(weight.clone() for weight in self._weights)
            self._state = [part.clone() for part in self._state]
        self._start()
