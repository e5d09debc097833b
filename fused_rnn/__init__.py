"""Fused LSTM, GRU and RNN kernels for PyTorch."""

from . import _cuda_backend, _dispatch, functional, reference  # noqa: F401  (the first two register kernels)
from ._cells import GRUCell, LSTMCell, RNNCell
from ._convert import convert, revert
from ._explain import explain
from ._layers import GRU, LSTM, RNN
from ._stream import Stream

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
