"""Direct `torch.ops` calls with inconsistent arguments: an exception, never a crash."""

import contextlib

import pytest
import torch
from accuracy import assert_same_bits
from hypothesis import given
from hypothesis import strategies as st

import fused_rnn  # noqa: F401 (registers the ops)

T, B, I, H = 5, 3, 4, 6  # noqa: E741
LSTM, BIAS, SAVE, ALL_FLAGS = 2, 1, 32, 1023  # stored in exported programs, so they never change
BY_ROW = 8192
ops = torch.ops.fused_rnn
ERRORS = (RuntimeError, ValueError, TypeError, IndexError)


def forward_arguments(device):
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.rand(shape, generator=generator).to(device)

    return {
        "input": random(T, B, I),
        "weights": [random(4 * H, I), random(4 * H, H), random(4 * H), random(4 * H)],
        "cell": LSTM,
        "flags": BIAS | SAVE,
        "h0": random(1, B, H),
        "c0": random(1, B, H),
        "batch_sizes": None,
        "lengths": torch.tensor([5, 0, 2], device=device),
        "reset": random(T, B) < 0.2,
        "dropout_mask": random(1, B, H),
        "zoneout_seeds": torch.tensor([7], device=device),
        "zoneout": 0.1,
    }


def backward_arguments(device):
    arguments = forward_arguments(device)
    output, h_n, c_n, saved = ops.forward(**arguments)
    gradients = {"d_output": output, "d_h_n": h_n, "d_c_n": c_n, "d_h_states": None, "d_c_states": None}
    return arguments | {"saved": saved, **gradients, "needs": [1] * 7}


def packed(*batch_sizes, tokens=6, dtype=torch.int64):
    return lambda a: {
        "input": a["input"].flatten(0, 1)[:tokens],
        "batch_sizes": torch.tensor(batch_sizes, dtype=dtype),
        "lengths": None,
        "reset": None,
    }


def changed(name, change):
    return lambda a: {name: change(a[name])}


def changed_weight(index, change):
    return changed("weights", lambda w: [change(v) if k == index else v for k, v in enumerate(w)])


_MISFITS = {
    "short": lambda x: x[..., :-1],
    "long": lambda x: torch.cat([x, x]),
    "extra_axis": lambda x: x[None, None],
    "scalar": lambda x: x.flatten()[0],
    "int16": lambda x: x.to(torch.int16),
    "sparse": lambda x: x.to_sparse(),
}
_TENSORS = ["input", "h0", "c0", "lengths", "reset", "dropout_mask", "zoneout_seeds"]
FORWARD_FAULTS = {
    **{f"{name}_{how}": changed(name, change) for name in _TENSORS for how, change in _MISFITS.items()},
    **{f"weight{k}_{how}": changed_weight(k, change) for k in range(4) for how, change in _MISFITS.items()},
    **{f"cell_{cell}": changed("cell", lambda _, cell=cell: cell) for cell in (-1, 0, 3, 5, 2**32 + LSTM)},
    **{f"flag_{bit}": changed("flags", bit.__xor__) for bit in (1, 2, 4, 8, 16, 512, 1024, 2**40)},
    **{f"zoneout_{p}": changed("zoneout", lambda _, p=p: p) for p in (-0.1, 1.5, torch.nan)},
    "mask_of_one_step": lambda a: {"lengths": a["reset"][0]},
    "mask_too_short": lambda a: {"lengths": a["reset"][1:]},
    "no_weights": changed("weights", lambda w: []),
    "too_few_weights": changed("weights", lambda w: w[:3]),
    "weights_of_two_layers": changed("weights", lambda w: w + w),
    "float64_weight": changed_weight(1, torch.Tensor.double),
    "float64_mask": changed("dropout_mask", torch.Tensor.double),
    "no_steps": lambda a: {"input": a["input"][:0], "reset": None, "lengths": None},
    "batch_sizes_rise": packed(3, 1, 2),
    "batch_sizes_exceed_the_tokens": packed(3, 3, 1),
    "batch_sizes_miss_a_token": packed(3, 2),
    "batch_sizes_negative": packed(3, 3, 3, -3),
    "batch_sizes_overflow": packed(2**63 - 1, 2**63 - 1, 8),
    "batch_sizes_empty": packed(),
    "batch_sizes_int32": packed(3, 2, 1, dtype=torch.int32),
    "batch_sizes_exceed_the_state": packed(4, 2),
    "batch_sizes_with_lengths": lambda a: packed(3, 2, 1)(a) | {"lengths": a["lengths"]},
}
BACKWARD_FAULTS = {
    **FORWARD_FAULTS,
    **{
        f"{name}_{how}": changed(name, change)
        for name in ("saved", "d_output", "d_h_n", "d_c_n")
        for how, change in _MISFITS.items()
    },
    "saved_as_checkpoints": changed("flags", (64).__or__),
    "d_states_misshapen": lambda a: {"d_h_states": a["d_h_n"]},
    "too_few_needs": changed("needs", lambda needs: needs[1:]),
    "too_many_needs": changed("needs", lambda needs: [*needs, 1]),
}


