"""Private training with Opacus, which is never imported here.

Opacus hooks a module's first argument and first result, and that misses a layer's states. So a module keeps
Opacus's two hooks to itself, calls them with a stand-in that only has the batch's size, and answers their
question for the per-sample gradients.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.hooks import RemovableHandle

from .._ops import axes
from .._ops.call import Call, Engine
from .._ops.per_sample import per_sample_gradients

_SAMPLER = "ft_compute_sample_grad"  # what Opacus calls for a class that it does not know


class KeepsOpacusHooks(nn.Module):
    _opacus_hooks: Any = None  # else by their handles' numbers: whether it is for backward, and the hook

    def register_forward_hook(self, hook: Any, **options: Any) -> RemovableHandle:
        return self._keep(hook, False) or super().register_forward_hook(hook, **options)

    def register_full_backward_hook(self, hook: Any, prepend: bool = False) -> RemovableHandle:
        return self._keep(hook, True) or super().register_full_backward_hook(hook, prepend)

    def _keep(self, hook: Any, is_backward: bool) -> RemovableHandle | None:
        owner = type(getattr(getattr(hook, "func", hook), "__self__", None))
        if not any(base.__module__.startswith("opacus.grad_sample.") for base in owner.__mro__):
            return None
        self._opacus_hooks = self._opacus_hooks or OrderedDict()
        handle = RemovableHandle(self._opacus_hooks)
        self._opacus_hooks[handle.id] = is_backward, hook
        return handle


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
        self.passes: list[tuple[Call, Sequence[Tensor | None]]] = []  # each with its results' gradients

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

        def note(incoming: Sequence[Tensor | None]) -> None:
            self.passes.append((call, incoming))
            if is_first:  # and so the last of the backward pass
                self._report()

        return _Noting.apply(note, *results)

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
        rows = torch.arange(len(scales), device=scales.device) if self.rows is None else self.rows
        found: dict[Tensor, Tensor] = {}
        for call, incoming in self.passes:
            scaled = [None if gradient is None else gradient * scales[0, 0] for gradient in incoming]
            for weight, gradient in per_sample_gradients(call, scaled, rows, self.module._activations or {}):
                found[weight] = found[weight] + gradient if weight in found else gradient
        return [found.get(parameter) for parameter in parameters]


class _Noting(torch.autograd.Function):
    """Shows the gradients that reach the results from outside."""

    @staticmethod
    def forward(ctx: Any, note: Callable[..., None], *results: Tensor) -> tuple[Tensor, ...]:
        ctx.note = note
        ctx.set_materialize_grads(False)
        return tuple(result.clone() for result in results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        ctx.note(incoming)
        return None, *incoming
