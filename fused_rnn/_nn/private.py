"""Private training with Opacus, which is never imported here.

Opacus hooks a module's first argument and first result, and that misses a layer's states. So a module keeps
Opacus's two hooks to itself, calls them with a stand-in that only has the batch's size, and answers their
question for the per-sample gradients. On the CPU, the kernels' backward pass has left those.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.hooks import RemovableHandle

from .._ops import axes
from .._ops.call import Call, Engine
from .._routes.per_sample import backward_by_row, rerun_by_row

_SAMPLER = "ft_compute_sample_grad"  # what Opacus calls for a class that it does not know


class KeepsOpacusHooks(nn.Module):
    _opacus_hooks: Any = None  # else by their handles' numbers: whether it is for backward, and the hook

    def register_forward_hook(self, hook: Any, **options: Any) -> RemovableHandle:
        return self._keep(hook, False) or super().register_forward_hook(hook, **options)

    def register_full_backward_hook(self, hook: Any, prepend: bool = False) -> RemovableHandle:
        return self._keep(hook, True) or super().register_full_backward_hook(hook, prepend)

    def _keep(self, hook: Any, is_backward: bool) -> RemovableHandle | None:
        if not any(base.__module__.startswith("opacus.grad_sample.") for base in type(_owner(hook)).__mro__):
            return None
        self._opacus_hooks = self._opacus_hooks or OrderedDict()
        handle = RemovableHandle(self._opacus_hooks)
        self._opacus_hooks[handle.id] = is_backward, hook
        return handle


def _owner(hook: Any) -> Any:
    return getattr(getattr(hook, "func", hook), "__self__", None)


@dataclass
class _Pass:
    """One call's part in a backward pass."""

    call: Call
    needs: list[bool]  # of its weights
    incoming: Sequence[Tensor | None] = ()  # its results' gradients
    by_row: list[Tensor] | None = None  # the weights' gradients, where the kernels have left them


class PrivateEngine:
    """For one call of a module with Opacus's hooks. With dropout between them, it runs each layer apart."""

    def __init__(self, module: Any, engine: Engine, input: Any, weights: Sequence[Tensor]) -> None:
        for name, parameter in module.named_parameters():
            if parameter.requires_grad and not any(parameter is weight for weight in weights):
                raise ValueError(
                    f"Opacus cannot get per-sample gradients of {name}, which is not itself one of the "
                    f"{type(module).__name__}'s weights: freeze it, or remove its parametrization or module"
                )
        self.module, self.engine = module, engine
        self.rows = input.unsorted_indices if isinstance(input, PackedSequence) else None
        self.stand_in: Tensor | None = None
        # By call, so that a backward pass replaces what one that stopped short of the first layer has left.
        self.passes: dict[int, _Pass] = {}

    def __call__(self, call: Call) -> Sequence[Tensor]:
        results = self.engine(call)
        if not any(result.requires_grad for result in results):
            return results
        if axes.is_unbatched(call):
            raise ValueError("Opacus needs batched input, with a row for each sample")
        is_first = self.stand_in is None
        if is_first:
            batch = results[-1].shape[-2]
            self.stand_in = torch.ones((), device=call.input.device).expand(batch, batch)  # either axis
            self._call_hooks(False, [self.stand_in], None)
        own = _Pass(call, [weight.requires_grad for weight in call.weights])
        node: Any = results[0].grad_fn
        if hasattr(node, "run_backward") and call.input.is_cpu:
            node.run_backward = partial(self._run_kernel, own, node.run_backward)
        else:
            results = _Joining.apply(*results)
            node = results[0].grad_fn
        node.register_hook(partial(self._note, own, is_first))
        return results

    def _run_kernel(self, own: _Pass, plain: Any, *arguments: Any) -> list[Tensor]:
        hooks = self.module._opacus_hooks.values()
        if not any(getattr(_owner(hook), "hooks_enabled", True) for _, hook in hooks):
            return plain(*arguments)  # as in ghost clipping's second pass
        gradients, own.by_row = backward_by_row(own.needs, *arguments)
        return gradients

    def _note(self, own: _Pass, is_first: bool, _: Any, incoming: Sequence[Tensor | None]) -> None:
        """`own` lives as long as the graph does, and so keeps no gradient."""
        if any(own.needs):
            self.passes[id(own.call)] = _Pass(own.call, own.needs, incoming, own.by_row)
        own.by_row = None
        if is_first:  # and so the last of the backward pass
            self._report()

    def _call_hooks(self, is_backward: bool, *arguments: Any) -> None:
        for kind, hook in list(self.module._opacus_hooks.values()):
            if kind == is_backward:
                hook(self.module, *arguments)

    def _report(self) -> None:
        setattr(self.module, _SAMPLER, self._sample)
        try:
            self._call_hooks(True, None, (self.stand_in,))
        finally:
            delattr(self.module, _SAMPLER)
            self.passes.clear()

    def _sample(self, parameters: Sequence[Tensor], _: Tensor, scales: Tensor) -> list[Tensor | None]:
        """Opacus has multiplied the stand-in by what undoes the loss's mean."""
        if not len(scales):
            return [parameter.new_zeros(0, *parameter.shape) for parameter in parameters]
        found: dict[Tensor, Tensor] = {}
        for own in self.passes.values():
            weights = compress(own.call.weights, own.needs)
            for weight, gradient in zip(weights, self._by_sample(own, scales), strict=True):
                found[weight] = found[weight] + gradient if weight in found else gradient
        return [found.get(parameter) for parameter in parameters]

    def _by_sample(self, own: _Pass, scales: Tensor) -> Sequence[Tensor]:
        scale, rows = scales[0, 0], self.rows
        if own.by_row is None:
            rows = torch.arange(len(scales), device=scales.device) if rows is None else rows
            scaled = [None if gradient is None else gradient * scale for gradient in own.incoming]
            return rerun_by_row(own.call, scaled, own.needs, rows, self.module._activations or {})
        found = own.by_row if rows is None else [gradient.index_select(0, rows) for gradient in own.by_row]
        if scale != 1:
            found = [gradient.mul_(scale) for gradient in found]
        return [gradient.to(own.call.weights[0].dtype) for gradient in found]


class _Joining(torch.autograd.Function):
    """One node that all the results' gradients from outside pass through."""

    @staticmethod
    def forward(ctx: Any, *results: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(result.clone() for result in results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        return incoming
