"""A case as calls through the public modules: ours, torch.nn's, and the loops that users write."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

import fused_rnn
from bench import loops
from bench.cases import Case
from bench.timing import Call

Forward = Callable[[], Tensor]

# Variants that are arguments of the constructor
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "peephole": {"peephole": True},
    "layer_norm": {"layer_norm": True},
    "recurrent_dropout": {"recurrent_dropout": 0.25},
    "zoneout": {"zoneout": 0.1},
    "recompute": {"recompute": True},
    "reset_before": {"reset_after": False},
}
OPTIONS = ("reset", "lengths", "packed", "return_states", *_ARGUMENTS)
INTERFACES = ("functional", "batch_first", "channels_first", "packed", "autocast")
RANDOM_OPTIONS = ("recurrent_dropout", "zoneout")
_IN_THE_WEIGHTS = ("peephole", "layer_norm")  # the functions read these from the weights' names


def has_option(cell: str, option: str) -> bool:
    only = {"peephole": ["lstm"], "reset_before": ["gru"], "layer_norm": ["lstm", "gru"]}
    return cell in only.get(option, [cell])


class Workload:
    """One case's data, and our module and torch.nn's on equal weights. A call returns what is checked."""

    def __init__(self, case: Case, device: str) -> None:
        torch.manual_seed(0)
        self.case = case
        self.like = {"device": device, "dtype": case.torch_dtype}
        self.arguments = _ARGUMENTS.get(case.variant, {})
        self.layer = self._module(fused_rnn, self.arguments)
        if case.variant == "layer_norm":  # at a gain of 1 a long run is chaotic, and could not be checked
            nn.init.constant_(self.layer.ln_gain_hh_l0, 0.25)
        self.torch_layer = self._module(nn, {})
        self.torch_layer.load_state_dict(self.layer.state_dict(), strict=not self.arguments)

        if case.variant == "transposed":  # as Keras stores them
            for module in (self.layer, self.torch_layer):
                weights = {name: w.t().contiguous().t() for name, w in module.state_dict().items()}
                module.load_state_dict(weights, assign=True)

        self.lengths = torch.tensor(case.lengths)[torch.randperm(case.batch)]
        self.reset = torch.rand(case.steps, case.batch, device=device) < 0.02
        self.input = self._sequence(case.inputs)
        self.leaf = self.input.data if case.variant == "packed" else self.input
        self.leaf.requires_grad_(case.training)
        self.state = self._initial_state()
        self.gradient = self._output_gradient() if case.training else None

    def ours(self) -> Call:
        if self.case.mode == "stream":
            stream = fused_rnn.Stream(self.layer, self.case.batch)
            frames = self.input.squeeze(0).numpy()
            return lambda: stream(frames)
        if self.case.variant == "functional":
            function = getattr(fused_rnn.functional, self.case.cell)
            weights = dict(self.layer.named_parameters())
            return self._call(self.layer, lambda: function(self.input, weights, self.state)[0])
        keywords = {
            "reset": {"reset": self.reset},
            "lengths": {"lengths": self.lengths.to(self.like["device"])},
            "return_states": {"return_states": True},
        }.get(self.case.variant, {})
        return self._call(self.layer, self._forward(self.layer, **keywords))

    def torch_nn(self) -> Call:
        """The torch.nn layer, or for an option that it lacks, what its users write."""
        layer, x, variant = self.torch_layer, self.input, self.case.variant
        if variant == "reset":
            return self._call(layer, lambda: loops.with_resets(layer, x, self.reset))
        if variant == "lengths":
            return self._call(layer, lambda: loops.with_lengths(layer, x, self.lengths))
        if variant == "recompute":
            return self._call(layer, lambda: loops.with_checkpoint(layer, x))
        if variant in ("return_states", *RANDOM_OPTIONS):
            cell = loops.cell_of(layer).train(self.case.training)
            return self._call(layer, lambda: loops.cell_states(cell, x, **self.arguments)[0])
        return self.reference() if self.arguments else self._call(layer, self._forward(layer))

    def reference(self) -> Call:
        """The equations as a loop of PyTorch operations."""
        function = getattr(fused_rnn.reference, self.case.cell)
        weights = dict(self.layer.named_parameters())
        keywords = {name: value for name, value in self.arguments.items() if name not in _IN_THE_WEIGHTS}
        keywords["training"] = self.case.training
        return self._call(self.layer, lambda: function(self.input, weights, self.state, **keywords)[0])

    def _module(self, package: Any, arguments: dict[str, Any]) -> nn.Module:
        case, name = self.case, self.case.cell.upper()
        if case.mode == "cell":
            name += "Cell"
        else:
            arguments = {"num_layers": case.layers, "bidirectional": case.directions == 2, **arguments}
            arguments["batch_first"] = case.variant == "batch_first"
        return getattr(package, name)(case.inputs, case.hidden, **arguments, **self.like).train(case.training)

    def _sequence(self, width: int) -> Any:
        values = torch.randn(self.case.steps, self.case.batch, width, **self.like)
        if self.case.variant == "packed":
            return pack_padded_sequence(values, self.lengths, enforce_sorted=False)
        if self.case.variant == "batch_first":
            return values.transpose(0, 1).contiguous()
        if self.case.variant == "channels_first":  # as a convolution leaves it
            return values.permute(1, 2, 0).contiguous().permute(2, 0, 1)
        return values[0] if self.case.mode == "cell" else values

    def _initial_state(self) -> loops.State | None:
        """A lone step gets a state, as it does in use: without one, half of its work could be skipped."""
        case = self.case
        if case.steps > 1 or case.mode == "stream":
            return None
        stack = () if case.mode == "cell" else (case.layers * case.directions,)
        count = 2 if case.cell == "lstm" else 1
        return loops.whole([torch.randn(*stack, case.batch, case.hidden, **self.like) for _ in range(count)])

    def _output_gradient(self) -> Tensor:
        gradient = self._sequence(self.case.directions * self.case.hidden).data
        if self.case.variant == "denormal":
            gradient[:-1] *= 1e-39
        return gradient

    def _forward(self, module: nn.Module, **keywords: Any) -> Forward:
        x, state = self.input, self.state
        if self.case.variant == "packed":
            return lambda: module(x, state)[0].data
        if self.case.mode == "cell" and self.case.cell != "lstm":
            return lambda: module(x, state)
        return lambda: module(x, state, **keywords)[0]

    def _call(self, module: nn.Module, forward: Forward) -> Call:
        if not self.case.training:
            return forward
        leaves = [self.leaf, *module.parameters()]

        def train() -> tuple[Tensor, ...]:
            output = forward()
            return output, *torch.autograd.grad(output, leaves, self.gradient)

        return train
