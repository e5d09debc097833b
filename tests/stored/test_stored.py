"""What users stored opens, and gives the results in samples/expected.pt.

samples/1 is from commit 768f5fd. In samples/2 the same modules are pickled without their derived attributes.
samples/int8 has a quantized layer: its state_dict, and pickles of it and of its Stream beside their output.
"""

import copy
from pathlib import Path

import pytest
import torch
from namesakes import assert_same, outcome

import fused_rnn

SAMPLES = Path(__file__).with_name("samples")
EXPECTED = torch.load(SAMPLES / "expected.pt")
INPUT = EXPECTED["input"]
BUILDERS = {
    "lstm": lambda: fused_rnn.LSTM(
        3, 5, 2, bidirectional=True, proj_size=4, peephole=True, layer_norm=True, zoneout=0.1
    ),
    "gru": lambda: fused_rnn.GRU(
        3, 5, batch_first=True, reset_after=False, recurrent_dropout=0.2, recompute=True
    ),
    "rnn": lambda: fused_rnn.RNN(3, 5, nonlinearity="relu", bias=False),
    "cell": lambda: fused_rnn.LSTMCell(3, 5, layer_norm=True),
}


def load(version, name):
    return torch.load(SAMPLES / version / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("version", ["1", "2"])
@pytest.mark.parametrize("name", BUILDERS)
def test_modules_and_state_dicts(version, name):
    stored, fresh = load(version, name), BUILDERS[name]().eval()
    fresh.load_state_dict(stored["state_dict"])
    input = INPUT[0] if name == "cell" else INPUT
    for module in (fresh, stored["module"], copy.deepcopy(stored["module"])):
        assert list(module.state_dict()) == list(stored["state_dict"])
        assert_same(module(input), EXPECTED[name])
    assert_same(outcome(stored["module"].train(), input), outcome(fresh.train(), input))


def test_a_stream():
    assert_same(load("1", "stream")(INPUT), EXPECTED["stream"])


def test_a_quantized_layer_and_its_stream():
    """Another processor may round an activation to the next of its 256 steps."""
    stored, fresh = (
        load("int8", "lstm"),
        fused_rnn.quantize(fused_rnn.LSTM(3, 5, 2, proj_size=4, peephole=True)),
    )
    fresh.load_state_dict(torch.load(SAMPLES / "int8" / "state_dict.pt"))
    torch.testing.assert_close(stored["module"].state_dict(), fresh.state_dict(), rtol=0, atol=0)
    for output in (fresh(INPUT)[0], stored["module"](INPUT)[0], stored["stream"](INPUT)):
        assert (output - stored["output"]).norm() < 2e-3 * output.norm()


def test_an_exported_program():
    program = torch.export.load(SAMPLES / "1" / "exported.pt2").module()
    assert_same(program(INPUT), EXPECTED["exported"])
    layer = fused_rnn.LSTM(3, 5, 2, peephole=True)
    layer.load_state_dict(program.state_dict())
    assert_same(outcome(program, INPUT), outcome(layer, INPUT))
