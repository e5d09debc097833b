"""The tables of csrc/cells/ and the flags of csrc/binding/schema.h, as the extension gives them."""

from typing import NamedTuple

from .._native import _C

BIAS, BIDIRECTIONAL, PROJECTION = _C.BIAS, _C.BIDIRECTIONAL, _C.PROJECTION
PEEPHOLES, LAYER_NORM, RECOMPUTE, RETURN_STATES = _C.PEEPHOLES, _C.LAYER_NORM, _C.RECOMPUTE, _C.RETURN_STATES
SAVE, ALLOW_TF32, SINGLE_STEP, BATCH_FIRST = _C.SAVE, _C.ALLOW_TF32, _C.SINGLE_STEP, _C.BATCH_FIRST
CPU_TF32, CPU_BFLOAT16, BY_ROW = _C.CPU_TF32, _C.CPU_BFLOAT16, _C.BY_ROW
MOST_STATES = _C.MOST_STATES


class Sizes(NamedTuple):
    inputs: int
    outputs: int
    hidden: int


class Weight(NamedTuple):
    stem: str  # its name, without `_l{k}`
    option: int  # the flag that brings it
    axes: tuple[tuple[int, int], ...]  # each a multiple, and which of the Sizes


class Cell(NamedTuple):
    name: str
    family: str
    options: int  # the flags that it takes
    gates: int
    states: int
    weights: tuple[Weight, ...]


CELLS = {
    number: Cell(**row)._replace(weights=tuple(Weight(**weight) for weight in row["weights"]))
    for number, row in _C.cells.items()
}
CELL_NUMBERS = {cell.name: number for number, cell in CELLS.items()}


def weights_of(cell: int, flags: int) -> list[Weight]:
    """One direction's, in the ops' order."""
    return [weight for weight in CELLS[cell].weights if not weight.option & ~flags]


def weight_shapes(cell: int, flags: int, layers: int, sizes: Sizes) -> dict[str, tuple[int, ...]]:
    """Every weight of a stack by name, in the ops' order. `sizes` are the first layer's."""
    shapes = {}
    for layer in range(layers):
        for suffix in suffixes(flags, layer):
            for weight in weights_of(cell, flags):
                shapes[weight.stem + suffix] = tuple(multiple * sizes[size] for multiple, size in weight.axes)
        sizes = Sizes(len(suffixes(flags, layer)) * sizes.outputs, sizes.outputs, sizes.hidden)
    return shapes


def weight_names(cell: int, flags: int, layers: int) -> list[str]:
    weights = weights_of(cell, flags)
    return [w.stem + suffix for layer in range(layers) for suffix in suffixes(flags, layer) for w in weights]


def suffixes(flags: int, layer: int) -> list[str]:
    """What follows a stem in each of a layer's directions."""
    if flags & SINGLE_STEP:
        return [""]
    return [f"_l{layer}", f"_l{layer}_reverse"] if flags & BIDIRECTIONAL else [f"_l{layer}"]
