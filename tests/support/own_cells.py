"""Cells as users write them, and the loop that scan must agree with."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import fused_rnn
from fused_rnn.cells import IndRNNCell, LiGRUCell, SLSTMCell


def loop(cell, input, state, reverse=False, batch_first=False, lengths=None, reset=None, mask=None):
    if batch_first:
        input, reset, mask = (t if t is None else t.transpose(0, 1) for t in (input, reset, mask))
    steps, live = len(input), torch.ones(input.shape[:2], dtype=torch.bool, device=input.device)
    live = live if mask is None else live & mask
    live = live if lengths is None else live & (torch.arange(steps)[:, None] < torch.tensor(lengths)).to(live)

    is_plain = lengths is None and reset is None and mask is None

    def choose(rows, chosen, other):
        return chosen if is_plain else torch.where(rows.view(-1, *[1] * (chosen.dim() - 1)), chosen, other)

    def cut(state, t):
        return state if reset is None else tree_map(lambda s: choose(~(reset[t] & live[t]), s, 0), state)

    outputs = [None] * steps
    for t in reversed(range(steps)) if reverse else range(steps):
        state = state if reverse else cut(state, t)
        new = cell(choose(live[t], input[t], 1), state)
        outputs[t] = choose(live[t], tree_leaves(new)[0], 0)
        state = tree_map(lambda after, before, t=t: choose(live[t], after, before), new, state)
        state = cut(state, t) if reverse and t else state
    return torch.stack(outputs, int(batch_first)), state


def fused(*arguments, **keywords):
    """scan, which must not fall back."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fused_rnn runs this cell")
        return fused_rnn.scan(*arguments, **keywords)


def with_gradients(run, cell, input, state, *others, order=1, **keywords):
    """The results, and the gradients of a loss that weighs every element differently."""
    leaves = [
        *tree_leaves((input, state, others)),
        *(cell.parameters() if isinstance(cell, nn.Module) else ()),
    ]
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    found = [tree_leaves(run(cell, input, state, **keywords))]
    for left in reversed(range(order)):
        weighted = [part.flatten() * torch.arange(part.numel()).cos().to(part) for part in found[-1]]
        loss = sum(part.sum() for part in weighted)
        loss = loss + sum(leaf[..., None][..., :0].sin().sum() for leaf in leaves)  # so that there is a graph
        found.append(torch.autograd.grad(loss, leaves, create_graph=left > 0, materialize_grads=True))
    return found


def assert_scans_as_the_loop(cell, input, state, *others, run=fused, tolerance=None, **keywords):
    tolerance = tolerance or (1e-10 if input.dtype == torch.float64 else 2e-4)
    actual, expected = (with_gradients(f, cell, input, state, *others, **keywords) for f in (run, loop))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def parameter(*shape):
    return nn.Parameter(torch.randn(shape) / (max(shape) ** 0.5 if len(shape) > 1 else 3))


