"""A Stream whose layer has activations of its own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_rnn
from fused_rnn import reference


@pytest.mark.parametrize(
    "name, options",
    [("LSTM", {"proj_size": 3, "peephole": True}), ("GRU", {"reset_after": False, "zoneout": 0.2})],
)
def test_frames_after_the_first_run_no_equations(name, options, monkeypatch):
    functions = {
        "activation": nn.Sequential(nn.ELU(inplace=True), nn.PReLU().double()),
        "gate_activation": F.hardsigmoid,
    }
    layer = getattr(fused_rnn, name)(4, 5, 2, **options, **functions, dtype=torch.float64).eval()
    input, stream = torch.randn(6, 3, 4, dtype=torch.float64), fused_rnn.Stream(layer, 3)
    expected, final = layer(input)
    torch.testing.assert_close(stream(input[0, 1:2], rows=[1]), expected[0, 1:2])
    monkeypatch.setattr(reference, "_advance", None)
    torch.testing.assert_close(stream(input[0, [2, 0]], rows=[2, 0]), expected[0, [2, 0]])
    torch.testing.assert_close(stream(input[1:5]), expected[1:5])
    torch.testing.assert_close(stream(input[5].numpy()), expected[5].detach().numpy())
    torch.testing.assert_close(stream.state, final)


@pytest.mark.parametrize("kind", ["function", "module"])
def test_the_first_frame_s_rows_do_not_bind_the_others(kind):
    """Both make a tensor with a row for each of the frame's."""
    layer = fused_rnn.GRU(4, 5, activation=torch.ones_like if kind == "function" else nn.RNNCell(5, 5))
    input, stream = torch.randn(2, 3, 4), fused_rnn.Stream(layer, 3)
    expected = layer(input)[0]
    torch.testing.assert_close(stream(input[0, :2], rows=[0, 1]), expected[0, :2])
    torch.testing.assert_close(stream(input[0, 2:], rows=[2]), expected[0, 2:])
    torch.testing.assert_close(stream(input[1]), expected[1])


@pytest.mark.parametrize("kind", ["function", "hook"])
def test_a_user_s_code_runs_for_every_frame(kind):
    scale, hooked = 1, nn.Tanh()
    hooked.register_forward_hook(lambda module, given, result: scale * result)
    layer = fused_rnn.GRU(4, 5, activation=hooked if kind == "hook" else lambda x: scale * x.tanh())
    stream, state = fused_rnn.Stream(layer), None
    for scale in (1, 2, 3):  # noqa: B007
        output, state = layer(frame := torch.randn(1, 1, 4), state)
        torch.testing.assert_close(stream(frame), output)
