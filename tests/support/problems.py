"""A layer, its data and its options as one value, run by our module, the reference or torch.nn."""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_leaves

import fused_rnn

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
CELLS = {
    "lstm": ("LSTM", {}),
    "gru": ("GRU", {}),
    "gru_reset_before": ("GRU", {"reset_after": False}),
    "rnn_tanh": ("RNN", {}),
    "rnn_relu": ("RNN", {"nonlinearity": "relu"}),
}

_ARGUMENTS = {
    "stacked": {"num_layers": 2},
    "dropout": {"num_layers": 3, "dropout": 0.25},
    "bidirectional": {"bidirectional": True},
    "no_bias": {"bias": False},
    "batch_first": {"batch_first": True},
    "peephole": {"peephole": True},
    "layer_norm": {"layer_norm": True},
    "recurrent_dropout": {"recurrent_dropout": 0.25},
    "zoneout": {"zoneout": 0.3},
    "recompute": {"recompute": True},
}
_PADDED_ONLY = {"lengths", "mask", "reset", "return_states"}
_BEYOND_TORCH = {"peephole", "layer_norm", "recurrent_dropout", "zoneout", "recompute", *_PADDED_ONLY}
FEATURES = [
    *_ARGUMENTS,
    *sorted(_PADDED_ONLY),
    "projection",
    "packed",
    "no_state",
    "eval",
    "strided",  # the input, state, weights and incoming gradients have gaps and transposed axes
    "transposed",  # the weights' columns are contiguous
    "final_loss",  # only the final state reaches the loss
    "frozen",  # only every other leaf needs a gradient
]
ALL_OPTIONS = (
    "stacked bidirectional lengths reset zoneout recurrent_dropout projection peephole layer_norm recompute"
)


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def possible(cell, features):
    """Those of the features that this cell has and that combine."""
    features = set(features)
    if cell != "lstm":
        features -= {"projection", "peephole"}
    if cell not in ("lstm", "gru"):
        features -= {"layer_norm"}
    return frozenset(features - _PADDED_ONLY if "packed" in features else features)


def each_cell_with(feature_sets, **sizes):
    """Problems for every cell and every space-separated set of features, as far as the cell has them."""
    pairs = itertools.product(CELLS, feature_sets)
    return list(dict.fromkeys(Problem(cell, possible(cell, text.split()), **sizes) for cell, text in pairs))


