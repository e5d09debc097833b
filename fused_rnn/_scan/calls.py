"""The products, reductions and norms that scan fuses."""

from functools import partial, reduce
from operator import add
from typing import Any

import torch

from . import graph, products, rows
from .elementwise import ARITHMETIC
from .graph import Node, Unfusable, columns, where
from .rearrange import gather, numbering, without
from .tape import Slot
from .translate import Placed, Step, Translation, Translator

_MOST_SLICES = 32  # of a sum over another axis than the last


def translate(step: Step) -> Translation:
    return _Calls(step).run()


class _Calls(Translator):
    """Each method stands for the torch function of its name."""

    def call_linear(self, input: Slot, weight: Slot, bias: Slot | None = None) -> Placed:
        return self.affine("...s,ns->...n", input, weight, bias, (*input.shape[:-1], weight.shape[0]))

    def call_matmul(self, input: Slot, other: Slot) -> Placed:
        return self.contract(products.matmul_equation(len(input.shape), len(other.shape)), (input, other))

    def call_mm(self, input: Slot, mat2: Slot) -> Placed:
        return self.call_matmul(input, mat2)

    call_bmm = call_mv = call_mm

    def call_tensordot(self, a: Slot, b: Slot, dims: Any, out: None = None) -> Placed:
        return self.contract(products.tensordot_equation(len(a.shape), len(b.shape), dims), (a, b))

    def call_addmm(self, input: Slot, mat1: Slot, mat2: Slot, *, beta: float = 1, alpha: float = 1) -> Placed:
        equation, shape = "...ms,...sn->...mn", (*mat1.shape[:-1], mat2.shape[-1])
        if alpha == beta == 1:
            return self.affine(equation, mat1, mat2, input, shape)
        if 0 in (alpha, beta):
            raise Unfusable("calls addmm with a factor of 0")
        node, axis = self.contract(equation, (mat1, mat2))
        return node * alpha + self.broadcast(input, shape, axis) * beta, axis

    call_baddbmm = call_addmm

    def call_block_linear(self, input: Slot, weight: Slot) -> Placed:
        self.varying(input)
        by_heads = input._replace(shape=torch.Size([self.batch, *weight.shape[::2]]))
        return self.contract("bhi,hoi->bho", (by_heads, weight))

    def call_einsum(self, equation: str, *operands: Any) -> Placed:
        return self.contract(equation, operands[0] if isinstance(operands[0][0], Slot) else operands)

    def call_sum(self, input: Slot, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Placed:
        (node, axis), count = self.look_up(input), len(input.shape)
        if dtype not in (None, input.dtype):
            raise Unfusable("sums in another dtype")
        is_short = type(dim) is int and input.shape[dim] <= _MOST_SLICES
        if not is_short or (dim := dim % count) == axis or (dim == count - 1 and not axis):
            return self.along(input, dim, graph.total), 0
        slices = numbering(without(input.shape, axis)).unbind(dim - (dim > axis))
        return reduce(add, (gather(node, units) for units in slices)), axis - (dim < axis and not keepdim)

    def call_mean(self, input: Slot, *arguments: Any, **keywords: Any) -> Placed:
        node, axis = self.call_sum(input, *arguments, **keywords)
        return node / (self.nodes[input.number].width // node.width), axis

    def call_var(
        self,
        input: Slot,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Any = None,
    ) -> Node:
        correction = int(unbiased) if correction is None else correction
        return self.along(input, dim, partial(rows.variance, correction=correction))

    def call_std(self, *arguments: Any, **keywords: Any) -> Node:
        return rows.root(self.call_var(*arguments, **keywords))

    def call_var_mean(self, input: Slot, dim: Any, *arguments: Any, **keywords: Any) -> list[Placed]:
        return [
            (self.call_var(input, dim, *arguments, **keywords), 0),
            (self.along(input, dim, rows.mean), 0),
        ]

    def call_std_mean(self, *arguments: Any, **keywords: Any) -> list[Placed]:
        (variance, _), mean = self.call_var_mean(*arguments, **keywords)
        return [(rows.root(variance), 0), mean]

    def call_vector_norm(self, x: Slot, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Node:
        return self.along(x, dim, partial(rows.length, order=ord))

    def call_norm(
        self, input: Slot, p: Any = 2, dim: Any = None, keepdim: bool = False, **unset: Any
    ) -> Node:
        if type(dim) is not int or any(unset.values()):
            raise Unfusable("takes a norm over several axes")
        return self.call_vector_norm(input, p, dim)

    def call_normalize(
        self, input: Slot, p: Any = 2, dim: int = 1, eps: float = 1e-12, out: None = None
    ) -> Node:
        return self.along(input, dim, lambda run: run / ARITHMETIC["clamp_min"](rows.length(run, p), eps))

    def call_softmax(self, input: Slot, dim: Any = None, _stacklevel: int = 3, dtype: None = None) -> Node:
        return self.along(input, dim, rows.softmax)

    def call_log_softmax(
        self, input: Slot, dim: Any = None, _stacklevel: int = 3, dtype: None = None
    ) -> Node:
        return self.along(input, dim, rows.log_softmax)

    def call_batch_norm(
        self, input: Slot, mean: Slot, variance: Slot, *, weight: Any, bias: Any, eps: float, **unused: Any
    ) -> Node:
        """With fixed statistics. The tape refuses any other."""
        node, (_, _) = self.varying(input), input.shape
        scale = ARITHMETIC["rsqrt"](self.broadcast(variance, input.shape) + eps)
        return self.gain_and_shift((node - self.broadcast(mean, input.shape)) * scale, input, weight, bias)

    def call_layer_norm(
        self,
        input: Slot,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
        *_: Any,
    ) -> Node:
        node = self.along(input, range(-len(normalized_shape), 0), partial(rows.standardized, eps=eps))
        return self.gain_and_shift(node, input, weight, bias)

    def call_rms_norm(self, input: Slot, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Node:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
        node = self.along(
            input, range(-len(normalized_shape), 0), partial(rows.scaled_by_mean_square, eps=eps)
        )
        return self.gain_and_shift(node, input, weight, None)

    def call_group_norm(
        self, input: Slot, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Node:
        _, width = input.shape
        node = rows.for_each_run(
            self.varying(input), width // num_groups, partial(rows.standardized, eps=eps)
        )
        return self.gain_and_shift(node, input, weight, bias)

    def call_prelu(self, input: Slot, weight: Slot) -> Node:
        node, (_, _) = self.varying(input), input.shape
        return where(node > 0, node, node * self.broadcast(weight, input.shape))

    def call_glu(self, input: Slot, dim: int = -1) -> Node:
        half = input.shape[-1] // 2
        return self.along(
            input, dim, lambda run: columns(run, 0, half) * ARITHMETIC["sigmoid"](columns(run, half, half))
        )
