"""Before scan's kernels first serve a GPU, they must agree with torch's ops on a small, fixed recurrence."""

import warnings

import torch

from . import graph
from .autograd import Kernel
from .evaluate import evaluate
from .graph import Outer, Recurrence, Window, lanes

_STEPS, _BATCH, _WIDTH = 3, 9, 40
_verdicts: dict[torch.device, str] = {}


def why_unproved(device: torch.device) -> str:
    """Empty once the proof has passed."""
    if device not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "its kernels cannot be proved during a graph capture: call it once before"
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            _verdicts[device] = _compare(device, torch.float64, 1e-9) or _compare(device, torch.float32, 2e-2)
        if _verdicts[device]:
            message = (
                f"fused_rnn.scan runs as a Python loop on {device}: {_verdicts[device]}. Please report it"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _verdicts[device]


def _sample() -> Recurrence:
    """It has every kind of stage, and some functions from the device's own library."""
    x, bias, h = graph.given(0, _WIDTH, True), graph.given(1, _WIDTH, False), graph.state(2, _WIDTH)
    window = Window(3, (_WIDTH, _WIDTH))
    gate = lanes(
        "sigmoid", graph.product(x, window, True, _WIDTH, bias) + graph.product(h, window, False, _WIDTH)
    )
    values = graph.join(lanes(name, gate) for name in ("exp", "log", "sqrt", "sin", "erf"))
    following = lanes("tanh", h * gate - graph.total(gate) / _WIDTH)
    return Recurrence(4, (values,), ((h, following),), ((Outer(gate, x, window),),))


def _compare(device: torch.device, dtype: torch.dtype, tolerance: float) -> str:
    """float32's tolerance leaves room for torch's own products to use TF32."""
    shapes = (_STEPS, _BATCH, _WIDTH), (_WIDTH,), (_BATCH, _WIDTH), (_WIDTH, _WIDTH)
    counts = [torch.arange(torch.Size(shape).numel(), dtype=dtype, device=device) for shape in shapes]
    operands = [0.3 * (count * count).sin().view(shape) for count, shape in zip(counts, shapes, strict=True)]
    sample = _sample()
    extent = _STEPS, _BATCH, True
    found, expected = Kernel(sample).run(operands, extent), evaluate(sample, operands, *extent)
    error = torch.stack([(a - b).abs().max() for a, b in zip(found, expected, strict=True)]).max().item()
    return "" if error <= tolerance else f"its kernels failed their proof in {dtype}, by {error:.1e}"
