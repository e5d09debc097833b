"""The loops that users write around torch.nn for what its layers lack. One layer, one direction."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

State = Tensor | tuple[Tensor, ...]


def parts(state: State) -> tuple[Tensor, ...]:
    """(h,) or (h, c)."""
    return state if isinstance(state, tuple) else (state,)


def whole(state: list[Tensor]) -> State:
    """The inverse of `parts`."""
    return tuple(state) if len(state) == 2 else state[0]


def cell_of(layer: nn.RNNBase) -> nn.RNNCellBase:
    """torch.nn's Cell on the layer's own parameters."""
    kind = {"LSTM": nn.LSTMCell, "GRU": nn.GRUCell, "RNN_TANH": nn.RNNCell}[layer.mode]
    cell = kind(layer.input_size, layer.hidden_size)
    for name in list(cell.state_dict()):
        setattr(cell, name, getattr(layer, f"{name}_l0"))
    return cell


def with_resets(layer: nn.RNNBase, input: Tensor, reset: Tensor) -> Tensor:
    """As reinforcement learners do it: the whole layer, one step at a time."""
    state = [part[None] for part in _zero_state(layer, input)]
    outputs = []
    for frame, keep in zip(input, (~reset).to(input.dtype), strict=True):
        output, after = layer(frame[None], whole([keep[:, None] * part for part in state]))
        state = list(parts(after))
        outputs.append(output)
    return torch.cat(outputs)


def with_lengths(layer: nn.RNNBase, input: Tensor, lengths: Tensor) -> Tensor:
    packed, _ = layer(pack_padded_sequence(input, lengths, enforce_sorted=False))
    return pad_packed_sequence(packed, total_length=len(input))[0]


def with_checkpoint(layer: nn.RNNBase, input: Tensor) -> Tensor:
    return checkpoint(layer, input, use_reentrant=False)[0]


def cell_states(
    cell: nn.RNNCellBase, input: Tensor, zoneout: float = 0.0, recurrent_dropout: float = 0.0
) -> list[Tensor]:
    """h, and c for an LSTM, after every step: (T, B, H) each. The dropout is right for LSTM and RNN only."""
    state = _zero_state(cell, input)
    mask = F.dropout(torch.ones_like(state[0]), recurrent_dropout, cell.training)
    history = []
    for frame in input:
        given = [state[0] * mask, *state[1:]] if recurrent_dropout else state
        after = list(parts(cell(frame, whole(given))))
        if zoneout:
            after = [_zone(old, new, zoneout, cell.training) for old, new in zip(state, after, strict=True)]
        state = after
        history.append(state)
    return [torch.stack(steps) for steps in zip(*history, strict=True)]


def _zone(old: Tensor, new: Tensor, rate: float, training: bool) -> Tensor:
    return torch.where(torch.rand_like(new) < rate, old, new) if training else torch.lerp(new, old, rate)


def _zero_state(module: nn.RNNBase | nn.RNNCellBase, input: Tensor) -> list[Tensor]:
    count = 2 if isinstance(module, nn.LSTM | nn.LSTMCell) else 1
    return [input.new_zeros(input.shape[1], module.hidden_size) for _ in range(count)]
