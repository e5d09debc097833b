"""The one table of the options that torch.nn lacks. Which cell takes which is in csrc/cells/cells.h."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from . import schema
from .call import Call


class Option(NamedTuple):
    default: Any  # with which a class is its namesake
    flag: int = 0  # how a Call shows it: by this flag,
    field: str = ""  # by this field, or else by its cell
    adds_weights: bool = False
    changes_results: bool = True


OPTIONS = {
    "reset_after": Option(True),
    "peephole": Option(False, schema.PEEPHOLES, adds_weights=True),
    "layer_norm": Option(False, schema.LAYER_NORM, adds_weights=True),
    "recurrent_dropout": Option(0.0, field="dropout_mask"),
    "zoneout": Option(0.0, field="zoneout"),
    "recompute": Option(False, schema.RECOMPUTE, changes_results=False),
    "lengths": Option(None, field="lengths"),
    "reset": Option(None, field="reset"),
    "return_states": Option(False, schema.RETURN_STATES),
}
WITH_WEIGHTS = sum(option.flag for option in OPTIONS.values() if option.adds_weights)


def options_in(call: Call) -> list[str]:
    """Those that change this call's results."""

    def is_present(option: Option) -> bool:
        value = getattr(call, option.field) if option.field else call.flags & option.flag
        return value != 0 if isinstance(value, int | float) else value is not None

    return [name for name, option in OPTIONS.items() if option.changes_results and is_present(option)]


def check_option(name: str, value: Any) -> Any:
    """A switch or a rate, as a plain bool or float."""
    if name in OPTIONS and isinstance(OPTIONS[name].default, bool):
        if not isinstance(value, (bool, np.bool_)):
            raise TypeError(f"{name} should be of type bool, got: {type(value).__name__}")
        return bool(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} should be a number in range [0, 1], got {value!r}")
    return float(value)


def check_combination(cell: int, flags: int) -> None:
    kind = schema.CELLS[cell]
    if refused := flags & WITH_WEIGHTS & ~kind.options:
        name = next(name for name, option in OPTIONS.items() if option.flag & refused)
        other = "reset_after=False" if kind.name == "gru_reset_before" else f"the {kind.family}"
        raise ValueError(f"{name} cannot be combined with {other}")


def gru_cell(reset_after: bool) -> int:
    return schema.CELL_NUMBERS["gru" if reset_after else "gru_reset_before"]
