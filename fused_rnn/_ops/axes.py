"""batch_first and unbatched input, as views of the time-major, batched tensors that everything else expects.

The kernels read and write the caller's axes as they are (csrc/binding/axes.h), so their results are no views.
"""

from collections.abc import Sequence

from torch import Tensor

from .call import Call, Engine
from .schema import BATCH_FIRST, SINGLE_STEP

# TorchScript compiles these two as well.


def to_time_major(tensor: Tensor, unbatched: bool, batch_first: bool) -> Tensor:
    if unbatched:
        return tensor.unsqueeze(-2)
    return tensor.transpose(0, 1) if batch_first else tensor


def from_time_major(tensor: Tensor, unbatched: bool, batch_first: bool) -> Tensor:
    if unbatched:
        return tensor.squeeze(-2)
    return tensor.transpose(0, 1) if batch_first else tensor


def is_unbatched(call: Call) -> bool:
    return call.batch_sizes is None and call.input.dim() == (1 if call.flags & SINGLE_STEP else 2)


def is_batch_first(call: Call) -> bool:
    return bool(call.flags & BATCH_FIRST) and call.input.dim() == 3


def time_major(call: Call) -> Call:
    unbatched = is_unbatched(call)
    if not unbatched and not call.flags & BATCH_FIRST:
        return call
    input = to_time_major(call.input, unbatched, is_batch_first(call))
    call = call.map_state(lambda part: to_time_major(part, unbatched, False))
    return call._replace(input=input, flags=call.flags & ~BATCH_FIRST)


def in_callers_axes(call: Call, results: Sequence[Tensor]) -> list[Tensor]:
    """`results` are time-major: a sequence, unless the call is a single step, and then states."""
    unbatched, batch_first = is_unbatched(call), is_batch_first(call)
    return [from_time_major(result, unbatched, batch_first and i == 0) for i, result in enumerate(results)]


def run_time_major(engine: Engine, call: Call) -> list[Tensor]:
    return in_callers_axes(call, engine(time_major(call)))


def steps_and_batch(call: Call) -> tuple[int, int]:
    """Not for packed input."""
    shape = call.input.shape
    if call.flags & SINGLE_STEP:
        return 1, (1 if is_unbatched(call) else shape[0])
    if is_unbatched(call):
        return shape[0], 1
    return (shape[1], shape[0]) if is_batch_first(call) else (shape[0], shape[1])
