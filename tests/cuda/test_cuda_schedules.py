"""Every CUDA schedule, forced, against the reference: on a GPU, or under tests/cuda/host/run.py."""

import sys
from contextlib import contextmanager

import pytest
import torch
from accuracy import assert_accurate, assert_same_bits, distance
from problems import CELLS, DTYPES, Problem, Trial, dtype_name, each_cell_with

import fused_rnn
from fused_rnn import _cuda_backend, _native
from fused_rnn._ops import schema

HOST = sys.modules.get("cuda_on_host")
pytestmark = pytest.mark.skipif(
    not HOST and not torch.cuda.is_available(), reason="needs a GPU or the host build"
)
host_only = pytest.mark.skipif(not HOST, reason="pretends to be another GPU")

TILE_SCHEDULES = _cuda_backend.SCHEDULES[1:]
TILE_CELLS = {
    "lstm": schema.CELL_NUMBERS["lstm"],
    "gru": schema.CELL_NUMBERS["gru"],
    "rnn_tanh": schema.CELL_NUMBERS["rnn_tanh"],
    "rnn_relu": schema.CELL_NUMBERS["rnn_relu"],
}
TILE_FEATURES = [
    "no_state final_loss",  # these two are plain, and have instances of their own
    "bidirectional strided recompute",
    "packed bidirectional recompute recurrent_dropout",
    "lengths reset return_states bidirectional zoneout strided",
    "mask reset return_states bidirectional recompute",
    "stacked no_bias batch_first frozen zoneout eval",
]
STEPWISE_FEATURES = [
    "projection peephole no_bias",
    "layer_norm strided",
    "mask reset bidirectional projection layer_norm zoneout",
    "packed bidirectional projection layer_norm frozen",
    "stacked bidirectional lengths reset return_states projection peephole layer_norm zoneout"
    " recurrent_dropout recompute",
]


@pytest.fixture(autouse=True)
def gpu(device):
    if device == "cpu" and not HOST:
        pytest.skip("the CPU has no schedules")
    return device


@contextmanager
def forced(schedule, problem, tf32=False):
    """Forcing falls back where it must, so a test first makes sure that it gets what it names."""
    if not HOST:
        oldest = 9 if schedule == "cluster" else 8 if problem.dtype == torch.bfloat16 or tf32 else 7
        if schedule != "stepwise" and torch.cuda.get_device_capability()[0] < oldest:
            pytest.skip(f"needs sm_{oldest}0")
    with _cuda_backend.force_schedule(schedule):
        if schedule != "stepwise":
            flags = schema.BIDIRECTIONAL * ("bidirectional" in problem) | schema.ALLOW_TF32 * tf32
            sizes = problem.inputs, problem.hidden, problem.hidden
            spec = _native._C.Spec(TILE_CELLS[problem.cell], flags, _native.DTYPES[problem.dtype], *sizes)
            for backward in (False, True):
                plan = _cuda_backend.plan(spec, problem.steps, problem.batch, flags, backward, 0)
                if "cannot hold" in plan and not HOST and torch.cuda.get_device_capability() != (9, 0):
                    pytest.skip("too large for this card")
                assert plan.startswith(f"{schedule}:")
        yield


def check(schedule, problem, device):
    with forced(schedule, problem):
        assert_accurate(problem, device)


def tile_problems(feature_sets, **sizes):
    return [problem for problem in each_cell_with(feature_sets, **sizes) if problem.cell in TILE_CELLS]


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("cell", CELLS)
def test_stepwise_runs_every_option(cell, dtype, gpu):
    for problem in each_cell_with(TILE_FEATURES + STEPWISE_FEATURES, steps=19, hidden=37, dtype=dtype):
        if problem.cell == cell:
            check("stepwise", problem, gpu)


@pytest.mark.parametrize(
    "problem",
    [
        Problem(
            "lstm", frozenset({"layer_norm", "projection", "no_state"}), steps=2, batch=2, hidden=530
        ),  # units > threads
        Problem(
            "gru", frozenset({"bidirectional"}), steps=2, batch=2, hidden=150
        ),  # several blocks for a row
        Problem(
            "gru_reset_before", frozenset({"packed", "bidirectional"}), batch=35, hidden=3
        ),  # rows drop out
        Problem("lstm", frozenset({"peephole"}), steps=2, batch=600, inputs=3, hidden=1),  # sums in parts
        Problem("rnn_tanh", frozenset({"packed"}), steps=1100, batch=2, hidden=2, seed=1),  # a long upload
        Problem("gru", frozenset({"batch_first"}), steps=1, batch=1, inputs=1, hidden=1),
    ],
    ids=str,
)
def test_stepwise_at_awkward_sizes(problem, gpu):
    check("stepwise", problem.using(dtype=torch.float64), gpu)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=dtype_name)
