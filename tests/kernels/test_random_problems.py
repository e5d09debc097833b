"""Random combinations of options, shapes, strides and plans. `--hypothesis-profile thorough` draws more."""

import torch
from accuracy import IllConditioned, assert_accurate
from by_row import summed_by_row
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from problems import CELLS, DTYPES, FEATURES, Problem, possible

from fused_rnn import _native


@st.composite
def problems(draw, dtypes):
    cell = draw(st.sampled_from(["lstm", *CELLS]))  # twice, since it has the most options
    features = possible(cell, [feature for feature in FEATURES if draw(st.integers(0, 3)) == 3])
    dtype, seed = draw(st.sampled_from(dtypes)), draw(st.integers(0, 999))
    # Over a few units a norm magnifies rounding without bound, and float32's error is the luck of the order
    # of one sum. test_odd_sizes has those for float32.
    hidden = draw(st.integers(8 if "layer_norm" in features or dtype == torch.float32 else 1, 70))
    steps, batch, inputs = (draw(st.integers(1, most)) for most in (19, 15, 40))
    return Problem(cell, features, steps, batch, inputs, hidden, dtype, seed)


plans = st.fixed_dictionaries(
    {
        "instruction_set": st.sampled_from(_native.instruction_sets()),
        "direction_teams": st.integers(1, 2),
        "row_teams": st.integers(1, 3),
        "unit_slices": st.integers(1, 3),
        "packed": st.booleans(),
        "chunk_steps": st.sampled_from([1, 2, 4, 8, 16]),
        "block_rows": st.integers(1, 16),
    }
)


def check(problem, **how):
    """In 16 bits, a few draws have a tiny tensor whose sum cancels. Those are checked, but do not count."""
    try:
        assert_accurate(problem, **how)
    except IllConditioned:
        reject()


@given(problem=problems(DTYPES))
def test_random_problems(problem, device):
    check(problem, device=device)


@given(problem=problems([torch.float64, torch.float32, torch.bfloat16]), plan=plans)
def test_random_problems_on_random_cpu_plans(problem, plan):
    check(problem, plan=plan)


@settings(max_examples=settings().max_examples // 3)
@given(problem=problems([torch.float64, *DTYPES]), plan=plans)
def test_random_problems_with_gradients_by_row(problem, plan):
    with summed_by_row():
        check(problem, plan=plan)
