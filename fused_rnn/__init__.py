"""Fused LSTM, GRU and RNN kernels for PyTorch."""

from . import functional, reference
from ._nn.cells import GRUCell, LSTMCell, RNNCell
from ._nn.convert import convert, revert
from ._nn.explain import explain
from ._nn.layers import GRU, LSTM, RNN
from ._nn.stream import Stream
from ._ops import registration as _registration  # noqa: F401

__version__ = "0.1.0"
__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "Stream",
    "convert",
    "explain",
    "functional",
    "reference",
    "revert",
]

# Pickles name a class by its module, so it must be the public one.
for _class in (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell, Stream):
    _class.__module__ = __name__