class LSTM(nn.Module):
    states = 2

    def __init__(self, inputs, hidden):
        super().__init__()
        self.ih, self.hh = nn.Linear(inputs, 4 * hidden), nn.Linear(hidden, 4 * hidden)

    def forward(self, x, state):
        h, c = state
        i, f, g, o = (self.ih(x) + self.hh(h)).chunk(4, 1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c


class NormLSTM(nn.Module):
    """One matrix over cat([x, h]), slices, and layer norm."""

    states = 2

    def __init__(self, inputs, hidden):
        super().__init__()
        self.weight, self.hidden = parameter(inputs + hidden, 4 * hidden), hidden
        self.norm, self.norm_c = nn.LayerNorm(4 * hidden), nn.LayerNorm(hidden)
        nn.init.uniform_(self.norm.weight, 0.2, 0.6)

    def forward(self, x, state):
        (h, c), n = state, self.hidden
        gates = self.norm(torch.cat([x, h], -1) @ self.weight)
        ifo, g = gates[:, : 3 * n].sigmoid(), gates[..., 3 * n :].tanh()
        c = ifo[:, n : 2 * n] * c + ifo[:, :n] * g
        return ifo[:, -n:] * self.norm_c(c).tanh(), c


class GRU(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.w, self.u, self.b = (
            parameter(3 * hidden, inputs),
            parameter(3 * hidden, hidden),
            parameter(3 * hidden),
        )

    def forward(self, x, h):
        a_r, a_z, a_n = F.linear(x, self.w, self.b).split(h.size(1), dim=1)
        e_r, e_z, e_n = torch.split(h @ self.u.t(), h.shape[-1], -1)
        z = torch.sigmoid(a_z + e_z)
        return (1 - z) * torch.tanh(a_n + torch.sigmoid(a_r + e_r) * e_n) + z * h


class TextbookGRU(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.r, self.z, self.n = (nn.Linear(inputs + hidden, hidden) for _ in range(3))

    def forward(self, x, h):
        both = torch.cat((x, h), dim=1)
        r, z = self.r(both).sigmoid(), self.z(both).sigmoid_()
        return torch.lerp(h, self.n(torch.cat((x, r * h), dim=1)).tanh(), z)


class MGU(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.w, self.u, self.b = (
            parameter(2, inputs, hidden),
            parameter(2, hidden, hidden),
            parameter(2, hidden),
        )

    def forward(self, x, h):
        f = torch.sigmoid(torch.addmm(self.b[0], x, self.w[0]) + h.mm(self.u[0]))
        n = torch.tanh(x @ self.w[1] + torch.matmul(f * h, self.u[1]) + self.b[1])
        return h + f * (n - h)


class SRU(nn.Module):
    states = 2

    def __init__(self, inputs, hidden):
        super().__init__()
        self.linear, self.v = nn.Linear(inputs, 4 * hidden), parameter(2, hidden)

    def forward(self, x, state):
        (_, c), (u, f, r, skip) = state, self.linear(x).view(len(x), 4, -1).unbind(1)
        f, r = torch.sigmoid(f + self.v[0] * c), torch.sigmoid(r + self.v[1] * c)
        c = f * c + (1.0 - f) * u
        return r * c + (1 - r) * skip, c


class MinGRU(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.gate, self.candidate = nn.Linear(inputs, hidden), nn.Linear(inputs, hidden)

    def forward(self, x, h):
        z = torch.sigmoid(self.gate(x))
        return (1 - z) * h + z * self.candidate(x)


class CoRNN(nn.Module):
    states = 2

    def __init__(self, inputs, hidden):
        super().__init__()
        self.linear, self.dt, self.gamma = nn.Linear(inputs + 2 * hidden, hidden), 0.2, parameter(1)

    def forward(self, x, state):
        y, z = state
        z = z + self.dt * (torch.tanh(self.linear(torch.cat((x, z, y), 1))) - self.gamma.exp() * y - 0.5 * z)
        return y + self.dt * z, z


class Spiking(nn.Module):
    """Leaky integrate-and-fire, with a surrogate gradient."""

    states = 2

    def __init__(self, inputs, hidden):
        super().__init__()
        self.input, self.recurrent = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden, bias=False)
        self.leak = nn.Parameter(torch.tensor(1.0))

    def forward(self, x, state):
        spikes, v = state
        v = torch.sigmoid(self.leak) * v * (1 - spikes.detach()) + self.input(x) + self.recurrent(spikes)
        soft = torch.sigmoid(4 * (v - 0.5))
        return (v > 0.5).to(v.dtype) + (soft - soft.detach()), v


class Deep(nn.Module):
    """A chain of products of the input, torch's own cell and ours, and a product for the output alone."""

    states = 3

    def __init__(self, inputs, hidden):
        super().__init__()
        self.before = nn.Sequential(
            nn.Linear(inputs, 7), nn.ReLU(inplace=True), nn.Dropout(0.0), nn.Linear(7, 5)
        )
        self.first, self.second = nn.GRUCell(5, hidden), fused_rnn.GRUCell(hidden, hidden, layer_norm=True)
        nn.init.constant_(self.second.ln_gain_hh, 0.3)
        self.after = nn.Linear(hidden, hidden)

    def forward(self, x, state):
        lower = self.first(self.before(x), state[1])
        upper = self.second(lower, state[2])
        return self.after(upper) * state[1], lower, upper


class SLSTM(SLSTMCell):
    states = 4

    def __init__(self, inputs, hidden):
        super().__init__(inputs, hidden, next(heads for heads in (4, 3, 2, 1) if hidden % heads == 0))


CELLS = {
    cell.__name__: cell
    for cell in (
        LSTM,
        NormLSTM,
        GRU,
        TextbookGRU,
        MGU,
        SRU,
        MinGRU,
        CoRNN,
        Spiking,
        Deep,
        SLSTM,
        LiGRUCell,
        IndRNNCell,
    )
}


def problem(name, steps=7, batch=3, inputs=4, hidden=6, dtype=torch.float64, device="cpu"):
    """A cell, its input and its state, all of which want gradients."""
    torch.manual_seed(0)
    cell = CELLS[name](inputs, hidden).to(device, dtype)
    input = torch.randn(steps, batch, inputs).to(device, dtype).requires_grad_()
    parts = [(0.5 + torch.rand(batch, hidden)).to(device, dtype) for _ in range(getattr(cell, "states", 1))]
    state = tuple(part.requires_grad_() for part in parts)
    return cell, input, state if len(state) > 1 else state[0]
