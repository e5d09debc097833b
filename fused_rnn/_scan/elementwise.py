"""torch's element-wise functions, by name, in the graph's operations. Parameters are named as torch's are."""

import math
from collections.abc import Callable
from functools import cache, partial, reduce
from operator import mul
from typing import Any

import torch
import torch.nn.functional as F

from .graph import Node, Term, Unfusable, detach, lanes, literal, where

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
DROPOUTS = ("dropout", "dropout1d", "alpha_dropout")
_KINKED: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "clamp": lambda x: x.clamp(-3, 3),
    "clamp_min": lambda x: x.clamp_min(-3),
    "clamp by tensors": lambda x: x.clamp(torch.tensor(-3.0, device="cpu")),
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
}


@cache
def _slope_at(name: str, corner: float) -> float:
    """torch's versions differ in the side that they take at these corners, and in how they round a sixth."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.tensor(corner, dtype=torch.float64, device="cpu", requires_grad=True)
        return float(torch.autograd.grad(_KINKED[name](x), x)[0])


def _clamp(name: str, input: Node, min: Term | None = None, max: Term | None = None) -> Node:
    slope = _slope_at("clamp by tensors" if isinstance(min, Node) or isinstance(max, Node) else name, -3)
    for bound, is_upper in ((min, False), (max, True)):
        if bound is not None and slope == 0.5:
            input = lanes("minimum" if is_upper else "maximum", input, bound)
        elif bound is not None:
            ordered = (bound, input) if is_upper else (input, bound)
            input = where(lanes("less" if slope else "less_equal", *ordered), bound, input)
    return input


def _power(input: Term, exponent: Term) -> Node:
    if isinstance(input, Node) and not isinstance(exponent, Node):
        if exponent == 0:
            return literal(1, input.width)
        if exponent in (0.5, -0.5):
            return _power(lanes("sqrt", input), 2 * exponent)
        if exponent in range(-8, 9):
            return reduce(mul, [input if exponent > 0 else 1 / input] * abs(int(exponent)))
    return lanes("pow", input, exponent)


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None:
        raise Unfusable("calls div with a rounding mode")
    return input / other


def _floor(input: Node) -> Node:
    nearest = lanes("round", input)
    return nearest - (nearest > input)


def _hardtanh(input: Node, min_val: float = -1.0, max_val: float = 1.0) -> Node:
    return where(input <= min_val, min_val, where(input >= max_val, max_val, input))


def _hardsigmoid(input: Node) -> Node:
    clamped = _hardtanh(input, -3, 3)
    return (detach(clamped) + 3) / 6 + (clamped - detach(clamped)) * _slope_at("hardsigmoid", 0)


def _hardswish(input: Node) -> Node:
    is_low = input < -3 if _slope_at("hardswish", -3) else input <= -3
    is_high = input >= 3 if _slope_at("hardswish", 3) == 1 else input > 3
    return where(is_low, 0, where(is_high, input, input * (input + 3) / 6))


# A branch that is not taken gets a harmless argument, or its infinite slope would make the gradient NaN.


def _elu(input: Node, alpha: float = 1.0, input_scale: float = 1) -> Node:
    return where(input > 0, input, alpha * lanes("expm1", where(input > 0, 0, input) * input_scale))


def _softplus(input: Node, beta: float = 1, threshold: float = 20) -> Node:
    is_linear = input * beta > threshold
    return where(is_linear, input, lanes("log1p", lanes("exp", where(is_linear, 0, input * beta))) / beta)


def _log_sigmoid(input: Node) -> Node:
    return where(input < 0, input, 0) - lanes("log1p", lanes("exp", where(input < 0, input, -input)))


def _log_add_exp(input: Node, other: Node) -> Node:
    high, low = where(input > other, input, other), where(input > other, other, input)
    gap = where(lanes("equal", low, high) * _is_infinite(low), 0, low - high)
    return high + lanes("log1p", lanes("exp", gap))


def _gelu(input: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        return input * 0.5 * (1 + lanes("erf", input * math.sqrt(0.5)))
    inner = math.sqrt(2 / math.pi) * (input + 0.044715 * input * input * input)
    return input * 0.5 * (1 + lanes("tanh", inner))


def _lerp(input: Node, end: Node, weight: Term) -> Node:
    """From the nearer end, as torch does, so that a weight of 1 gives `end` itself."""
    if not isinstance(weight, Node):
        return input + weight * (end - input) if abs(weight) < 0.5 else end - (end - input) * (1 - weight)
    is_near = lanes("abs", weight) < 0.5
    return where(is_near, input, end) + where(is_near, weight, weight - 1) * (end - input)


def _dropout(input: Node, p: float = 0.5, training: bool = True) -> Node:
    if training and p:
        raise Unfusable("draws random numbers at each step, with dropout")
    return input


def _extreme(op: str, input: Node, other: Any) -> Node:
    if not isinstance(other, Node):
        raise Unfusable(f"takes a {op} along an axis")
    return lanes(op, input, other)


def _unary(op: str) -> Callable[[Node], Node]:
    return lambda input: lanes(op, input)


def _is_zero(input: Node) -> Node:
    return lanes("equal", input, 0)


def _is_infinite(input: Node) -> Node:
    return lanes("equal", lanes("abs", input), math.inf)


def _with_aliases(table: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    return {name: function for names, function in table.items() for name in names.split()}


_DIRECT = (
    "neg",
    "abs",
    "round",
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "sin",
    "cos",
    "erf",
    "sigmoid",
    "tanh",
)
# Their results must be floating-point.
ARITHMETIC: dict[str, Callable[..., Any]] = {name: _unary(name) for name in _DIRECT} | _with_aliases(
    {
        "add radd": lambda input, other, *, alpha=1: input + other * alpha,
        "sub subtract": lambda input, other, *, alpha=1: input - other * alpha,
        "rsub": lambda input, other, *, alpha=1: other - input * alpha,
        "mul multiply rmul": lambda input, other: input * other,
        "div divide true_divide truediv": _div,
        "rdiv rtruediv": lambda input, other: other / input,
        "addcmul": lambda input, tensor1, tensor2, *, value=1: input + value * tensor1 * tensor2,
        "addcdiv": lambda input, tensor1, tensor2, *, value=1: input + value * tensor1 / tensor2,
        "negative": _unary("neg"),
        "absolute": _unary("abs"),
        "atan arctan": _unary("atan"),
        "tan": lambda input: lanes("sin", input) / lanes("cos", input),
        "expit": _unary("sigmoid"),
        "pow": _power,
        "rpow": lambda input, other: _power(other, input),
        "square": lambda input: input * input,
        "reciprocal": lambda input: 1 / input,
        "rsqrt": lambda input: _power(input, -0.5),
        "exp2": lambda input: _power(2, input),
        "log2": lambda input: lanes("log", input) / math.log(2),
        "log10": lambda input: lanes("log", input) / math.log(10),
        "sign sgn": lambda input: (input > 0) - (input < 0),
        "floor": _floor,
        "ceil": lambda input: -_floor(-input),
        "heaviside": lambda input, values: where(_is_zero(input), detach(values), input > 0),
        "minimum min": partial(_extreme, "minimum"),
        "maximum max": partial(_extreme, "maximum"),
        "clamp clip": partial(_clamp, "clamp"),
        "clamp_min": lambda input, min: _clamp("clamp_min", input, min),
        "clamp_max": lambda input, max: _clamp("clamp_min", input, None, max),
        "lerp": _lerp,
        "logaddexp": _log_add_exp,
        "relu": lambda input: where(input <= 0, 0, input),
        "relu6": lambda input: _hardtanh(input, 0, 6),
        "leaky_relu": lambda input, negative_slope=0.01: where(input > 0, input, input * negative_slope),
        "threshold": lambda input, threshold, value: where(input <= threshold, value, input),
        "hardtanh": _hardtanh,
        "hardsigmoid": _hardsigmoid,
        "hardswish": _hardswish,
        "elu": lambda input, alpha=1.0: _elu(input, alpha),
        "celu": lambda input, alpha=1.0: _elu(input, alpha, 1 / alpha),
        "selu": lambda input: _SELU_SCALE * _elu(input, _SELU_ALPHA),
        "gelu": _gelu,
        "silu": lambda input: input * lanes("sigmoid", input),
        "mish": lambda input: input * lanes("tanh", _softplus(input)),
        "softplus": _softplus,
        "softsign": lambda input: input / (lanes("abs", input) + 1),
        "log_sigmoid": _log_sigmoid,
        "tanhshrink": lambda input: input - lanes("tanh", input),
        "hardshrink": lambda input, lambd=0.5: where(lanes("abs", input) <= lambd, 0, input),
        "softshrink": lambda input, lambd=0.5: where(
            lanes("abs", input) <= lambd, 0, input - where(input > 0, lambd, -lambd)
        ),
        " ".join(DROPOUTS): _dropout,
    }
)
# These may give booleans too, which the graph holds as 0 and 1.
LOGIC = _with_aliases(
    {
        "lt less": lambda input, other: input < other,
        "le less_equal": lambda input, other: input <= other,
        "gt greater": lambda input, other: input > other,
        "ge greater_equal": lambda input, other: input >= other,
        "eq": lambda input, other: lanes("equal", input, other),
        "ne not_equal": lambda input, other: _is_zero(lanes("equal", input, other)),
        "isnan": lambda input: _is_zero(lanes("equal", input, input)),
        "isinf": _is_infinite,
        "isfinite": lambda input: lanes("abs", input) < math.inf,
        "invert logical_not bitwise_not": _is_zero,
        "and logical_and bitwise_and": lambda input, other: where(input, 1 - _is_zero(other), 0),
        "or logical_or bitwise_or": lambda input, other: where(input, 1, 1 - _is_zero(other)),
        "xor logical_xor bitwise_xor": lambda input, other: (
            1 - lanes("equal", _is_zero(input), _is_zero(other))
        ),
        "where": lambda condition, input, other: where(condition, input, other),
        "where_method": lambda input, condition, other: where(condition, input, other),
        "masked_fill": lambda input, mask, value: where(mask, value, input),
        "clone contiguous pos positive": lambda input, memory_format=None: input,
        "detach data": detach,
    }
)
