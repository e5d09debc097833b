"""`fused_rnn.functional` as plain PyTorch loops that read like the equations.

It shares no maths with the kernels. It is what they are tested against, and what runs under the
transforms that they have no rule for. 16-bit input is computed in float32.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, sigmoid, tanh
from typing_extensions import Unpack

from ._ops import axes, checks, dtypes, explicit, schema
from ._ops.call import Call, in_slots
from ._ops.explicit import Input, Options, Weights

__all__ = ["gru", "lstm", "rnn"]

_State = list[Tensor]  # [h], or [h, c]


def lstm(
    input: Input, weights: Weights, hx: tuple[Tensor, Tensor] | None = None, **options: Unpack[Options]
) -> tuple[Any, ...]:
    """Takes and returns what `functional.lstm` does."""
    return explicit.run(_run, explicit.LSTM, input, weights, hx, options)


def gru(
    input: Input,
    weights: Weights,
    hx: Tensor | None = None,
    *,
    reset_after: bool = True,
    **options: Unpack[Options],
) -> tuple[Any, ...]:
    """Takes and returns what `functional.gru` does."""
    return explicit.run(_run, explicit.gru(reset_after), input, weights, hx, options)


def rnn(
    input: Input,
    weights: Weights,
    hx: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
    **options: Unpack[Options],
) -> tuple[Any, ...]:
    """Takes and returns what `functional.rnn` does."""
    return explicit.run(_run, explicit.rnn(nonlinearity), input, weights, hx, options)


class _Activations(NamedTuple):
    activation: Callable[[Tensor], Tensor] = tanh
    gate_activation: Callable[[Tensor], Tensor] = sigmoid


_USUAL = _Activations()

# One step of each cell. `a` is the input's part of the gates. `seen` is h as W_hh sees it, after
# recurrent dropout.


def _lstm_step(w: Weights, act: _Activations, a: Tensor, seen: Tensor, h: Tensor, c: Tensor) -> _State:
    i, f, g, o = (a + _affine(w, "hh", seen)).chunk(4, -1)
    if "weight_ch" in w:
        p_i, p_f, p_o = w["weight_ch"].chunk(3)
        i, f = i + p_i * c, f + p_f * c
    c = act.gate_activation(f) * c + act.gate_activation(i) * act.activation(g)
    if "weight_ch" in w:
        o = o + p_o * c
    shown = _normalize(c) * w["ln_gain_c"] + w["ln_shift_c"] if "ln_gain_c" in w else c
    h = act.gate_activation(o) * act.activation(shown)
    return [F.linear(h, w["weight_hr"]) if "weight_hr" in w else h, c]


def _gru_step(w: Weights, act: _Activations, a: Tensor, seen: Tensor, h: Tensor) -> _State:
    a_r, a_z, a_n = a.chunk(3, -1)
    e_r, e_z, e_n = _affine(w, "hh", seen).chunk(3, -1)
    r, z = act.gate_activation(a_r + e_r), act.gate_activation(a_z + e_z)
    n = act.activation(a_n + r * e_n)
    return [n + z * (h - n)]  # (1-z)*n + z*h


def _gru_reset_before_step(w: Weights, act: _Activations, a: Tensor, seen: Tensor, h: Tensor) -> _State:
    a_r, a_z, a_n = a.chunk(3, -1)
    w_r, w_z, w_n = w["weight_hh"].chunk(3)
    b_r, b_z, b_n = w["bias_hh"].chunk(3) if "bias_hh" in w else (None, None, None)
    r = act.gate_activation(a_r + F.linear(seen, w_r, b_r))
    z = act.gate_activation(a_z + F.linear(seen, w_z, b_z))
    n = act.activation(a_n + F.linear(r * seen, w_n, b_n))
    return [n + z * (h - n)]


def _tanh_step(w: Weights, act: _Activations, a: Tensor, seen: Tensor, h: Tensor) -> _State:
    return [tanh(a + _affine(w, "hh", seen))]


def _relu_step(w: Weights, act: _Activations, a: Tensor, seen: Tensor, h: Tensor) -> _State:
    return [torch.relu(a + _affine(w, "hh", seen))]


_STEPS: dict[str, Any] = {
    "rnn_tanh": _tanh_step,
    "rnn_relu": _relu_step,
    "lstm": _lstm_step,
    "gru": _gru_step,
    "gru_reset_before": _gru_reset_before_step,
}


def _affine(w: Weights, side: str, x: Tensor) -> Tensor:
    """W x + b, or with layer norm LN(W x) * gain + b, for the side "ih" or "hh"."""
    weight, bias, gain = w["weight_" + side], w.get("bias_" + side), w.get("ln_gain_" + side)
    if gain is None:
        return F.linear(x, weight, bias)
    scaled = _normalize(F.linear(x, weight)) * gain
    return scaled if bias is None else scaled + bias


def _normalize(x: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt((centred * centred).mean(-1, keepdim=True) + 1e-5)


def _step(name: str, w: Weights, x: Tensor, state: _State, act: _Activations = _USUAL) -> _State:
    """What a Cell class computes."""
    return _STEPS[name](w, act, _affine(w, "ih", x), state[0], *state)


def _advance(
    call: Call, w: Weights, a: Tensor, state: _State, index: int, zoned: _State, act: _Activations = _USUAL
) -> _State:
    """One step, of as many rows as `a` has. `index` counts layers and directions."""
    seen = state[0] if call.dropout_mask is None else state[0] * call.dropout_mask[index, : a.shape[0]]
    new = _STEPS[schema.CELLS[call.cell].name](w, act, a, seen, *state)
    if zoned:
        return [torch.where(*parts) for parts in zip(zoned, state, new, strict=True)]
    if call.zoneout:
        return [call.zoneout * old + (1 - call.zoneout) * part for old, part in zip(state, new, strict=True)]
    return new


def _scan(call: Call, w: Weights, x: Tensor, state: _State, index: int, live: Tensor | None) -> list[_State]:
    """One direction of one layer. Returns [final state, states after every step, each (T, B, size)].

    `live`, (T, B, 1), is false past a row's length, and where it is masked.
    """
    reverse = index % call.directions() == 1
    cuts = None if call.reset is None else call.reset.unsqueeze(-1)
    if cuts is not None and live is not None:
        cuts = cuts & live
    inputs = _affine(w, "ih", x).unbind()
    steps = len(inputs)
    history = [state] * steps
    for t in reversed(range(steps)) if reverse else range(steps):
        cut = t + 1 if reverse else t  # reset[t] lies between t-1 and t
        if cuts is not None and cut < steps:
            state = [torch.where(cuts[cut], 0, part) for part in state]
        new = _advance(call, w, inputs[t], state, index, _zoned(call, index, t, state))
        if live is not None:
            new = [torch.where(live[t], after, before) for after, before in zip(new, state, strict=True)]
        state = history[t] = new
    parts = len(state) if call.flags & schema.RETURN_STATES else 1
    states = [torch.stack([step[part] for step in history]) for part in range(parts)]
    return [state, states if live is None else [torch.where(live, part, 0) for part in states]]


def _scan_packed(
    call: Call, w: Weights, x: Tensor, initial: _State, index: int, rows: list[int]
) -> list[_State]:
    """The same for packed input, where time t has the first rows[t] rows. Returns [final state, [output]]."""
    times = range(len(rows))[:: -1 if index % call.directions() else 1]
    inputs, outputs = _affine(w, "ih", x).split(rows), {}
    state, ended = [part[: rows[times[0]]] for part in initial], []
    for t in times:
        alive = len(state[0])
        if rows[t] < alive:
            ended.append([part[rows[t] :] for part in state])
            state = [part[: rows[t]] for part in state]
        elif rows[t] > alive:
            state = [
                torch.cat([part, start[alive : rows[t]]]) for part, start in zip(state, initial, strict=True)
            ]
        state = _advance(call, w, inputs[t], state, index, _zoned(call, index, t, state))
        outputs[t] = state[0]
    final = [torch.cat(parts) for parts in zip(state, *reversed(ended), strict=True)]
    return [final, [torch.cat([outputs[t] for t in sorted(times)])]]


def _zoned(call: Call, index: int, t: int | Tensor, state: _State, first_row: int | Tensor = 0) -> _State:
    """The units of each state that zoneout keeps at time t, if it draws them: see csrc/core/sequence.h."""
    if call.zoneout_seeds is None or not call.zoneout:
        return []
    seed, masks = call.zoneout_seeds[index], []
    for part, old in enumerate(state):
        rows = torch.arange(old.shape[0], device=old.device).unsqueeze(1) + first_row
        units = torch.arange(old.shape[1], device=old.device)
        key = _scramble((_scramble(seed + t) ^ (seed >> 32)) + 2 * rows + part)
        masks.append(_scramble(units * 0x9E3779B9 + key) >> 8 < int(call.zoneout * 2**24))
    return masks


def _scramble(x: Tensor) -> Tensor:
    """Arithmetic modulo 2^32 in int64. The second factor is taken less 2^32, so that nothing overflows."""
    x = x & 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x7FEB352D) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * (0x846CA68B - 2**32)) & 0xFFFFFFFF
    return x ^ (x >> 16)


def _single_step(call: Call, act: _Activations) -> list[Tensor]:
    x, real = call.input, torch.promote_types(call.input.dtype, torch.float32)
    w = {name: weight.to(real) for name, weight in call.named_weights()[0].items()}
    state = [
        x.new_zeros(x.shape[0], width, dtype=real) if part is None else part.to(real)
        for part, width in zip(in_slots(call.state), call.state_widths(), strict=False)
    ]
    return [part.to(x.dtype) for part in _step(schema.CELLS[call.cell].name, w, x.to(real), state, act)]


def _stack(
    call: Call,
    scan: Callable[..., list[_State]] = _scan,
    act: _Activations = _USUAL,
    scan_packed: Callable[..., list[_State]] = _scan_packed,
) -> list[Tensor]:
    """What the forward op returns for a valid, time-major call. Only a single step reads `act`."""
    if checks.autocast_dtype(call.input) is not None:
        with torch.autocast(call.input.device.type, enabled=False):
            return _stack(call, scan, act, scan_packed)
    if call.flags & schema.SINGLE_STEP:
        return _single_step(call, act)
    x, dtype, directions = call.input, call.input.dtype, call.directions()
    real = torch.promote_types(dtype, torch.float32)
    rows = None if call.batch_sizes is None else [int(size) for size in call.batch_sizes]
    live = None
    if call.lengths is not None:
        times = torch.arange(x.shape[0], device=x.device).unsqueeze(1)
        # A mask is copied, since the caller may refill it before the backward pass.
        live = (times < call.lengths if call.mask() is None else call.lengths.clone()).unsqueeze(-1)
        x = torch.where(live, x, 0)  # padding may hold NaN

    finals, histories = [], []
    for index, weights in enumerate(call.named_weights()):
        w = {name: weight.to(real) for name, weight in weights.items()}
        state = [
            x.new_zeros(rows[0] if rows else x.shape[1], width, dtype=real)
            if part is None
            else part[index].to(real)
            for part, width in zip(in_slots(call.state), call.state_widths(), strict=False)
        ]
        if rows:
            final, history = scan_packed(call, w, x.to(real), state, index, rows)
        else:
            final, history = scan(call, w, x.to(real), state, index, live)
        finals.append(final)
        histories.append(history)
        if index % directions == directions - 1:
            x = torch.cat([states[0] for states in histories[-directions:]], -1).to(dtype)

    results = [x, *(torch.stack(parts) for parts in zip(*finals, strict=True))]
    if call.flags & schema.RETURN_STATES:
        results += [torch.stack(parts, 1) for parts in zip(*histories, strict=True)]
    return [result.to(dtype) for result in results]


def _run(call: Call) -> Sequence[Tensor]:
    return _run_checked(dtypes.reconcile_state(call))


def _run_checked(call: Call) -> Sequence[Tensor]:
    call = dtypes.under_autocast(call)
    checks.check_call(call)
    return axes.run_time_major(_stack, call)