@pytest.mark.parametrize("schedule", TILE_SCHEDULES)
def test_tiles_run_their_options(schedule, dtype, gpu):
    for problem in tile_problems(TILE_FEATURES, steps=11, hidden=37, dtype=dtype):
        check(schedule, problem, gpu)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_name)
@pytest.mark.parametrize(("batch", "hidden"), [(1, 1), (75, 17), (150, 5), (3, 128), (2, 300)])
@pytest.mark.parametrize("schedule", TILE_SCHEDULES)
def test_tiles_at_awkward_sizes(schedule, batch, hidden, dtype, gpu):
    """Many rows take several sweeps or ranges. Many units outgrow the registers, and split the directions."""
    if schedule == "block" and hidden > 128:
        hidden = 113
    if schedule == "cluster":
        hidden = max(hidden, 17)  # two blocks
    if schedule != "tiled" and dtype == torch.float32:
        hidden = min(hidden, 200)
    with_lengths, plain = ("lstm", "gru") if dtype == torch.float16 else ("gru", "lstm")
    problem = Problem(plain, frozenset({"bidirectional"}), 4, batch, 3, hidden, dtype)
    check(schedule, problem, gpu)
    check(schedule, problem.using(cell=with_lengths).adding("lengths"), gpu)


@host_only
@pytest.mark.parametrize("features", ["bidirectional", "bidirectional packed"])
@pytest.mark.parametrize(
    ("schedule", "limits"),
    [
        ("block", {"multiprocessors": 2}),
        ("cluster", {"multiprocessors": 4}),
        ("grid", {"multiprocessors": 4, "shared_bytes": 24 << 10}),  # several ranges, the last one short
        ("grid", {"mailbox_bytes": 1}),  # a launch for each step, and for step -1
    ],
)
def test_a_thread_keeps_its_rows_across_chunks(schedule, limits, features, gpu, set_limits):
    set_limits(chunk_bytes=1, **limits)
    check(schedule, Problem("lstm", frozenset(features.split()), 17, 37, 3, 21, torch.float16), gpu)


@host_only
@pytest.mark.parametrize("batch", [*range(3, 28, 3), 64])
def test_polls_of_each_length_and_several_in_a_row(batch, gpu, set_limits):
    """Backward, three rows are just under one piece for each thread. A poll takes nine at most."""
    set_limits(multiprocessors=2)
    problem = Problem("lstm", frozenset(), 2, batch, 3, 160, torch.float16)
    spec = _native._C.Spec(TILE_CELLS["lstm"], 0, _native.DTYPES[problem.dtype], 3, 160, 160)
    with forced("grid", problem):
        assert batch == 64 or f" rows={batch} " in _cuda_backend.plan(spec, 2, batch, 0, True, 0)
        assert_accurate(problem, gpu)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=dtype_name)
def test_coarse_activations_add_little_to_a_rounding(dtype, gpu):
    """c' = f*c + i*g is a sigmoid where c = 1 and g = 0, and a tanh where c = 0 and i = 1."""
    x = torch.logspace(-4, 1, 1000).to(gpu, dtype)
    x = torch.cat([x, -x, x.new_tensor([-6e4, 6e4])])
    weights = {"weight_hh_l0": x.new_zeros(4, 1), "bias_hh_l0": x.new_zeros(4)}
    weights["bias_ih_l0"] = x.new_tensor([50, 0, 0, 0])
    for gate, c, exact in [(1, 1.0, torch.sigmoid), (2, 0.0, torch.tanh)]:
        weights["weight_ih_l0"] = torch.eye(4)[:, gate, None].to(x)
        state = x.new_full((1, len(x), 1), c)
        with forced("block", Problem("lstm", frozenset(), 1, len(x), 1, 1, dtype)), torch.no_grad():
            y = fused_rnn.functional.lstm(x.view(1, -1, 1), weights, (state, state))[1][1].flatten()
        expected = exact(x.double())
        rounding = (expected.to(dtype).double() - expected).abs()
        assert ((y.double() - expected).abs() <= rounding + 2 * 4e-5 * expected.abs()).all()


@host_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_name)
@pytest.mark.parametrize("schedule", ["tiled", "block", "grid"])
def test_tiles_on_turing(schedule, dtype, gpu, set_limits):
    set_limits(architecture=75, multiprocessors=3, shared_bytes=64 << 10)
    check(schedule, Problem("lstm", frozenset({"bidirectional"}), 5, 70, 3, 40, dtype), gpu)
    check(schedule, Problem("gru", frozenset({"lengths"}), 3, 59, 3, 13, dtype), gpu)


