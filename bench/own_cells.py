"""Cells that users write themselves, each once for PyTorch and JAX. `f` has either library's functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

HEADS = 4


class OwnCell(NamedTuple):
    step: Callable[..., tuple[Any, ...]]  # (f, weights, x, *state) to the next state
    shapes: Callable[
        [int, int], dict[str, tuple[int, ...]]
    ]  # of the weights, from the input's and hidden size
    states: int = 1


def _dense(gates: int, **more: int) -> Any:
    """`more` are vectors, by their multiple of the hidden size."""
    return lambda i, h: (
        {"w": (i, gates * h), "u": (h, gates * h), "b": (gates * h,)}
        | {name: (count * h,) for name, count in more.items()}
    )


def _diagonal(gates: int, *vectors: str) -> Any:
    return lambda i, h: {"w": (i, gates * h), "b": (gates * h,)} | {name: (h,) for name in vectors}


def _lstm_gates(f: Any, gates: Any, c: Any) -> tuple[Any, ...]:
    i, forget, g, o = f.chunk(gates, 4)
    c = f.sigmoid(forget) * c + f.sigmoid(i) * f.tanh(g)
    return f.sigmoid(o) * f.tanh(c), c


def _lstm(f: Any, w: Any, x: Any, h: Any, c: Any) -> tuple[Any, ...]:
    return _lstm_gates(f, f.affine(x, w["w"], w["b"]) + h @ w["u"], c)


def _norm_lstm(f: Any, w: Any, x: Any, h: Any, c: Any) -> tuple[Any, ...]:
    return _lstm_gates(f, f.layer_norm(x @ w["w"] + h @ w["u"], w["gain"], w["b"]), c)


def _gru(f: Any, w: Any, x: Any, h: Any) -> tuple[Any, ...]:
    (a_r, a_z, a_n), (e_r, e_z, e_n) = f.chunk(f.affine(x, w["w"], w["b"]), 3), f.chunk(h @ w["u"], 3)
    z = f.sigmoid(a_z + e_z)
    return ((1 - z) * f.tanh(a_n + f.sigmoid(a_r + e_r) * e_n) + z * h,)


def _joined(gates: int) -> Any:
    return lambda i, h: {"w": (i + h, gates * h), "b": (gates * h,), "v": (i + h, h), "c": (h,)}


def _textbook_gru(f: Any, w: Any, x: Any, h: Any) -> tuple[Any, ...]:
    r, z = f.chunk(f.sigmoid(f.affine(f.cat([x, h]), w["w"], w["b"])), 2)
    return (z * h + (1 - z) * f.tanh(f.affine(f.cat([x, r * h]), w["v"], w["c"])),)


def _mgu(f: Any, w: Any, x: Any, h: Any) -> tuple[Any, ...]:
    z = f.sigmoid(f.affine(f.cat([x, h]), w["w"], w["b"]))
    return ((1 - z) * h + z * f.tanh(f.affine(f.cat([x, z * h]), w["v"], w["c"])),)


def _ligru(f: Any, w: Any, x: Any, h: Any) -> tuple[Any, ...]:
    z, n = f.chunk(f.affine(x, w["w"], w["b"]) + h @ w["u"], 2)
    z = f.sigmoid(z)
    return (z * h + (1 - z) * f.relu(n) * w["mask"],)


def _indrnn(f: Any, w: Any, x: Any, h: Any) -> tuple[Any, ...]:
    return (f.relu(f.affine(x, w["w"], w["b"]) + w["u"] * h),)


def _sru(f: Any, w: Any, x: Any, h: Any, c: Any) -> tuple[Any, ...]:
    candidate, forget, r = f.chunk(f.affine(x, w["w"], w["b"]), 3)
    forget, r = f.sigmoid(forget + w["u"] * c), f.sigmoid(r + w["v"] * c)
    c = forget * c + (1 - forget) * candidate
    return r * c + (1 - r) * candidate, c


def _mingru(f: Any, w: Any, x: Any, h: Any) -> tuple[Any, ...]:
    z, n = f.chunk(f.affine(x, w["w"], w["b"]), 2)
    z = f.sigmoid(z)
    return ((1 - z) * h + z * n,)


def _cornn(f: Any, w: Any, x: Any, y: Any, z: Any) -> tuple[Any, ...]:
    z = z + 0.1 * (f.tanh(f.affine(f.cat([x, y, z]), w["w"], w["b"])) - 2 * y - 3 * z)
    return y + 0.1 * z, z


def _slstm(f: Any, w: Any, x: Any, h: Any, c: Any, n: Any, m: Any) -> tuple[Any, ...]:
    recurrent = f.block_linear(h, w["u"])
    gates = f.affine(x, w["w"], w["b"]).reshape(recurrent.shape) + recurrent
    i, forget, z, o = (gate.reshape(h.shape) for gate in f.chunk(gates, 4))
    forget = f.logsigmoid(forget) + m
    m = f.maximum(forget, i)
    i, forget = f.exp(i - m), f.exp(forget - m)
    c, n = forget * c + i * f.tanh(z), forget * n + i
    return f.sigmoid(o) * c / n, c, n, m


def _spiking(f: Any, w: Any, x: Any, spikes: Any, v: Any) -> tuple[Any, ...]:
    v = 0.9 * v * (1 - f.detach(spikes)) + f.affine(x, w["w"], w["b"]) + spikes @ w["u"]
    soft = f.sigmoid(4 * (v - 1))
    return (v > 1) + (soft - f.detach(soft)), v


OWN_CELLS = {
    "lstm": OwnCell(_lstm, _dense(4), 2),
    "gru": OwnCell(_gru, _dense(3)),
    "textbook_gru": OwnCell(_textbook_gru, _joined(2)),
    "mgu": OwnCell(_mgu, _joined(1)),
    "norm_lstm": OwnCell(_norm_lstm, _dense(4, gain=4), 2),
    "ligru": OwnCell(_ligru, _dense(2)),
    "indrnn": OwnCell(_indrnn, _diagonal(1, "u")),
    "sru": OwnCell(_sru, _diagonal(3, "u", "v"), 2),
    "mingru": OwnCell(_mingru, _diagonal(2)),
    "cornn": OwnCell(_cornn, lambda i, h: {"w": (i + 2 * h, h), "b": (h,)}, 2),
    "slstm": OwnCell(_slstm, lambda i, h: _diagonal(4)(i, h) | {"u": (HEADS, 4 * h // HEADS, h // HEADS)}, 4),
    "spiking": OwnCell(_spiking, _dense(1), 2),
}
# The built-in cell under which the reports list each
FAMILIES = {
    "lstm": ("lstm", "norm_lstm", "slstm"),
    "gru": ("gru", "textbook_gru", "mgu", "ligru", "sru", "mingru"),
    "rnn": ("indrnn", "cornn", "spiking"),
}
