"""The op checks a program against its operands. tools/sanitize.sh runs this under AddressSanitizer."""

import random

import pytest
import torch

from fused_rnn._scan import graph
from fused_rnn._scan.encode import encode
from fused_rnn._scan.proof import _sample

run_program = torch.ops.fused_rnn.run_program


@pytest.fixture(params=["dense", "ragged"])
def call(request):
    sample, live = _sample(), graph.given(4, 1, True)
    if request.param == "ragged":
        sample = sample._replace(outputs=(graph.where(live, sample.outputs[0], 0),), live=live)
    program = encode(sample)
    operands = [torch.randn(shape) for shape in ((3, 9, 40), (40,), (9, 40), (40, 40))]
    operands.append(torch.rand(3, 9, 1).round())
    return program.words.clone(), [operands[index] for index in program.operands]


def test_a_changed_word_is_refused_or_harmless(call):
    (words, operands), draw, refusals = call, random.Random(0), 0
    for index in range(len(words)):
        for value in (-1, words[index] + 1, draw.randrange(50), 1 << 40):
            changed = words.clone()
            changed[index] = value
            try:
                run_program(changed, operands, 3, 9, False)
            except RuntimeError as error:
                assert "fused_rnn: " in str(error)
                refusals += 1
    assert refusals > 2 * len(words)


@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t[..., 1:],
        lambda t: t.double(),
        lambda t: t[None, None, None],
        lambda t: t[..., :1].expand_as(t),
    ],
)
def test_a_misshapen_operand_is_refused(call, index, change):
    words, operands = call
    operands = [change(t) if t is [t for t in operands if t.shape[-1] > 1][index] else t for t in operands]
    with pytest.raises(RuntimeError, match="fused_rnn: "):
        run_program(words, operands, 3, 9, False)


@pytest.mark.parametrize("steps, batch", [(4, 9), (3, 10), (0, 9), (3, -1)])
def test_other_sizes_are_refused(call, steps, batch):
    with pytest.raises(RuntimeError, match="fused_rnn: "):
        run_program(*call, steps, batch, False)