@dataclass(frozen=True)
class Problem:
    cell: str
    features: frozenset = frozenset()
    steps: int = 11
    batch: int = 5
    inputs: int = 7
    hidden: int = 19
    dtype: torch.dtype = torch.float32
    seed: int = 0

    def __str__(self):
        sizes = f"T{self.steps}-B{self.batch}-I{self.inputs}-H{self.hidden}"
        return "-".join([self.cell, *sorted(self.features), sizes])

    def __contains__(self, feature):
        return feature in self.features

    def adding(self, *features):
        return replace(self, features=self.features | set(features))

    def using(self, **fields):
        return replace(self, **fields)

    @property
    def torch_has_it(self):
        return self.cell != "gru_reset_before" and not self.features & _BEYOND_TORCH

    @property
    def arguments(self):
        arguments = dict(CELLS[self.cell][1])
        for feature in _ARGUMENTS:
            arguments |= _ARGUMENTS[feature] if feature in self else {}
        if "projection" in self and self.hidden > 1:
            arguments["proj_size"] = max(1, 2 * self.hidden // 3)
        return arguments

    def module(self, package=fused_rnn):
        layer = getattr(package, CELLS[self.cell][0])(self.inputs, self.hidden, **self.arguments)
        return layer.train("eval" not in self)


def conditioned(name, weight):
    """A fresh module's weight, changed so that the layer does not magnify rounding errors."""
    if name.startswith("ln_"):
        weight = weight + 0.2 * torch.randn_like(weight)
    if name.startswith(("ln_gain_hh", "ln_gain_c")):  # at a gain of 1 the recurrence is chaotic
        return 0.3 * weight
    if name.startswith("weight_ih"):  # a wide input would saturate a narrow layer
        return weight / weight.norm(dim=1, keepdim=True).clamp(min=1)
    return weight


def clear_of_the_kink(name, value):
    """For relu in 16 bits, where rounding would flip slopes: all the terms of a unit get one sign."""
    value = value.abs()
    if name.startswith("weight"):
        value *= 0.9 / value.sum(1, keepdim=True)  # so that the state stays bounded
    if name.startswith(("weight", "bias")):
        value[1::3] *= -1  # these units are off
    return value


class Trial:
    """A problem's data. Values are rounded to the problem's dtype, whatever `dtype` then holds them."""

    def __init__(self, problem, device="cpu", dtype=None):
        self.problem, self.device, self.dtype = problem, device, dtype or problem.dtype
        torch.manual_seed(problem.seed)
        self.layer = layer = problem.module()
        steps, batch = problem.steps, problem.batch
        leading = (batch, steps) if layer.batch_first else (steps, batch)

        values = {name: conditioned(name, value.detach()) for name, value in layer.named_parameters()}
        self.weight_names = list(values)
        values["input"] = torch.randn(*leading, problem.inputs)
        if "no_state" not in problem:
            stack = layer.num_layers * (1 + layer.bidirectional)
            values["h0"] = torch.randn(stack, batch, layer.proj_size or problem.hidden)
            if problem.cell == "lstm":
                values["c0"] = torch.randn(stack, batch, problem.hidden)
        if problem.cell == "rnn_relu" and problem.dtype.itemsize == 2:
            values = {name: clear_of_the_kink(name, value) for name, value in values.items()}
        if "transposed" in problem:
            values |= {name: values[name].t().contiguous().t() for name in self.weight_names}
        self.leaves = {
            name: self.place(value).requires_grad_("frozen" not in problem or (index + problem.seed) % 2 == 0)
            for index, (name, value) in enumerate(values.items())
        }

        self.lengths = torch.randint(int("packed" in problem), steps + 1, (batch,))
        given = {"lengths": self.lengths.to(device), "reset": (torch.rand(leading) < 0.2).to(device)}
        if "mask" in problem:  # rows from nearly empty to nearly full
            live = torch.rand(steps, batch) < torch.rand(batch)
            given["mask"] = (live.t() if layer.batch_first else live).to(device)
        self.keywords = {name: given.get(name, True) for name in _PADDED_ONLY if name in problem}

    def place(self, value):
        value = value.to(self.problem.dtype).to(self.device, self.dtype)
        if "strided" not in self.problem:
            return value
        axes = list(reversed(range(value.dim())))
        gaps = value.new_full((*reversed(value.shape), 2), torch.nan)
        return gaps[..., 1].permute(axes).copy_(value)

    def forward(self, implementation="ours", leaves=None):
        """The results by name."""
        leaves = leaves or self.leaves
        weights = {name: leaves[name] for name in self.weight_names}
        input = leaves["input"]
        if "packed" in self.problem:
            input = pack_padded_sequence(input, self.lengths, self.layer.batch_first, enforce_sorted=False)
        state = (leaves["h0"], leaves["c0"]) if "c0" in leaves else leaves.get("h0")
        layer = self.problem.module(nn) if implementation == "torch" else self.layer
        torch.manual_seed(self.problem.seed)  # for the masks
        if implementation == "reference":
            function = getattr(fused_rnn.reference, CELLS[self.problem.cell][0].lower())
            output, final, *states = function(input, weights, state, **self._options(), **self.keywords)
        else:
            output, final, *states = torch.func.functional_call(layer, weights, (input, state), self.keywords)
        results = {"output": output.data if isinstance(output, PackedSequence) else output}
        results |= zip(("h_n", "c_n"), tree_leaves(final), strict=False)
        return results | dict(zip(("h_states", "c_states"), tree_leaves(states), strict=False))

    def run(self, implementation="ours"):
        """The results, and the gradients of a random linear function of them."""
        results = self.forward(implementation)
        used = [v for name, v in results.items() if "final_loss" not in self.problem or name.endswith("_n")]
        generator = torch.Generator().manual_seed(self.problem.seed)
        incoming = [self.place(torch.randn(value.shape, generator=generator)) for value in used]
        leaves = {name: leaf for name, leaf in self.leaves.items() if leaf.requires_grad}
        gradients = torch.autograd.grad(used, list(leaves.values()), incoming, materialize_grads=True)
        results |= zip((f"d_{name}" for name in leaves), gradients, strict=True)
        return {name: value.detach() for name, value in results.items()}

    def _options(self):
        in_the_weights = ("num_layers", "bidirectional", "bias", "proj_size", "peephole", "layer_norm")
        options = {
            name: value for name, value in self.problem.arguments.items() if name not in in_the_weights
        }
        return options | {"training": self.layer.training}
