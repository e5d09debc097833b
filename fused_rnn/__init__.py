"""Fused LSTM, GRU and RNN kernels for PyTorch."""

from . import cells, functional, reference
from ._importers.keras import from_keras
from ._importers.onnx import from_onnx
from ._nn.cells import GRUCell, LSTMCell, RNNCell
from ._nn.convert import convert, revert
from ._nn.enable import disable, enable
from ._nn.explain import explain
from ._nn.layers import GRU, LSTM, RNN
from ._nn.quantize import quantize
from ._nn.stream import Stream
from ._routes import registration as _registration  # noqa: F401
from ._scan.scan import block_linear, scan

__version__ = "0.1.0"
__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "Stream",
    "block_linear",
    "cells",
    "convert",
    "disable",
    "enable",
    "explain",
    "from_keras",
    "from_onnx",
    "functional",
    "quantize",
    "reference",
    "revert",
    "scan",
]

# Pickles name a class by its module, so it must be the public one.
for _class in (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell, Stream):
    _class.__module__ = __name__
