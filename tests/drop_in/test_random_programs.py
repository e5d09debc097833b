"""Random layouts, tensors and hooks give torch.nn's result, or an error that names the cause.

tools/sanitize.sh runs this under AddressSanitizer.
"""

from contextlib import nullcontext, suppress
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from namesakes import CELLS, INPUTS, LAYERS, OpLog, assert_same, build, floats, loss_of, random_state
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import fused_rnn


class Tagged(torch.Tensor):
    pass


def made_in_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.clone()


def reversed_axes(tensor):
    axes = list(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


# Each makes a new tensor of the same shape and, but for the last two, the same values.
FORMS = {
    "plain": torch.clone,
    "reversed axes": reversed_axes,
    "every other element": lambda t: torch.stack([t, t], -1)[..., 1],
    "the end of its storage": lambda t: torch.stack([t, t])[1],
    "negated lazily": lambda t: torch.complex(t, -t).conj().imag,
    "NumPy's": lambda t: torch.from_numpy(t.numpy().copy()),
    "shared": lambda t: t.clone().share_memory_(),
    "subclass": lambda t: t.clone().as_subclass(Tagged),
    "inference": made_in_inference_mode,
    "expanded": lambda t: t[:1].clone().expand_as(t),
    "zero tensor": lambda t: torch._efficientzerotensor(2, *t.shape, dtype=t.dtype)[1],
}
WEIGHT_FORMS = [
    "plain",
    "reversed axes",
    "every other element",
    "the end of its storage",
    "NumPy's",
    "shared",
]
CONTEXTS = {
    "none": nullcontext,
    "offloaded": save_on_cpu,
    "mode": OpLog,
    "re-laid out": partial(saved_tensors_hooks, reversed_axes, FORMS["every other element"]),
    "cast": partial(saved_tensors_hooks, lambda t: (t.cdouble(), t.dtype), lambda p: p[0].real.to(p[1])),
}
forms = st.sampled_from(list(FORMS))


@st.composite
def modules(draw):
    name = draw(st.sampled_from(LAYERS + CELLS))
    options = {"bias": draw(st.booleans()), "dtype": draw(st.sampled_from([torch.float32, torch.float64]))}
    if name in LAYERS:
        options |= {option: draw(st.booleans()) for option in ("batch_first", "bidirectional")}
        options["num_layers"] = draw(st.integers(1, 3))
    if name == "LSTM":
        options["proj_size"] = draw(st.sampled_from([0, 2]))
    ours, theirs = build(fused_rnn, name, **options), build(nn, name, **options)
    if name in LAYERS:
        ours.recompute = draw(st.booleans())
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        own.data = FORMS[draw(st.sampled_from(["plain"] * 10 + WEIGHT_FORMS))](own.data)
        own.requires_grad = other.requires_grad = draw(st.integers(0, 5)) > 0
    return ours, theirs


def draw_input(draw, module):
    """The tensor, and what makes the module's input of it."""
    axes = [draw(st.integers(1, 10)) for _ in range(draw(st.integers(0, 1)) + isinstance(module, nn.RNNBase))]
    input = torch.randn(*axes, INPUTS, dtype=next(module.parameters()).dtype)
    if len(axes) < 2 or draw(st.booleans()):
        return input, lambda tensor: tensor
    steps, batch = reversed(axes) if module.batch_first else axes
    lengths = draw(st.lists(st.integers(1, steps), min_size=batch, max_size=batch))
    packed = pack_padded_sequence(input, lengths, module.batch_first, enforce_sorted=False)
    return packed.data, lambda tensor: packed._replace(data=tensor)


def ordinary(tensor):
    return torch.tensor(tensor.tolist(), dtype=tensor.dtype) if not tensor._is_zerotensor() else zeros(tensor)


def zeros(like):
    return torch.zeros(like.shape, dtype=like.dtype)


@settings(max_examples=settings().max_examples * 4)
@given(modules(), st.data())
def test_results_and_gradients_are_torch_nn_s(pair, data):
    draw, (ours, theirs) = data.draw, pair
    input, wrap = draw_input(draw, theirs)
    state = random_state(theirs, wrap(input)) if draw(st.booleans()) else None
    odd = tree_map(lambda t: t if t is None else FORMS[draw(forms)](t), (input, state))
    plain = tree_map(lambda t: t if t is None else ordinary(t), odd)
    for own, other in zip(floats(odd), floats(plain), strict=True):
        own.requires_grad = other.requires_grad = not own.is_inference() and draw(st.booleans())
    incoming = [FORMS[draw(forms)](torch.randn_like(part)) for part in floats(theirs(wrap(input), state))]
    create_graph = draw(st.integers(0, 4)) == 0

    def run(module, call, arguments, incoming, edit=lambda: None):
        results = floats(call(wrap(arguments[0]), arguments[1]))
        edit()
        leaves = [leaf for leaf in [*floats(arguments), *module.parameters()] if leaf.requires_grad]
        used = [(result, d) for result, d in zip(results, incoming, strict=True) if result.requires_grad]
        gradients = []
        if used:
            outputs, given = zip(*used, strict=True)
            gradients = torch.autograd.grad(outputs, leaves, given, create_graph=create_graph)
        return [ordinary(tensor) for tensor in (*results, *gradients)]

    def refill():
        for tensor in floats(odd) if is_edited else ():
            with suppress(RuntimeError):  # some forms cannot be written to
                tensor.detach().fill_(9)

    context = draw(st.sampled_from([*CONTEXTS, "checkpoint"]))
    is_checkpointed = context == "checkpoint" and not any(t.is_inference() for t in floats(odd))
    is_edited = context == "none" and draw(st.booleans())
    expected = run(theirs, theirs, plain, list(map(ordinary, incoming)))
    call = partial(checkpoint, ours, use_reentrant=False) if is_checkpointed else ours
    try:
        with CONTEXTS.get(context, nullcontext)():
            actual = run(ours, call, odd, incoming, refill)
    except RuntimeError as error:
        assert is_edited and "modified by an inplace operation" in str(error)
    else:
        assert_same(actual, expected)


@given(modules(), st.data())
def test_a_shrunken_storage_is_named(pair, data):
    draw, (module, theirs) = data.draw, pair
    input, wrap = draw_input(draw, theirs)
    state = random_state(theirs, wrap(input))
    shrinkable = st.sampled_from(list(FORMS)[:4])
    input, state = tree_map(lambda t: FORMS[draw(shrinkable)](t), (input, state))
    owners = [t for t in (input, *floats(state), *module.parameters()) if t.untyped_storage().resizable()]
    storage = draw(st.sampled_from([t for t in owners if not t.is_shared()])).untyped_storage()
    storage.resize_(draw(st.integers(0, storage.nbytes() - 1)))
    mode = draw(st.sampled_from([torch.no_grad, torch.enable_grad, partial(torch.autocast, "cpu"), OpLog]))
    with mode(), pytest.raises(RuntimeError, match="storage"):
        loss_of(module(wrap(input), state))
