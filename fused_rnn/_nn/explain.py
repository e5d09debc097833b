"""explain: the plan that a call gets, in words."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import _cuda_backend
from .._export.standard import run_standard_operators, why_no_kernels
from .._native import _C, active_instruction_set, spec_of
from .._ops import axes, schema
from .._ops.call import Call
from .._ops.checks import check_call
from .._ops.dtypes import under_autocast, with_precision
from .._ops.packed import PackedWeight
from .._routes.autograd import needs_gradient
from .._routes.router import choose_route, run_reference
from .._scan.explain import explain_scan
from .._scan.layers import run_through_scan
from .snapshot import describe


def explain(layer: Any, input: Any, state: Any = None) -> str:
    """The kernel plan that `layer(input)` gets here and now, and why. Nothing is run.

    With a `state`, what `scan(layer, input, state)` fuses, or why it cannot. That runs one step of the cell.
    """
    if state is not None:
        return explain_scan(layer, input, state)
    call = _with_input(describe(layer), input, getattr(layer, "batch_first", False))
    is_quantized = isinstance(call.weights[0], PackedWeight)
    call = call if is_quantized else with_precision(under_autocast(call))
    check_call(call)
    if call.batch_sizes is not None:
        steps, batch, tokens = len(call.batch_sizes), int(call.batch_sizes[0]), len(call.input)
    else:
        steps, batch = axes.steps_and_batch(call)
        tokens = steps * batch
    training = not is_quantized and torch.is_grad_enabled() and needs_gradient(call)
    dtype, device = str(call.input.dtype).removeprefix("torch."), call.input.device
    lines = [
        f"{layer} on {device}, {dtype}, {'training' if training else 'inference'}: "
        f"{steps} steps, batch {batch}, {tokens} tokens"
    ]
    if getattr(layer, "_activations", None):
        return f"{lines[0]}\nIts own activations: the layer's equations run through scan."
    route = choose_route(call)
    if route is run_reference:
        return f"{lines[0]}\nUnfused: under these transforms, this call runs the reference."
    if route is run_through_scan:
        return f"{lines[0]}\nUnder these transforms, the layer's equations run through scan."
    if route is run_standard_operators:
        return (
            f"{lines[0]}\nStandard operators run: {why_no_kernels(device) or 'the call is being exported'}."
        )
    if batch == 0 or device.type == "meta":
        return f"{lines[0]}\nNo kernel runs: there is nothing to compute."

    drops = layer.training and getattr(layer, "recurrent_dropout", False)
    is_plain = not (call.zoneout or drops or (training and call.flags & schema.RECOMPUTE))
    traits = _C.Precision.int8 if is_quantized else None, is_plain
    for index in range(min(call.layers(), 2)):  # the layers above the first are all alike
        spec = spec_of(call.cell, call.flags, call.input.dtype, *call.layer(index, call.input).sizes())
        if device.type == "cpu" and index == 0:
            threads = torch.get_num_threads()
            thread_of, window, plans = _C.wavefront(
                spec, steps, batch, tokens, training, threads, call.layers(), *traits
            )
            if thread_of:
                products = [f"  layer {k}'s {_products(call, plan)}" for k, plan in enumerate(plans[:2])]
                return "\n".join([lines[0], *_wavefront_plan(thread_of, window), *products])
        many = index == 1 and call.layers() > 2
        lines.append(f"Layers 1 to {call.layers() - 1}:" if many else f"Layer {index}:")
        if device.type == "cuda":
            plan = _cuda_plan(spec, steps, batch, call.flags, training, device.index)
        else:
            plan = _cpu_plan(call, (spec, steps, batch, tokens, training), traits)
        lines += [f"  {line}" for line in plan]
    return "\n".join(lines)


def _with_input(call: Call, input: Tensor | PackedSequence, batch_first: bool) -> Call:
    if isinstance(input, PackedSequence) and not call.flags & schema.SINGLE_STEP:
        return call._replace(input=input.data, batch_sizes=input.batch_sizes)
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, got {type(input).__name__}")
    is_swapped = batch_first and not call.flags & schema.SINGLE_STEP
    return call._replace(input=input, flags=call.flags | (schema.BATCH_FIRST if is_swapped else 0))


def _cuda_plan(spec: Any, steps: int, batch: int, flags: int, training: bool, device: int) -> list[str]:
    if not training:
        flags &= ~schema.RECOMPUTE
    return [
        f"{name} {_cuda_backend.plan(spec, steps, batch, flags, name == 'backward', device)}"
        for name in ["forward", "backward"][: 1 + training]
    ]


def _wavefront_plan(thread_of: list[int], window: int) -> list[str]:
    return [
        "All layers:",
        f"  instruction set: {active_instruction_set()}",
        f"  threads: {thread_of[-1] + 1} of {torch.get_num_threads()}: by layer, as {thread_of}, "
        f"each {window} steps behind the one below, since a layer is too small to split well",
    ]


def _products(call: Call, plan: dict[str, Any]) -> str:
    full = str(call.input.dtype).removeprefix("torch.")
    input, recurrent = plan["round_input"] or full, plan["round_recurrent"] or full
    text = input if input == recurrent else f"{input} for the input, {recurrent} for the state"
    if "int16" in text:
        text += ", at TF32's accuracy; float32 for data that they do not suit"
    elif text == "float32" and call.flags & (schema.CPU_TF32 | schema.CPU_BFLOAT16):
        text += ", since narrower ones would be no faster here"
    return f"products: {text}"


def _cpu_plan(call: Call, workload: tuple[Any, int, int, int, bool], traits: tuple[Any, bool]) -> list[str]:
    """The workload is a Spec, steps, batch, tokens and whether it trains.

    The traits are the precision of packed weights, and whether it is free of zoneout, recurrent dropout
    and recomputation.
    """
    allowed = torch.get_num_threads()
    plan = _C.plan(*workload, allowed, *traits)
    splits = {
        "direction_teams": "by direction, which needs no waiting",
        "row_teams": "by batch row, which needs no waiting",
        "unit_slices": "by hidden unit, so that each thread reads only its part of the weights",
    }
    threads = plan["direction_teams"] * plan["row_teams"] * plan["unit_slices"]
    if threads > 1:
        gain = _C.plan(*workload, 1, *traits)["cycles"] / plan["cycles"]
        how = "; ".join(f"{plan[key]} {reason}" for key, reason in splits.items() if plan[key] > 1)
        why = f"{how} (an estimated {gain:.1f} times one thread's speed)"
    elif not _C.has_openmp:
        why = "this torch has no OpenMP runtime"
    else:
        why = "more would cost more than they save" if allowed > 1 else "torch.get_num_threads() is 1"
    packing = (
        "read in place, since packing would not pay",
        "packed, which this many tokens repay",
        "packed a panel at a time, since they are used once",
        "packed once, by quantize",
    )
    lines = [
        f"instruction set: {active_instruction_set()}",
        _products(call, plan),
        f"threads: {threads} of {allowed}: {why}",
    ]
    if plan["across_batch"]:
        return [
            *lines,
            f"vectors: across {plan['block_rows']} rows at a time, since the units would not fill them",
        ]
    return [
        *lines,
        f"input weights: {packing[plan['pack_input']]}",
        f"recurrent weights: {packing[plan['pack_recurrent']]}",
        f"rows at a time: {plan['block_rows']}",
        f"steps to an input product: {min(plan['chunk_steps'], workload[1])}",
    ]
