from typing import Any, ClassVar

from torch import Tensor

compiler: str
has_openmp: bool

class DType:
    __members__: ClassVar[dict[str, DType]]

class Spec:
    def __init__(
        self, cell: int, flags: int, dtype: DType, input_size: int, hidden_size: int, output_size: int, /
    ) -> None: ...

class Stream:
    def __init__(
        self,
        weights: tuple[Tensor, ...],
        cell: int,
        flags: int,
        zoneout: float,
        h: Tensor,
        c: Tensor | None,
        /,
    ) -> None: ...
    def call(self, frame: Any, /) -> Any: ...

def forward_directly(*arguments: Any) -> list[Tensor] | None: ...
def backward_directly(*arguments: Any) -> list[Tensor] | None: ...
def saved_bytes(spec: Spec, flags: int, layers: int, is_cuda: bool, /) -> tuple[int, int]: ...
def plan(
    spec: Spec, steps: int, batch: int, tokens: int, training: bool, threads: int, /
) -> dict[str, Any]: ...
def wavefront(
    spec: Spec, steps: int, batch: int, tokens: int, training: bool, threads: int, layers: int, /
) -> tuple[list[int], int]: ...
def instruction_sets() -> list[str]: ...
def set_overrides(instruction_set: int, /, *fields: int | None) -> None: ...
def peak_flops(dtype: DType, threads: int, /) -> float: ...
def read_bandwidth(size: int, threads: int, /) -> float: ...
