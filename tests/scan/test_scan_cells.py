"""Cells that must run fused, against the plain loop."""

import copy

import pytest
import torch
from own_cells import CELLS, assert_scans_as_the_loop, fused, loop, problem, with_gradients
from torch.utils._pytree import tree_leaves, tree_map

from fused_rnn import _native, block_linear, cells

each_cell = pytest.mark.parametrize("name", CELLS)


@each_cell
@pytest.mark.parametrize("sizes", [(7, 3, 4, 6), (1, 1, 1, 2), (19, 11, 33, 40)], ids=str)
def test_values_and_gradients(name, sizes, device):
    cell, input, state = problem(name, *sizes, device=device)
    assert_scans_as_the_loop(cell, input, state)
    with torch.inference_mode():
        torch.testing.assert_close(fused(cell, input, state), loop(cell, input, state))


@each_cell
def test_second_and_third_derivatives(name, device):
    assert_scans_as_the_loop(*problem(name, 4, device=device), order=3 if name in ("GRU", "CoRNN") else 2)


@each_cell
@pytest.mark.parametrize("wanted", range(3))
def test_only_some_gradients(name, wanted):
    cell, input, state = problem(name)
    for index, leaf in enumerate([input, *tree_leaves(state), *cell.parameters()]):
        leaf.requires_grad = index % 3 == wanted
    assert_scans_as_the_loop(cell, input, state)


@pytest.mark.parametrize("name", ["LSTM", "NormLSTM", "Deep", "SLSTM"])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("given", ["", "lengths", "reset", "mask", "lengths reset mask batch_first"])
def test_sequence_options(name, reverse, given, device):
    cell, input, state = problem(name, 6, 4, device=device)
    options = {"lengths": [6, 0, 3, 5], "reset": torch.rand(6, 4) < 0.3, "mask": torch.rand(6, 4) < 0.7}
    options = {key: value for key, value in (options | {"batch_first": True}).items() if key in given}
    input = (
        input.detach().masked_fill(~options["mask"][..., None].to(device), torch.nan)
        if "mask" in given
        else input
    )
    if "batch_first" in given:
        input, options["reset"], options["mask"] = (
            input.transpose(0, 1),
            options["reset"].t(),
            options["mask"].t(),
        )
    options = tree_map(lambda value: value.to(device) if isinstance(value, torch.Tensor) else value, options)
    assert_scans_as_the_loop(cell, input.requires_grad_(), state, reverse=reverse, **options)


PLANS = {
    "rows": {"row_teams": 2, "block_rows": 4, "packed": True},
    "units": {"unit_slices": 2, "packed": False, "chunk_steps": 2},
    "both": {"row_teams": 2, "unit_slices": 3, "packed": True, "chunk_steps": 8},
}


@pytest.mark.parametrize("name", ["NormLSTM", "MGU", "Deep", "SLSTM"])
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_every_plan(name, plan, instruction_set):
    with _native.force_plan(instruction_set, **PLANS[plan]):
        assert_scans_as_the_loop(*problem(name, 11, 13, 5, 51, torch.float32), reverse=True)


@pytest.mark.parametrize("name", ["NormLSTM", "Deep"])
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("lengths", [[9, 0, 3, 9, 1, 5, 3], [8, 8, 5, 4, 2, 0, 0], [0] * 7], ids=str)
@pytest.mark.parametrize("reverse", [False, True])
def test_every_plan_leaves_out_padding(name, plan, lengths, reverse):
    cell, input, state = problem(name, 9, 7, 3, 35)
    scale = torch.rand(7, 3, dtype=torch.float64, requires_grad=True)  # its rows must move with the others

    def scaled(x, state):
        return cell(x * scale, state)

    with _native.force_plan(**PLANS[plan]):
        options = {"lengths": lengths, "reverse": reverse, "order": 2 if name == "NormLSTM" else 1}
        assert_scans_as_the_loop(scaled, input, state, scale, *cell.parameters(), **options)


def test_wider_than_a_register():
    assert_scans_as_the_loop(*problem("NormLSTM", 3, 2, 5, 530))


def relative_errors(results, exact):
    pairs = zip(tree_leaves(results), tree_leaves(exact), strict=True)
    return [((value.double() - truth).norm() / truth.norm()).item() for value, truth in pairs]


@pytest.mark.parametrize("name", ["LSTM", "TextbookGRU", "CoRNN"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_dtypes(name, dtype, device):
    cell, input, state = problem(name, 12, 5, 8, 16, dtype, device)
    wide = tree_map(lambda t: t.detach().double().requires_grad_(), (input, state))
    results = with_gradients(fused, cell, input, state)
    assert {part.dtype for part in tree_leaves(results)} == {dtype}
    errors = relative_errors(results, with_gradients(loop, copy.deepcopy(cell).double(), *wide))
    assert max(errors) < (16 if dtype == torch.float32 else 4) * torch.finfo(dtype).eps


@pytest.mark.parametrize("name", ["LSTM", "MGU", "LiGRUCell"])
def test_autocast(name, device):
    cell, input, state = problem(name, dtype=torch.float32, device=device)
    with torch.autocast(device, torch.bfloat16):
        results, expected = (with_gradients(run, cell, input, state) for run in (fused, loop))
    assert [part.dtype for part in tree_leaves(results)] == [part.dtype for part in tree_leaves(expected)]
    assert max(relative_errors(results, with_gradients(loop, cell, input, state))) < 0.02


def test_block_linear_is_the_block_diagonal_product():
    input, weight = torch.randn(5, 3 * 4), torch.randn(3, 2, 4)
    torch.testing.assert_close(
        block_linear(input, weight), (input @ torch.block_diag(*weight).T).view(5, 3, 2)
    )
    with pytest.raises(ValueError, match=r"got \(5, 11\) and \(3, 2, 4\)"):
        block_linear(input[:, 1:], weight)


def test_the_slstm_s_stabiliser_changes_nothing():
    """The paper's equations without it, which overflow only for large inputs."""
    cell, input = cells.SLSTMCell(3, 8, heads=2).double(), torch.randn(9, 4, 3, dtype=torch.float64)
    recurrent = torch.cat([torch.block_diag(*gate) for gate in cell.weight_hh.chunk(4, 1)])
    h = c = n = zeros = torch.zeros(4, 8, dtype=torch.float64)
    for x in input:
        i, f, z, o = (x @ cell.weight_ih.T + h @ recurrent.T + cell.bias).chunk(4, 1)
        c, n = f.sigmoid() * c + i.exp() * z.tanh(), f.sigmoid() * n + i.exp()
        h = o.sigmoid() * c / n
    torch.testing.assert_close(fused(cell, input, (zeros,) * 4)[1][0], h)
    assert all(
        t.isfinite().all() for t in tree_leaves(with_gradients(fused, cell, 1e4 * input, (zeros,) * 4))
    )


@pytest.mark.parametrize("kind", [cells.SLSTMCell, cells.LiGRUCell, cells.IndRNNCell])
def test_a_cell_without_an_input_matrix(kind):
    whole, bare, input = kind(3, 4), kind(None, 4), torch.randn(5, 2, 3)
    bare.load_state_dict(whole.state_dict(), strict=False)
    state = whole(input[0])
    torch.testing.assert_close(fused(bare, input @ whole.weight_ih.T, state), fused(whole, input, state))
    with pytest.raises(ValueError, match="takes input of shape"):
        fused(bare, input, state)
