"""Everything random. Kernels and reference both sit behind this, so one seed gives both the same masks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import axes
from .call import Call, Engine
from .checks import check_axes, check_call
from .schema import CELLS


class Noise(NamedTuple):
    training: bool
    dropout: float
    recurrent_dropout: float
    zoneout: float


def run_noisy(engine: Engine, call: Call, noise: Noise) -> Sequence[Tensor]:
    """Draws recurrent dropout's masks, then zoneout's seeds, then each dropout between layers."""
    call = call._replace(zoneout=noise.zoneout)
    if not noise.training:
        return engine(call)
    layers = call.layers()
    count = layers * call.directions()
    if noise.recurrent_dropout:
        call = call._replace(dropout_mask=_draw_dropout_mask(call, count, noise.recurrent_dropout))
    if noise.zoneout:
        call = call._replace(zoneout_seeds=torch.randint(2**62, (count,), device=call.input.device))
    if not noise.dropout or layers == 1:
        return engine(call)

    if call.state:
        check_call(call)  # slicing would hide a state with too many layers
    output, states, swapped = call.input, [], axes.is_batch_first(call)
    for layer in range(layers):
        if layer:  # time-major, to draw what torch.nn draws
            dropped = F.dropout(axes.to_time_major(output, False, swapped), noise.dropout)
            output = axes.from_time_major(dropped, False, swapped)
        output, *state = engine(call.layer(layer, output))
        states.append(state)
    finals = CELLS[call.cell].states  # the histories after them have a time axis first
    return [
        output,
        *(torch.cat(parts, int(i >= finals)) for i, parts in enumerate(zip(*states, strict=True))),
    ]


def _draw_dropout_mask(call: Call, count: int, rate: float) -> Tensor:
    check_axes(call)
    batch = axes.steps_and_batch(call)[1] if call.batch_sizes is None else int(call.batch_sizes[0])
    # Drawn in float32 whatever the input, so that every dtype gets the same mask.
    draws = torch.rand(count, batch, call.sizes().outputs, dtype=torch.float32, device=call.input.device)
    kept = (draws >= rate).to(torch.promote_types(call.input.dtype, torch.float32))
    return kept / (1 - rate) if rate < 1 else kept
