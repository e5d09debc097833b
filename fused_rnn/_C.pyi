from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

compiler: str
has_openmp: bool
cells: dict[int, dict[str, Any]]
lane_ops: list[str]

def __getattr__(constant: str) -> int: ...

class DType:
    __members__: ClassVar[dict[str, DType]]

Precision: Any

class Spec:
    def __init__(
        self, cell: int, flags: int, dtype: DType, input_size: int, hidden_size: int, output_size: int, /
    ) -> None: ...

class PackedMatrix:
    bytes: int
    precision: Any
    @staticmethod
    def of_reals(values: Any, layout: tuple[int, int, int], tf32: bool, /) -> PackedMatrix: ...
    @staticmethod
    def of_int8(*values_scales_and_layout: Any) -> PackedMatrix: ...
    def unpack(self) -> tuple[Any, ...]: ...

def forward(call: Any, rounds_weights: bool, flags: int, /) -> list[Tensor] | None: ...
def backward(
    call: Any, rounds_weights: bool, saved: Tensor, incoming: Any, needs: Sequence[bool], /
) -> list[Tensor] | None: ...
def overruns_storage(tensor: Tensor, /) -> bool: ...
def has_plain_operands(call: Any, /) -> bool: ...
def open_stream(weights: Any, cell: int, flags: int, zoneout: float, states: Any, /) -> object: ...
def step_stream(stream: object, frame: Any, rows: Any, /) -> Any: ...
def read_attributes(getattr: Any, store: str, module: Any, names: Sequence[str], /) -> tuple[Tensor, ...]: ...
def are_same(one: Sequence[Any], other: Sequence[Any], /) -> bool: ...
def saved_row(spec: Spec, recompute: bool, is_cuda: bool, /) -> dict[str, Any]: ...
def plan(
    spec: Spec,
    steps: int,
    batch: int,
    tokens: int,
    training: bool,
    threads: int,
    packed: Any = None,
    plain: bool = True,
    /,
) -> dict[str, Any]: ...
def wavefront(
    spec: Spec,
    steps: int,
    batch: int,
    tokens: int,
    training: bool,
    threads: int,
    layers: int,
    packed: Any = None,
    plain: bool = True,
    /,
) -> tuple[list[int], int, list[dict[str, Any]]]: ...
def instruction_sets() -> list[str]: ...
def set_overrides(instruction_set: int, /, *fields: int | None) -> None: ...
def peak_flops(dtype: DType, threads: int, /) -> float: ...
def read_bandwidth(size: int, threads: int, /) -> float: ...
