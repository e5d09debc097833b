"""enable and disable: our kernels behind torch's own recurrent ops, for code that builds its layers itself.

Every torch.nn layer and cell, scripted or not, ends in one of twelve ops. While the switch is on, the
dispatcher hands those to `_routes/aten.py`.
"""

import itertools
import threading
from collections import deque
from typing import Any

import torch

from .. import _torch
from .._export.standard import why_no_kernels
from .._routes import aten

_lock = threading.RLock()
_holds: set["Hold"] = set()  # the switch is on while there is one
_library: torch.library.Library | None = None  # dropping it removes its kernels
# Another thread may have entered a kernel and be waiting for the GIL, so a removed one must live on a while.
_recent_kernels: deque[list[Any]] = deque(maxlen=256)


class Hold:
    """What `enable` returns. Leaving `with` on it undoes that call alone."""

    def __enter__(self) -> None:
        with _lock:
            _switch(_holds | {self})

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _switch(_holds - {self})


def enable() -> Hold:
    """Runs every torch.nn recurrent layer and cell in the process on the fused kernels, in all threads.

    No class changes, so it reaches subclasses, models that a library builds or reloads, and TorchScript
    files. `disable()` undoes it, and so does leaving `with enable():`.
    """
    hold = Hold()
    hold.__enter__()
    return hold


def disable() -> None:
    """Undoes every `enable()`."""
    with _lock:
        _switch(set())


def _switch(holds: set[Hold]) -> None:
    global _holds, _library
    if bool(holds) != bool(_holds):
        _library = _register() if holds else None
        for op in aten.OPS:
            _torch.forget_dispatch(op)
    _holds = holds


def _register() -> torch.library.Library:
    keys = ["AutogradCPU"] if why_no_kernels(torch.device("cuda")) else ["AutogradCPU", "AutogradCUDA"]
    # Inference mode skips those. With a kernel for the device itself, export would stop decomposing the ops.
    keys.append("BackendSelect")
    keys.append(aten.BEFORE_TRANSFORMS)
    library, kernels = torch.library.Library("aten", "IMPL"), []
    for op, key in itertools.product(aten.OPS, keys):
        library.impl(op, aten.kernel_for(op, key), key, with_keyset=True)
        kernels.append(torch.library.get_kernel(op, key))
    _recent_kernels.append(kernels)
    return library
