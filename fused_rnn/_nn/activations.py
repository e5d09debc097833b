"""The activations of Keras and ONNX. Pickles name the class and the keys, so they stay as they are."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# Each takes a tensor, and then its parameters.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "thresholded_relu": lambda x, alpha: F.threshold(x, alpha, 0.0),
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "scaled_tanh": lambda x, alpha, beta: alpha * torch.tanh(beta * x),
    "hard_sigmoid": lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1),
    "hard_tanh": F.hardtanh,
    "hard_silu": F.hardswish,
    "elu": F.elu,
    "selu": F.selu,
    "gelu": F.gelu,
    "silu": F.silu,
    "mish": F.mish,
    "softsign": F.softsign,
    "softplus": F.softplus,
    "exponential": torch.exp,
}


@dataclass(frozen=True, repr=False)
class NamedActivation:
    name: str
    parameters: tuple[float, ...] = ()

    def __call__(self, input: Tensor) -> Tensor:
        return FUNCTIONS[self.name](input, *self.parameters)

    def __repr__(self) -> str:
        shown = ", ".join(f"{parameter:g}" for parameter in self.parameters)
        return f"{self.name}({shown})" if shown else self.name
