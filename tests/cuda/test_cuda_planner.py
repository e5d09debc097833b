"""The CUDA planner on made-up devices. It needs the host build: tests/cuda/host/run.py."""

import re
import sys

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import fused_rnn
from fused_rnn import _cuda_backend, _native
from fused_rnn._ops import schema

pytestmark = pytest.mark.skipif("cuda_on_host" not in sys.modules, reason="needs the host build")

H100 = {"architecture": 90, "multiprocessors": 132, "shared_bytes": 227 << 10, "chunk_bytes": 64 << 20}
A100 = H100 | {"architecture": 80, "multiprocessors": 108, "shared_bytes": 163 << 10}
T4 = H100 | {"architecture": 75, "multiprocessors": 40, "shared_bytes": 64 << 10}


def plan(
    schedule,
    hidden,
    batch,
    steps=100,
    cell=schema.CELL_NUMBERS["lstm"],
    flags=0,
    dtype=torch.float16,
    backward=False,
):
    spec = _native._C.Spec(cell, flags, _native.DTYPES[dtype], hidden, hidden, hidden)
    with _cuda_backend.force_schedule(schedule):
        text = _cuda_backend.plan(spec, steps, batch, flags | schema.ALLOW_TF32, backward, 0)
    sizes = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", text)}
    return {"schedule": text.split(":")[0], "reason": text[text.index("(") + 1 : -1], **sizes}


@settings(max_examples=1000, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    limits=st.sampled_from([H100, A100, T4, H100 | {"multiprocessors": 7}]),
    schedule=st.sampled_from(["default", *_cuda_backend.SCHEDULES]),
    problem=st.fixed_dictionaries(
        {
            "hidden": st.integers(1, 2500) | st.integers(1, 100_000),
            "batch": st.integers(1, 600) | st.integers(1, 10_000_000),
            "steps": st.integers(1, 1_000_000),
            "cell": st.sampled_from(
                [schema.CELL_NUMBERS["lstm"], schema.CELL_NUMBERS["gru"], schema.CELL_NUMBERS["rnn_tanh"]]
            ),
            "flags": st.sampled_from([0, schema.BIDIRECTIONAL, schema.RECOMPUTE]),
            "dtype": st.sampled_from(list(_native.DTYPES)),
        }
    ),
)
def test_every_plan_fits_its_device(set_limits, limits, schedule, problem):
    set_limits(**limits)
    forward, backward = (plan(schedule, **problem, backward=backward) for backward in (False, True))
    assert forward["chunk_steps"] == backward["chunk_steps"]
    assert (
        forward["chunk_steps"] == problem["steps"]
        or forward["chunk_steps"] % _native._C.CHECKPOINT_STEPS == 0
    )
    assert min(forward["chunk_steps"], problem["steps"]) * problem["batch"] < 2**31
    for found in (forward, backward):
        assert found["schedule"] in ("stepwise", "tiled", schedule) or schedule == "default"
        if found["schedule"] == "stepwise":
            continue
        assert problem["dtype"] != torch.float64
        assert limits is not T4 or problem["dtype"] == torch.float16 or not found["tensor_cores"]
        assert found["shared_bytes"] <= limits["shared_bytes"]
        assert (found["blocks"] - 1) * found["units"] < problem["hidden"] <= found["blocks"] * found["units"]
        assert (found["teams"] - 1) * found["rows"] < problem["batch"]
        if found["schedule"] in ("block", "cluster"):
            assert found["teams"] * found["rows"] >= problem["batch"]
            assert found["blocks"] <= (1 if found["schedule"] == "block" else 16)
        if found["schedule"] == "cluster":
            assert limits["architecture"] >= 90
            assert found["blocks"] > 1
        if found["schedule"] == "grid":
            assert found["directions"] * found["teams"] * found["blocks"] <= limits["multiprocessors"]


@pytest.mark.parametrize(
    ("limits", "hidden", "schedule"),
    [
        (H100, 128, "block"),
        (H100, 512, "cluster"),
        (A100, 512, "grid"),
        (H100, 1024, "grid"),
        (H100, 2048, "grid"),
        (H100, 4096, "stepwise"),
    ],
)
def test_the_team_grows_with_the_layer(set_limits, limits, hidden, schedule):
    set_limits(**limits)
    assert plan("default", hidden, batch=4)["schedule"] == schedule
    assert plan("fastest", hidden, batch=4) == plan("default", hidden, batch=4)


@pytest.mark.parametrize(
    ("schedule", "problem", "reason"),
    [
        ("block", {"hidden": 129}, "cannot hold"),
        ("grid", {"dtype": torch.float64}, "float64"),
        ("grid", {"flags": schema.LAYER_NORM}, "layer norm"),
        ("tiled", {"cell": schema.CELL_NUMBERS["gru_reset_before"]}, "two-stage"),
    ],
)
def test_forcing_falls_back_and_says_why(set_limits, schedule, problem, reason):
    set_limits(**H100)
    found = plan(schedule, **{"hidden": 64, "batch": 4} | problem)
    assert found["schedule"] != schedule
    assert reason in found["reason"]


def test_recompute_holds_about_an_eighth_of_the_steps(set_limits):
    set_limits(**H100)
    assert plan("default", 256, batch=32, steps=512)["chunk_steps"] == 512
    assert plan("default", 256, batch=32, steps=512, flags=schema.RECOMPUTE)["chunk_steps"] == 64


def test_explain_names_the_schedule_of_each_pass():
    with FakeTensorMode(), _cuda_backend.force_schedule("cluster"):
        layer = fused_rnn.GRU(4, 32)
        for name, weight in list(layer.named_parameters()):
            setattr(layer, name, torch.nn.Parameter(torch.empty(weight.shape, device="cuda:0")))
        text = fused_rnn.explain(layer, torch.empty(9, 2, 4, device="cuda:0"))
    assert re.findall(r"(\w+) cluster:.* estimated_ns=\d+ \(forced\)", text) == ["forward", "backward"]


def test_an_unknown_schedule_is_refused():
    with pytest.raises(ValueError, match=r"'quick'.*stepwise"), _cuda_backend.force_schedule("quick"):
        pass
