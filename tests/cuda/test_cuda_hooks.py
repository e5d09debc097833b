"""Saved-tensor hooks on the layout that CUDA saves: on a GPU, or under tests/cuda/host/run.py."""

import sys

import pytest
import torch
from accuracy import assert_same_bits, distance
from problems import DTYPES, Problem, Trial, dtype_name
from torch.autograd.graph import saved_tensors_hooks

from fused_rnn import _cuda_backend

HOST = sys.modules.get("cuda_on_host")
pytestmark = pytest.mark.skipif(
    not HOST and not torch.cuda.is_available(), reason="needs a GPU or the host build"
)
DEVICE = "cpu" if HOST else "cuda"

# With 13 units, fields are padded. Lengths are random, so rows drop out between checkpoints.
PROBLEMS = [
    Problem(cell, frozenset(features.split()), steps=18, batch=3, inputs=5, hidden=13, seed=1)
    for cell, features in [
        ("lstm", "stacked no_state lengths"),
        ("lstm", "bidirectional packed recompute"),
        ("lstm", "lengths reset projection peephole layer_norm no_state"),
        ("gru", "bidirectional packed"),
        ("gru", "stacked lengths recompute zoneout"),
        ("gru_reset_before", "bidirectional lengths no_state"),
        ("rnn_tanh", "stacked packed recompute"),
    ]
]


def run(problem, pack=None, unpack=None):
    """Only the gradients. torch saves integers too, as it packs the input."""
    hooks = saved_tensors_hooks(
        lambda t: (pack(t), t.dtype) if t.is_floating_point() else t,
        lambda packed: unpack(packed[0]).to(packed[1]) if isinstance(packed, tuple) else packed,
    )
    trial = Trial(problem, DEVICE)
    with hooks if pack else torch.enable_grad():
        return {name: value for name, value in trial.run().items() if name.startswith("d_")}


@pytest.fixture(autouse=True)
def short_chunks(request):
    if HOST:
        request.getfixturevalue("set_limits")(chunk_bytes=1)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_hooks_see_only_finite_numbers_and_may_widen_them(problem, dtype):
    """One NaN from unwritten memory would spoil any scale that a hook takes from a whole tensor."""

    def widen(tensor):
        assert tensor.isfinite().all()
        return tensor.double()

    problem = problem.using(dtype=dtype)
    assert_same_bits(run(problem, widen, torch.clone), run(problem))


def to_ten_bits(tensor):
    scale = tensor.abs().max().clamp_min(1e-9) / 511
    return (tensor / scale).round().short(), scale


@pytest.mark.parametrize(
    ("pack", "unpack", "allowed"),
    [(torch.Tensor.half, torch.clone, 0.005), (to_ten_bits, lambda parts: parts[0] * parts[1], 0.05)],
    ids=["cast", "compressed"],
)
@pytest.mark.parametrize("schedule", ["default", "stepwise"])
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_lossy_hooks_cost_only_their_own_rounding(problem, schedule, pack, unpack, allowed):
    with _cuda_backend.force_schedule(schedule):
        exact, rounded = run(problem), run(problem, pack, unpack)
    errors = {name: distance(rounded[name], value) / value.norm().item() for name, value in exact.items()}
    assert 0 < max(errors.values()) < allowed, errors