def assert_refused(op, arguments, fault):
    before = op(**arguments)[:3]
    faulty = arguments | fault(arguments)
    with pytest.raises(ERRORS, match=r"\w"):
        op(**faulty)
    assert_same_bits(op(**arguments)[:3], before)


@pytest.mark.parametrize("fault", FORWARD_FAULTS.values(), ids=FORWARD_FAULTS)
def test_forward_refuses(fault, device):
    assert_refused(ops.forward, forward_arguments(device), fault)


@pytest.mark.parametrize("fault", BACKWARD_FAULTS.values(), ids=BACKWARD_FAULTS)
def test_backward_refuses(fault, device):
    assert_refused(ops.backward, backward_arguments(device), fault)


def test_saved_bytes_may_have_any_stride(device):
    """As after a saved-tensor hook that moves them."""
    arguments = backward_arguments(device)
    spaced = arguments["saved"].repeat_interleave(2)[::2]
    assert_same_bits(ops.backward(**arguments | {"saved": spaced}), ops.backward(**arguments))


def test_gradients_by_row(device):
    arguments = backward_arguments(device)
    by_row = arguments | {"flags": arguments["flags"] | BY_ROW}
    if device != "cpu":
        with pytest.raises(RuntimeError, match="only the CPU's kernels give gradients by row"):
            ops.backward(**by_row)
        return
    found = ops.backward(**by_row)
    torch.testing.assert_close(found[:3] + [rows.sum(0) for rows in found[3:]], ops.backward(**arguments))
    assert not any(rows[1].any() for rows in found[3:])  # its length is 0
    torch.library.opcheck(ops.backward.default, tuple(by_row.values()), test_utils="test_faketensor")


@pytest.mark.parametrize("length", [-1, T + 1, 2**32 + 1])
def test_a_length_out_of_range_is_refused(length):
    """On the CPU. A GPU reports it through a device-side assertion, which ends the process's use of CUDA."""
    fault = changed("lengths", lambda lengths: torch.full_like(lengths, length))
    assert_refused(ops.forward, forward_arguments("cpu"), fault)
    assert_refused(ops.backward, backward_arguments("cpu"), fault)


_shapes = st.lists(st.sampled_from([0, 1, 2, T, B, I, H, 3 * H, 4 * H]), max_size=4)
_dtypes = st.sampled_from(
    [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool, torch.uint8]
)
_tensors = st.builds(lambda shape, dtype: torch.ones(shape, dtype=dtype), _shapes, _dtypes)
_optional = ["h0", "c0", "batch_sizes", "lengths", "reset", "dropout_mask", "zoneout_seeds"]
_optional += ["d_output", "d_h_n", "d_c_n", "d_h_states", "d_c_states"]
_edits = st.one_of(
    st.tuples(st.sampled_from(_optional), st.none()),
    st.tuples(st.sampled_from([*_optional, "input", "saved"]), _tensors),
    st.tuples(st.just("weights"), st.lists(_tensors, max_size=5)),
    st.tuples(st.just("cell"), st.integers(0, 4)),
    st.tuples(st.just("flags"), st.integers(0, ALL_FLAGS)),
    st.tuples(st.just("needs"), st.lists(st.integers(-1, 2), min_size=7, max_size=7)),
)


@given(edits=st.lists(_edits, min_size=1, max_size=3))
def test_random_arguments_give_an_error_or_a_sound_result(edits):
    forward, backward = (
        arguments | {name: value for name, value in edits if name in arguments}
        for arguments in (forward_arguments("cpu"), backward_arguments("cpu"))
    )
    with contextlib.suppress(*ERRORS):
        assert all(result.isfinite().all() for result in ops.forward(**forward))
    with contextlib.suppress(*ERRORS):  # `saved` may now belong to another call, so the values mean nothing
        gradients = ops.backward(**backward)
        assert len(gradients) == sum(map(bool, backward["needs"]))
