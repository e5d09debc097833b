"""The accuracy helper can fail: faults are planted in the kernels' results, and it must name each one."""

import pytest
import torch
from accuracy import (
    LARGEST_SHARE,
    IllConditioned,
    allowances,
    assert_accurate,
    assert_near_exact,
    exact_results,
)
from problems import ALL_OPTIONS, DTYPES, Problem, Trial, dtype_name, each_cell_with

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
# The problems of test_cpu_plans.py that magnify rounding most, and those whose gradients fade
HARDEST = each_cell_with([ALL_OPTIONS], steps=19, batch=9, hidden=53) + each_cell_with(["final_loss"])


@pytest.fixture
def plant(monkeypatch):
    """Puts other tensors in the place of some of the kernels' results."""
    run = Trial.run

    def plant(**faults):
        monkeypatch.setattr(
            Trial, "run", lambda trial, *other: run(trial, *other) | ({} if other else faults)
        )

    return plant


@every_dtype
@pytest.mark.parametrize("problem", HARDEST, ids=str)
def test_each_zeroed_or_flipped_tensor_is_caught(problem, dtype):
    problem = problem.using(dtype=dtype)
    results = Trial(problem).run()
    assert_near_exact({"as computed": results}, problem, "cpu")
    for name, value in results.items():
        assert max(allowances(problem, "cpu", name)) <= LARGEST_SHARE * value.double().norm(), name
        for factor in (0, -1):
            with pytest.raises(AssertionError, match=f"^{name} spoiled .* off by"):
                assert_near_exact({"spoiled": results | {name: factor * value}}, problem, "cpu")


@every_dtype
@pytest.mark.parametrize("fault", [1e-6, torch.nan])
def test_an_exact_zero_allows_no_error(fault, dtype, plant):
    problem = Problem("gru", steps=1, dtype=dtype).adding("no_state")
    plant(d_weight_hh_l0=exact_results(problem, "cpu")["d_weight_hh_l0"].to(dtype) + fault)
    with pytest.raises(AssertionError, match=r"^d_weight_hh_l0 .* off by"):
        assert_accurate(problem)


def test_an_allowance_that_would_hide_a_fault_is_refused(plant):
    """Layer norm all but removes the size of a single input, so its gradient is mostly rounding."""
    problem = Problem("gru", steps=1, batch=1, inputs=1, dtype=torch.bfloat16).adding("layer_norm")
    results = Trial(problem).run()
    plant(d_input=0 * results["d_input"])
    with pytest.raises(IllConditioned, match=r"^d_input"):
        assert_accurate(problem)

    plant(d_input=0 * results["d_input"], d_h0=0 * results["d_h0"])  # and that hides no other fault
    with pytest.raises(AssertionError, match=r"^d_h0 .* off by"):
        assert_accurate(problem)