@pytest.mark.parametrize("schedule", _cuda_backend.SCHEDULES)
def test_a_few_launches_for_the_sanitizer(schedule, gpu):
    """Short enough for compute-sanitizer, under which tools/gpu_check.sh runs it."""
    problems = [
        Problem("lstm", frozenset({"bidirectional", "packed", "recompute"}), 5, 19, 3, 100, torch.float16),
        Problem("gru", frozenset({"lengths", "reset", "return_states", "zoneout"}), 4, 3, 5, 37),
    ]
    if schedule == "stepwise":
        problems += each_cell_with(STEPWISE_FEATURES[-1:], steps=3, hidden=37)
    for problem in problems:
        check(schedule, problem, gpu)


@pytest.fixture
def tf32(gpu, set_precision):
    set_precision(torch.backends.cudnn.rnn, "tf32")
    if HOST:
        HOST.allow_tf32(True)
    yield
    if HOST:
        HOST.allow_tf32(False)


@pytest.mark.parametrize("schedule", _cuda_backend.SCHEDULES)
def test_tf32_is_as_good_as_its_eleven_bits(schedule, gpu, tf32):
    for problem in tile_problems(["bidirectional"], steps=5, batch=19, hidden=45):
        if problem.cell == "rnn_relu":
            continue  # a rounding can flip a unit's slope
        exact = Trial(problem, gpu, torch.float64).run("reference")
        with forced(schedule, problem, tf32=True):
            results = Trial(problem, gpu).run()
        errors = {name: distance(results[name], value) / value.norm().item() for name, value in exact.items()}
        assert max(errors.values()) < 4 * 2**-11, errors
        if schedule != "stepwise":  # cuBLAS may decline to use it
            assert errors["output"] > 1e-5


@pytest.mark.parametrize("schedule", _cuda_backend.SCHEDULES)
def test_repeats_give_the_same_bits(schedule, gpu):
    problem = Problem("lstm", frozenset({"bidirectional", "packed"}), 9, 11, 5, 70, torch.float16)
    trial = Trial(problem, gpu)
    with forced(schedule, problem):
        first = trial.run()
        for _ in range(2 if HOST else 50):
            assert_same_bits(trial.run(), first)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_name)
@pytest.mark.parametrize("schedule", _cuda_backend.SCHEDULES)
def test_a_nan_stays_in_its_row(schedule, dtype, gpu):
    """This NaN has every bit set, like the grid's mark for data that has not come. ReLU passes it on."""
    problem = Problem("rnn_relu", hidden=40, dtype=dtype)
    trial = Trial(problem, gpu)
    with forced(schedule, problem), torch.no_grad():
        clean = trial.forward()["output"]
        trial.leaves["input"][2, 1].view(torch.int16).fill_(-1)
        spoiled = trial.forward()["output"]
    assert spoiled[2:, 1].isnan().all()
    spoiled[2:, 1] = clean[2:, 1]
    assert torch.equal(spoiled, clean)


@pytest.mark.parametrize("schedule", _cuda_backend.SCHEDULES)
def test_the_op_takes_float32_gradients_for_half_results(schedule, gpu):
    layer = Problem("gru").module().to(gpu, torch.float16)
    input = torch.randn(3, 2, 7, device=gpu, dtype=torch.float16)
    call = (
        input,
        list(layer.parameters()),
        schema.CELL_NUMBERS["gru"],
        schema.BIAS | schema.SAVE,
        *[None] * 7,
        0.0,
    )
    with _cuda_backend.force_schedule(schedule), torch.no_grad():
        output, _, saved = torch.ops.fused_rnn.forward(*call)
        given = torch.randn_like(output)
        narrow, wide = (
            torch.ops.fused_rnn.backward(*call, saved, gradient, *[None] * 4, [1, 0, 0, 1, 1, 1, 1])
            for gradient in (given, given.float())
        )
    assert_same_bits(wide, narrow)


@host_only
@pytest.mark.parametrize("length", [-1, 12, 2**40])
def test_a_bad_length_fails_an_assertion(length, gpu):
    layer = Problem("gru").module()
    arguments = torch.randn(11, 2, 7), list(layer.parameters()), schema.CELL_NUMBERS["gru"], schema.BIAS
    with pytest.raises(RuntimeError, match="lengths must lie between"), torch.no_grad():
        torch.ops.fused_rnn.forward(*arguments, lengths=torch.tensor([3, length]))


@host_only
@pytest.mark.parametrize(("schedule", "per_step"), {"stepwise": 2, "tiled": 1, "cluster": 0}.items())
def test_both_directions_share_each_launch(schedule, per_step, gpu, set_limits):
    set_limits(chunk_bytes=64 << 20)
    counts = []
    for steps in (5, 15):
        problem = Problem("lstm", frozenset({"bidirectional"}), steps)
        before = HOST.count("calls")
        with forced(schedule, problem):
            Trial(problem).run()
        counts.append(HOST.count("calls") - before)
    assert counts[1] - counts[0] == 2 * 10 * per_step
