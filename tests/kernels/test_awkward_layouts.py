"""Weights that are not contiguous, tiny layers over many rows, very wide inputs, and one step in 16 bits."""

import copy
import random

import pytest
import torch
from accuracy import assert_accurate, assert_same_bits
from namesakes import outcome
from problems import ALL_OPTIONS, DTYPES, Problem, dtype_name, each_cell_with
from torch.utils._python_dispatch import TorchDispatchMode

import fused_rnn
from fused_rnn import _native

PLANS = [
    {"row_teams": 1, "packed": False},
    {"unit_slices": 2, "packed": False},
    {"direction_teams": 2, "row_teams": 2, "unit_slices": 2, "packed": True, "chunk_steps": 2},
]


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=dtype_name)
@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_transposed_weights(plan, dtype):
    for problem in each_cell_with(
        ["transposed no_state", f"transposed {ALL_OPTIONS}"], steps=5, inputs=70, hidden=37
    ):
        assert_accurate(problem.using(dtype=dtype), plan=plan)


class Watch(TorchDispatchMode):
    """Calls go through the op."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


LAYOUTS = [
    torch.clone,
    lambda weight: weight.t().contiguous().t(),
    lambda weight: torch.cat([weight, weight + torch.nan], 1)[:, : weight.shape[1]],
    lambda weight: torch.cat([weight + torch.nan, weight]).t().contiguous().t()[len(weight) :],
]


@pytest.mark.parametrize("seed", range(12))
def test_each_matrix_may_lie_its_own_way(seed):
    draw = random.Random(seed)
    sizes = {"input_size": draw.choice([1, 21]), "hidden_size": 35, "proj_size": draw.choice([0, 1, 9])}
    layer = fused_rnn.LSTM(**sizes, num_layers=2, bidirectional=seed % 3 == 0, dtype=torch.float64)
    input, other = torch.randn(3, 4, layer.input_size).double(), copy.deepcopy(layer)
    weights = {name: draw.choice(LAYOUTS)(w) if w.dim() == 2 else w for name, w in layer.state_dict().items()}
    other.load_state_dict(weights, assign=True)
    wanted = outcome(layer, input)
    torch.testing.assert_close(outcome(other, input), wanted, rtol=1e-12, atol=1e-12)
    with Watch():
        torch.testing.assert_close(outcome(other, input), wanted, rtol=1e-12, atol=1e-12)


def test_a_transposed_weight_gets_a_gradient_that_autograd_need_not_copy():
    cell = fused_rnn.GRUCell(5, 6)
    cell.weight_hh = torch.nn.Parameter(cell.weight_hh.t().contiguous().t())
    weights = cell.weight_ih, cell.weight_hh
    gradients = torch.autograd.grad(cell(torch.randn(2, 5), torch.randn(2, 6)).sum(), weights)
    assert [gradient.stride() for gradient in gradients] == [weight.stride() for weight in weights]


TINY = [
    "no_state no_bias final_loss",
    "stacked bidirectional return_states batch_first transposed",
    "strided frozen dropout",
]


@pytest.mark.parametrize("instruction_set", ["avx512", "avx2", "portable"])
@pytest.mark.parametrize(
    ("batch", "inputs", "hidden", "plan"),
    [
        (70, 1, 1, {}),
        (37, 3, 18, {"row_teams": 2, "block_rows": 7, "chunk_steps": 4}),
        (21, 20, 5, {"direction_teams": 2, "chunk_steps": 1}),
    ],
    ids=str,
)
def test_vectors_across_the_batch(batch, inputs, hidden, plan, instruction_set):
    if instruction_set not in _native.instruction_sets():
        pytest.skip(f"needs {instruction_set}")
    for index, problem in enumerate(each_cell_with(TINY, steps=6, batch=batch, inputs=inputs, hidden=hidden)):
        dtype = DTYPES[index % 2 * (hidden > 1)]
        assert_accurate(
            problem.using(dtype=dtype), plan=plan | {"instruction_set": instruction_set, "across_batch": True}
        )


def test_the_planner_takes_tiny_layers_across_the_batch_unless_an_option_forbids_it():
    input = torch.zeros(4, 600, 2)
    assert "vectors: across" in fused_rnn.explain(fused_rnn.RNN(2, 2), input)
    assert "vectors: across" not in fused_rnn.explain(fused_rnn.RNN(2, 2, zoneout=0.1), input)
    for features in ("", "lengths", "reset", "zoneout", "recurrent_dropout", "recompute", "peephole"):
        assert_accurate(Problem("lstm", frozenset(features.split()), steps=4, batch=600, inputs=2, hidden=2))


@pytest.mark.parametrize("forward", [False, True])
def test_either_kind_of_backward_pass_reads_the_other_s_records(forward):
    layer, input = fused_rnn.LSTM(3, 5).double(), torch.randn(4, 20, 3).double().requires_grad_()
    leaves = [input, *layer.parameters()]
    with _native.force_plan(across_batch=forward):
        loss = layer(input)[0].sin().sum()
        wanted = torch.autograd.grad(loss, leaves, retain_graph=True)
    with _native.force_plan(across_batch=not forward):
        torch.testing.assert_close(torch.autograd.grad(loss, leaves), wanted, rtol=1e-12, atol=1e-12)


def test_across_the_batch_a_nan_stays_in_its_row():
    layer, input = fused_rnn.GRU(2, 3), torch.randn(4, 40, 2)
    with _native.force_plan(across_batch=True):
        wanted = layer(input)[0].detach()
        input[1, 17, 0], wanted[1:, 17] = torch.nan, torch.nan
        torch.testing.assert_close(layer(input)[0], wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("cell", "hidden"), [("rnn_tanh", 1), ("lstm", 2), ("gru", 7)])
def test_a_very_wide_input(cell, hidden):
    assert_accurate(Problem(cell, steps=9, batch=5, inputs=9001, hidden=hidden))
    assert_accurate(Problem(cell, frozenset(["bidirectional"]), 2, 9, 2100, hidden), plan={"chunk_steps": 1})


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=dtype_name)
@pytest.mark.parametrize("plan", [*PLANS, {"row_teams": 1, "block_rows": 2}], ids=str)
def test_one_step_in_16_bits_rounds_its_gradients_once(plan, dtype):
    layer = fused_rnn.LSTM(70, 37, 2, bidirectional=True, proj_size=20, dtype=dtype)
    input = torch.randn(1, 5, 70, dtype=dtype)
    with _native.force_plan(**plan):
        direct = outcome(layer, input)
        with Watch():  # the op gives float32, and autograd casts it
            assert_same_bits(direct, outcome(layer, input))
    for problem in each_cell_with(["", "transposed"], steps=1, inputs=300, hidden=70, dtype=dtype):
        assert_accurate(problem, plan=plan)
