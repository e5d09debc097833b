"""What scan makes of a cell, in words."""

from typing import Any

import torch
from torch import Tensor

from .loop import try_first_step, why_not_tried
from .scan import make_loop


def explain_scan(cell: Any, input: Tensor, state: Any) -> str:
    loop = make_loop(cell, input, state)
    steps, batch = input.shape[:2]
    name = getattr(cell, "__name__", type(cell).__name__)
    title = f"scan of {name} on {input.device}: {steps} steps, batch {batch}"
    if reason := why_not_tried(loop):
        return f"{title}\nA Python loop runs: {reason}."
    with torch.random.fork_rng([input.device] if input.is_cuda else []):
        _, fused = try_first_step(loop, None)
    if isinstance(fused, str):
        return f"{title}\nNot fused, since the cell {fused}. A Python loop runs."
    stages = fused.kernel.program.stages
    products = [stage[0].is_hoisted for stage in stages if stage[0].op == "product"]
    totals = sum(stage[0].op == "total" for stage in stages)
    lanes = [len(stage) for stage in stages if stage[0].op not in ("product", "total")]
    return (
        f"{title}\nFused, computing in {str(fused.dtype).removeprefix('torch.')}.\n"
        f"  for many steps at once: {sum(products)} products\n"
        f"  at each step: {len(products) - sum(products)} products, {totals} sums over a row, "
        f"and {sum(lanes)} element-wise operations in {len(lanes)} passes"
    )
