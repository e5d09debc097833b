"""Weight matrices in the kernels' own order, which Streams and quantized layers hold in place of tensors."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._native import _C
from .schema import CELLS

NO_GRADIENTS = "a quantized layer is for inference only: it has no gradients"


class PackedWeight:
    """Never changes, so copies share it. `parts` are one float32 or float64 matrix, or `round_to_int8`'s."""

    device = torch.device("cpu")
    requires_grad = is_cuda = is_meta = False

    def __init__(
        self,
        parts: Sequence[Tensor],
        cell: int,
        stem: str,
        tf32: bool = False,
        plan: tuple[int, int] = (0, 0),
    ) -> None:
        """It suits every plan, but best the one with these unit slices and block rows."""
        layout = 1 if stem == "weight_hr" else CELLS[cell].gates, *plan
        arrays = [part.detach().contiguous().numpy() for part in parts]
        self.is_int8 = len(parts) > 1
        self.packed = (
            _C.PackedMatrix.of_int8(*arrays, layout)
            if self.is_int8
            else _C.PackedMatrix.of_reals(arrays[0], layout, tf32)
        )
        self.shape, self.dtype = parts[0].shape, parts[-1].dtype
        self._settings = cell, stem, tf32, plan

    def parts(self) -> tuple[Tensor, ...]:
        with torch.inference_mode(False):
            return tuple(map(torch.from_numpy, self.packed.unpack()))

    def dequantize(self) -> Tensor:
        """A copy of the matrix that it stands for."""
        values, *scales = self.parts()
        return values * scales[0][:, None] * scales[1] if scales else values

    def dim(self) -> int:
        return 2

    def requires_grad_(self, requires_grad: bool = True) -> "PackedWeight":
        if requires_grad:
            raise RuntimeError(NO_GRADIENTS)
        return self

    @property
    def grad(self) -> NoReturn:
        raise RuntimeError(NO_GRADIENTS)

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored format."""
        return PackedWeight, (self.parts(), *self._settings)

    def __deepcopy__(self, memo: Any) -> "PackedWeight":
        return self

    def __repr__(self) -> str:
        return f"PackedWeight({tuple(self.shape)}, {self.packed.precision.name}, {self.packed.bytes} bytes)"


def as_tensor(weight: Any) -> Tensor:
    return weight.dequantize() if isinstance(weight, PackedWeight) else weight


def round_to_int8(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Values from -127 to 127, and scales: the matrix is near values * row_scales[:, None] * column_scales.

    The kernels multiply the input by the column scales before they round it. A model that was trained on raw
    features has small weights for its large ones, so this brings them to one size without any data.
    """
    weight = weight.detach().to("cpu", torch.float32)
    if not weight.isfinite().all():
        raise ValueError("a weight that holds NaN or an infinity cannot be rounded to int8")
    sizes = weight.abs().double()
    columns = sizes.square().mean(0).sqrt()
    for _ in range(2):  # so that one large row does not set them
        rows = (sizes / _positive(columns)).amax(1, keepdim=True)
        columns = (sizes / _positive(rows)).square_().mean(0).sqrt()
    if columns.any():
        # Small differences are chance, and heeding them would only widen the input's range.
        logarithms = (columns / columns[columns > 0].median()).log()
        columns = torch.nn.functional.softshrink(logarithms, max(0.1, 2 / len(weight) ** 0.5)).exp()
    columns = (columns / _positive(columns.max())).float()
    columns[columns < 1e-30] = 0
    balanced = torch.where(columns > 0, weight.double() / columns, 0)
    rows = (balanced.abs().amax(1) / 127).float()
    values = _round_keeping_sums(balanced.div_(_positive(rows)[:, None]).float())
    return values.clamp_(-127, 127).to(torch.int8), rows, columns


def _round_keeping_sums(values: Tensor) -> Tensor:
    """The nearest ties go the other way until a row's errors cancel, so an input's offset meets none."""
    rounded = values.round()
    if values.shape[1] < 32:  # too few are near a tie
        return rounded
    errors = values - rounded
    lacking = errors.sum(1, keepdim=True).round_()
    places = (errors * lacking.sign()).topk(int(lacking.abs().max()), dim=1).indices
    is_moved = torch.arange(places.shape[1], device="cpu") < lacking.abs()
    return rounded.scatter_add_(1, places, is_moved * lacking.sign())


def _positive(scales: Tensor) -> Tensor:
    return torch.where(scales > 0, scales, 1)
