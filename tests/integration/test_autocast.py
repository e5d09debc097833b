import copy

import pytest
import torch
from namesakes import assert_identical, build, each_class, example, floats, outcome, pair, random_state
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_map

import fused_rnn
from fused_rnn import _native
from fused_rnn._ops.dtypes import allows_tf32

each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def assert_within_rounding(actual, expected, dtype):
    """Input, weights, h and the results are each rounded once."""
    for ours, theirs in zip(floats(actual), floats(expected), strict=True):
        assert (ours - theirs).norm() <= 4 * torch.finfo(dtype).eps * theirs.norm()


@each_class
@each_half
def test_half_results_and_float32_gradients(name, dtype, device):
    ours, theirs = pair(name, device=device)
    input = example(name, device=device, requires_grad=True)
    state = tree_map(torch.Tensor.requires_grad_, random_state(theirs, input))
    with torch.autocast(device, dtype):
        results, gradients = outcome(ours, input, state)
        with torch.no_grad():
            assert_identical(floats(ours(input, state)), results)
    assert {result.dtype for result in results} == {dtype}
    assert {gradient.dtype for gradient in gradients} == {torch.float32}
    assert not torch.equal(gradients[-1], gradients[-1].to(dtype).float())  # never rounded on the way
    assert_within_rounding((results, gradients), outcome(theirs, input, state), dtype)


@each_half
def test_half_input_and_carried_state_with_packing_and_dropout(dtype, device):
    ours, theirs = pair("LSTM", num_layers=2, dropout=1e-9, device=device)
    input = pack_padded_sequence(example("LSTM", device=device), [2, 6, 1, 3], enforce_sorted=False)
    with torch.autocast(device, dtype):
        actual = ours(input.to(dtype), ours(input)[1])
    assert_within_rounding(actual, theirs(input, theirs(input)[1]), dtype)


@pytest.mark.parametrize("plan", [{}, {"packed": False}, {"packed": True, "unit_slices": 2}], ids=str)
@pytest.mark.parametrize("sizes", [(1, 1, 7, 37), (1, 9, 70, 64), (11, 5, 33, 49)], ids=str)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {"proj_size": 21, "peephole": True, "layer_norm": True, "recompute": True}),
        ("GRU", {"reset_after": False, "num_layers": 2, "bidirectional": True}),
        ("RNN", {"bias": False}),
    ],
)
def test_the_same_bits_as_with_weights_cast_beforehand(name, options, sizes, plan):
    """Where they can, the kernels round float32 weights as they read them."""
    layer, input = getattr(fused_rnn, name)(*sizes[2:], **options), torch.randn(sizes[:3], requires_grad=True)
    for parameter in layer.parameters():
        parameter.data.add_(torch.rand_like(parameter) / 50)  # the gains too must need rounding
    cast = copy.deepcopy(layer).bfloat16()
    state = tree_map(torch.Tensor.bfloat16, random_state(layer, input))
    with _native.force_plan(**plan):
        expected, (d_input, *d_weights) = outcome(cast, input, call=lambda x: cast(x.bfloat16(), state))
        with torch.autocast("cpu", torch.bfloat16):
            actual, gradients = outcome(layer, input, state)
    assert_identical(actual, expected)
    assert_identical([gradients[0], *map(torch.Tensor.bfloat16, gradients[1:])], [d_input, *d_weights])


def test_float64_is_left_alone():
    layer, input = build(fused_rnn, "GRU").double(), example("GRU").double()
    with torch.autocast("cpu", torch.bfloat16):
        actual = layer(input)
    assert_identical(actual, layer(input))


def test_unfused_paths_follow_autocast():
    layer, input = build(fused_rnn, "GRU"), example("GRU", requires_grad=True)

    def unfused():
        mapped = torch.vmap(layer)(input[None])[0]
        (slope,) = torch.autograd.grad(layer(input)[0].sum(), input, create_graph=True)
        return mapped, torch.autograd.grad(slope.square().sum(), layer.weight_hh_l0)[0]

    with torch.autocast("cpu", torch.bfloat16):
        actual = unfused()
    assert [part.dtype for part in actual] == [torch.bfloat16, torch.float32]
    assert_within_rounding(actual, unfused(), torch.bfloat16)


@pytest.mark.parametrize(("precision", "allowed"), [("tf32", True), ("ieee", False), ("none", False)])
def test_tf32_follows_cudnn_s_switch_for_rnns(set_precision, precision, allowed):
    set_precision(torch.backends.cudnn.rnn, precision)
    assert allows_tf32() is allowed
