"""Seeded random cells against the plain loop, in float64, with every gradient."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from own_cells import assert_scans_as_the_loop

from fused_rnn import _native

UNARY = [torch.tanh, torch.sigmoid, torch.sin, F.softplus, F.elu, torch.neg, torch.detach, lambda x: 0.5 - x]
UNARY += [lambda x: x - x.mean(1, keepdim=True), lambda x: x.flip(1), lambda x: x[:, :1] * x.cos()]
BINARY = [torch.add, torch.sub, lambda x, y: x * y.tanh(), lambda x, y: x / (1 + y * y)]
BINARY += [lambda x, y: torch.where(x > 0.1, x, y), lambda x, y: torch.addcmul(x, x.sin(), y.sin())]


class RandomCell:
    """A list of steps, each of which makes a value from earlier ones."""

    def __init__(self, draw, batch, widths, state_widths):
        self.draw, self.batch, self.widths, self.steps, self.weights = draw, batch, list(widths), [], []
        for _ in range(draw(st.integers(0, 14))):
            draw(st.sampled_from([self.unary, self.binary, self.product, self.cut, self.join, self.scale]))()
        self.results = [self.pick(width) for width in state_widths]

    def __call__(self, x, state):
        values = [x, *state]
        for function, sources in self.steps:
            values.append(function(*(values[source] for source in sources)))
        return tuple(values[result] for result in self.results)

    def add(self, width, function, *sources):
        self.steps.append((function, sources))
        self.widths.append(width)
        return len(self.widths) - 1

    def weight(self, *shape):
        alike = [weight for weight in self.weights if weight.shape == shape]
        if alike and self.draw(st.booleans()):
            return alike[0]
        self.weights.append(torch.randn(shape, dtype=torch.float64) / max(shape, default=1) ** 0.5)
        return self.weights[-1].requires_grad_(self.draw(st.integers(0, 3)) > 0)

    def pick(self, width=None):
        fitting = [index for index, found in enumerate(self.widths) if width in (None, found)]
        return self.draw(st.sampled_from(fitting[::-1])) if fitting else self.product(width)

    def unary(self):
        source = self.pick()
        self.add(self.widths[source], self.draw(st.sampled_from(UNARY)), source)

    def binary(self):
        source = self.pick()
        self.add(
            self.widths[source], self.draw(st.sampled_from(BINARY)), source, self.pick(self.widths[source])
        )

    def product(self, width=None):
        source, width = self.pick(), width or self.draw(st.sampled_from([1, 3, 20, *self.widths]))
        weight, bias = self.weight(width, self.widths[source]), self.weight(width)
        forms = [
            lambda x: F.linear(x, weight, bias),
            lambda x: x @ weight.T,
            lambda x: x @ weight.T.contiguous(),
        ]
        return self.add(width, self.draw(st.sampled_from(forms)), source)

    def cut(self):
        source = self.pick()
        first = self.draw(st.integers(0, self.widths[source] - 1))
        width = self.draw(st.integers(1, self.widths[source] - first))
        self.add(width, lambda x: x[:, first : first + width], source)

    def join(self):
        sources = [self.pick() for _ in range(self.draw(st.integers(2, 3)))]
        if (width := sum(self.widths[source] for source in sources)) < 100:
            self.add(width, lambda *parts: torch.cat(parts, 1), *sources)

    def scale(self):
        width = self.widths[source := self.pick()]
        factor = self.weight(
            *self.draw(st.sampled_from([(), (width,), (self.batch, 1), (self.batch, width)]))
        )
        self.add(width, self.draw(st.sampled_from([lambda x: x * factor, lambda x: x + factor])), source)


@settings(max_examples=settings().max_examples * 2)
@given(st.data())
def test_random_cells(device, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    steps, batch, sizes = draw(st.integers(1, 10)), draw(st.integers(1, 9)), st.sampled_from([1, 3, 20])
    widths = draw(st.lists(sizes, min_size=2, max_size=4))
    with torch.device(device):
        input = torch.randn(steps, batch, widths[0], dtype=torch.float64, requires_grad=True)
        state = tuple(
            torch.randn(batch, w, dtype=torch.float64, requires_grad=draw(st.booleans())) for w in widths[1:]
        )
        cell = RandomCell(draw, batch, widths, widths[1:])
        options = {
            name: torch.rand(steps, batch) < 0.6 for name in ("mask", "reset") if draw(st.integers(0, 3)) == 0
        }
    if draw(st.integers(0, 3)) == 0:
        options["lengths"] = torch.randint(steps + 1, (batch,)).tolist()
    plan = {
        name: draw(st.integers(1, 2)) for name in ("row_teams", "unit_slices", "block_rows", "chunk_steps")
    }
    with _native.force_plan(**plan if draw(st.booleans()) else {}, packed=draw(st.booleans())):
        options |= {"reverse": draw(st.booleans()), "order": draw(st.sampled_from([1, 1, 2]))}
        assert_scans_as_the_loop(cell, input, state, cell.weights, tolerance=1e-9, **options)
