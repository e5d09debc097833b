"""Every instruction set of this machine and every kind of thread plan, forced, with every option."""

import pytest
import torch
from accuracy import assert_accurate, assert_same_bits, pytorch_errors
from namesakes import outcome
from problems import ALL_OPTIONS, DTYPES, Trial, dtype_name, each_cell_with

import fused_rnn
from fused_rnn import _native

_FIELDS = ("direction_teams", "row_teams", "unit_slices", "packed", "chunk_steps", "block_rows")
PLANS = {
    name: dict(zip(_FIELDS, values, strict=True))
    for name, values in {
        "one_thread": (1, 1, 1, True, 1, None),
        "unpacked": (1, 1, 1, False, 1, None),
        "hoisted": (1, 1, 1, True, 8, 4),
        "by_direction": (2, 1, 1, True, 2, None),
        "by_row": (1, 2, 1, True, 1, 3),
        "by_unit": (1, 1, 2, True, 4, None),
        "by_unit_unpacked": (1, 1, 3, False, 16, None),
        "by_everything": (2, 2, 2, True, 8, 2),
    }.items()
}
# Every option stands in a small set and in a large one. The sizes leave a remainder in every split.
PROBLEMS = each_cell_with(
    [
        "no_state",
        "packed bidirectional recompute",
        "lengths reset return_states bidirectional",
        "mask reset return_states bidirectional recompute zoneout strided",
        "projection peephole no_bias",
        "layer_norm strided",
        "zoneout recurrent_dropout",
        ALL_OPTIONS,
    ],
    steps=19,
    batch=9,
    hidden=53,
)

# The others add only integer products.
FLOAT_SETS = [name for name in _native.instruction_sets() if "vnni" not in name and name != "sdot"]

every_plan = pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
every_instruction_set = pytest.mark.parametrize("instruction_set", FLOAT_SETS)


@every_instruction_set
@pytest.mark.parametrize(
    ("plan", "dtype"),
    [  # threads split every dtype's work alike, so the quick run has them in two
        pytest.param(plan, dtype, id=f"{name}-{dtype_name(dtype)}", marks=[pytest.mark.slow] * is_slow)
        for dtype in DTYPES
        for name, plan in PLANS.items()
        for is_slow in [name.startswith("by_") and dtype in (torch.float64, torch.float16)]
    ],
)
def test_every_option(plan, instruction_set, dtype):
    for problem in PROBLEMS:
        assert_accurate(problem.using(dtype=dtype), plan=plan | {"instruction_set": instruction_set})


@every_plan
def test_more_threads_than_rows_or_units(plan):
    for problem in PROBLEMS:
        assert_accurate(problem.using(steps=3, batch=1, hidden=8, dtype=torch.float64), plan=plan)


@every_plan
def test_threads_do_not_race(plan):
    with _native.force_plan(**plan):
        for problem in each_cell_with(["bidirectional projection layer_norm"], batch=9, hidden=80):
            trial = Trial(problem)
            first = trial.run()
            for _ in range(5):
                assert_same_bits(trial.run(), first)


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("batch", [1, 40])
def test_the_wavefront_over_layers(threads, batch):
    features = [  # without training, "dropout" is three layers in one call
        "dropout eval",
        "dropout eval packed no_state",
        "dropout eval lengths reset return_states zoneout projection layer_norm",
        "dropout eval mask reset",
        "stacked strided recurrent_dropout zoneout",
    ]
    for problem in each_cell_with(features, steps=27, batch=batch, dtype=torch.float64):
        assert_accurate(problem, plan={"wavefront_threads": threads})


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_the_planner_at_other_thread_counts(threads):
    before = torch.get_num_threads()
    for problem in each_cell_with(["bidirectional"], steps=9, batch=20, hidden=150):
        pytorch_errors(problem, "cpu", 0)  # PyTorch's loops crawl with more threads than cores
        torch.set_num_threads(threads)
        try:
            assert_accurate(problem)
        finally:
            torch.set_num_threads(before)


@every_instruction_set
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize(
    ("plan", "options"),
    [
        ({"row_teams": 2, "block_rows": 2}, {"bidirectional": True}),
        ({"unit_slices": 2}, {"bidirectional": True, "recompute": True}),
        ({"wavefront_threads": 2}, {"num_layers": 2}),
    ],
    ids=str,
)
def test_channels_first_input_gives_the_bits_of_a_contiguous_one(plan, options, dtype, instruction_set):
    layer = fused_rnn.GRU(37, 19, dtype=dtype, **options)
    input = torch.randn(5, 37, 83, dtype=dtype).permute(2, 0, 1)
    with _native.force_plan(instruction_set, **plan):
        for keywords in ({}, {"lengths": [3, 83, 0, 70, 16]}, {"mask": torch.rand(83, 5) < 0.7}):
            results = []
            for x in (input, input.contiguous()):
                with torch.no_grad():
                    results.append([layer(x, **keywords)])
                results[-1].append(outcome(layer, x, **keywords))
            assert_same_bits(*results)
