"""Chooses how a stack of layers runs. No single way is right in all of PyTorch's modes."""

from collections.abc import Sequence
from threading import get_ident

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import is_tracing

from .. import _torch
from .._export.onnx import is_onnx_export
from .._export.standard import run_standard_operators, why_no_kernels
from .._native import _C
from .._ops import axes
from .._ops.call import Call, Engine
from .._ops.checks import check_call
from .._ops.dtypes import CPU_PRECISIONS, reconcile_state, under_autocast, with_precision
from .._ops.kernels import forward_op
from .._ops.packed import PackedWeight
from .._scan.layers import repays_fusing, run_through_scan
from .._scan.tape import taping_threads
from .._torch import cpu_rnn_precision, is_transformed
from ..reference import _run_checked as run_reference
from . import vmap
from .autograd import run_kernels
from .grad import repays_a_function, run_by_sample, run_under_grad
from .quantized import run_quantized

has_plain_operands = _C.has_plain_operands


def choose_route(call: Call, in_dispatcher: bool = False) -> Engine:
    if is_transformed():
        return _route_under_transforms(call, in_dispatcher)
    if is_tracing() or (not call.input.is_cpu and why_no_kernels(call.input.device)):
        return run_standard_operators
    if is_compiling():
        return run_standard_operators if is_onnx_export() else run_op
    if taping_threads and get_ident() in taping_threads:
        return run_reference
    return run_kernels if has_plain_operands(call) else run_op


def _route_under_transforms(call: Call, in_dispatcher: bool) -> Engine:
    if is_compiling() or get_ident() in taping_threads:
        return run_reference
    kinds = _torch.transforms()
    if set(kinds) == {"vmap"} and vmap.stays_fused(call):
        return run_op
    # Inside an op's kernel, torch.func is half way through a level, and cannot take an autograd.Function.
    if in_dispatcher and kinds != ["duals"]:
        return run_reference
    if kinds == ["grad"] and repays_a_function(call):
        return run_under_grad
    if kinds == ["vmap", "grad"] and repays_a_function(call) and vmap.has_a_row_to_a_sample(call):
        return run_by_sample
    return run_through_scan if repays_fusing(call) else run_reference


def run_op(call: Call) -> Sequence[Tensor]:
    """For whatever has to see one registered op: a compiler, vmap, or a tensor subclass."""
    return axes.run_time_major(
        lambda time_major: forward_op(*time_major.op_arguments()), under_autocast(call)
    )


@_torch.compiled_only_inline
def run(call: Call, in_dispatcher: bool = False) -> Sequence[Tensor]:
    """The engine of the modules and of `functional`."""
    if type(call.weights[0]) is PackedWeight:
        return run_quantized(call)
    input = call.input
    if not input.is_cpu or cpu_rnn_precision() in CPU_PRECISIONS:
        call = with_precision(call)
    for part in call.state:
        if part.dtype is not input.dtype:
            call = reconcile_state(call)
            break
    try:
        return choose_route(call, in_dispatcher)(call)
    except (RuntimeError, TypeError, IndexError) as error:
        return _after_refusal(call, error, in_dispatcher)


def _after_refusal(call: Call, error: Exception, in_dispatcher: bool) -> Sequence[Tensor]:
    """Words the error as torch.nn does, or runs what torch.nn takes and the kernels do not."""
    if (reason := why_no_kernels(call.input.device)) and reason in str(error):  # they just failed a proof
        return run_standard_operators(call)
    operands = call.operands()
    is_sparse = [isinstance(operand, Tensor) and operand.layout != torch.strided for operand in operands]
    if any(is_sparse) and not call.input.is_nested:
        dense = [t.to_dense() if sparse else t for t, sparse in zip(operands, is_sparse, strict=True)]
        state = tuple(dense[1 : 1 + len(call.state)])
        return run(call.with_operands(dense)._replace(state=state), in_dispatcher)
    check_call(call)
    # A subclass such as DTensor knows only torch's own ops. A cell may have no inputs or no units.
    lacks_our_op = isinstance(error, NotImplementedError | TypeError) and not has_plain_operands(call)
    if lacks_our_op or call.weights[0].numel() == 0:
        return run_reference(call)
    raise error
