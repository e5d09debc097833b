import pytest
import torch
from namesakes import assert_identical, build, each_class, example, floats, outcome, pair, random_state
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_map

import fused_rnn
from fused_rnn import _modes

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
    assert _modes.allows_tf32() is allowed
