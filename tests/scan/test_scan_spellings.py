"""The many ways to write one thing are all fused, also where sizes are 1 or happen to be equal."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from own_cells import assert_scans_as_the_loop

from fused_rnn import explain, scan

# h is (B, H) and v is (B, N, D), with H = N * D. w is (H, H), r is (N, D, D), and g is (2, N, D, D).
SPELLINGS = """
(w @ h.T).T; torch.mm(w, h.t()).t(); (w @ h.mT + w[:, :1] + w.T @ x.T).tanh().T
torch.addmm(w[:, :1], w, h.T).T; (w @ h.unsqueeze(-1)).squeeze(-1); h * (h @ w[0])[:, None]
h * torch.mv(h, w[0]).unsqueeze(1)
F.linear(h.unsqueeze(0), w, w[0]).squeeze(0); torch.einsum("oi,bi->bo", w, h)
torch.einsum("...i,io->...o", [h, w]); torch.bmm(v.transpose(0, 1), r).transpose(0, 1)
torch.baddbmm(r[:, :1], v.permute(1, 0, 2), r).permute(1, 0, 2); v.unsqueeze(2) @ r; r @ v[..., None]
torch.einsum("bnd,nde->bne", v, r); torch.einsum("noi,...ni->...no", r, v)
torch.einsum("bnd,gned->bgne", v, g)[:, 1]; torch.einsum("bnd,gnde->gbne", v, g)[1]
torch.einsum("bnd,ndge->bgne", v, g.permute(1, 2, 0, 3))[:, 0]
torch.einsum("bnd,ngde->bnge", v, g.transpose(0, 1))[:, :, 1]
v * torch.einsum("bnd,nd->bn", v, r[:, 0])[..., None]; (h @ torch.stack([w, w.T]))[1]; v[:, :1, None] @ r
torch.mul(*torch.stack([h, x]).sigmoid().unbind()); h[None][0] * w[:1]; (h[None] * x.new_ones(1, B, H))[0]
torch.chunk(input=torch.cat(tensors=[h, x], axis=1), chunks=2, dim=1)[1]; h * h.sum(axis=1, keepdims=True)
h * x.new_tensor(2.0); h.type(x.type()); torch.as_tensor(h).cpu(); h * x.new_empty(H).fill_(2)
torch.zeros_like(h).add_(h).mul_(2); (z := w[:1].expand(B, H).clone()) * x.detach() + z.add_(h)
(z := torch.ones(B, H)) * x.detach() + z.mul_(3) * h; (h > 0) * (x > 0) * h; (h > 0).int() * x
(h > 0).to(h).mul_(2) * x; F.dropout(h, 0.5, False, True); torch.logaddexp(h, x); F.hardshrink(h)
torch.logaddexp(h, torch.tensor(-torch.inf)); h.log_softmax(1); h * h.isfinite() * ~x.isinf()
F.batch_norm(h, w[0].detach(), w[0].detach().exp(), w[-1], w[0])
torch.addmm(h, x, w, beta=0.9, alpha=2); torch.mm(input=h, mat2=w); torch.einsum("bi,ij", h, w)
torch.tensordot(h, w, 1); torch.tensordot(v, r[0], ([2], [1]))
torch.layer_norm(h, [H], w[0], w[1], 0.1, False)
h * torch.sub(*torch.var_mean(h, 1, keepdim=True)); h * torch.sub(*torch.std_mean(h, -1, False, True))
torch.stack([h, x]).sum(0); torch.stack([h, x], 1).mean(1); v * v.mean(1, True, dtype=v.dtype)
torch.stack([h, x]).mean(0, keepdim=True)[0]; (h[:, :, None] * w).sum(1); torch.column_stack([h, x])[:, H:]
torch.dstack([h, x])[..., 0].fliplr(); torch.atleast_2d(h).swapdims(0, 1).moveaxis(0, 1)
(z := h * x).__setitem__(z > 0, 0) or z; (z := torch.zeros_like(h)).__setitem__(h > 0, 1.0) or z * x
(z := h > 0).__setitem__(x > 0, 2) or z * x; (h > 0).masked_fill(x > 0, -0.5) * x
(x.detach() / -(h > 0).long()).atan() * x; (x.detach() / ((h > 0).int() * -2)).atan() * x
"""


@pytest.mark.parametrize("spelling", SPELLINGS.strip().replace("\n", "; ").split("; "))
def test_spelling(spelling):
    for batch, heads, units in (4, 2, 2), (2, 2, 2), (1, 2, 3), (3, 1, 2):
        hidden = heads * units
        shapes = (3, batch, hidden), (batch, hidden), (hidden, hidden), (2, heads, units, units)
        input, state, w, g = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes)
        names = {"torch": torch, "F": F, "w": w, "g": g, "B": batch, "H": hidden}
        function = eval(f"lambda x, h, v, r: {spelling}", names)

        def cell(x, h, function=function, g=g):
            return torch.tanh(x + function(x, h, h.view(len(h), *g.shape[1:3]), g[0]).reshape(h.shape))

        mask = torch.rand(3, batch) < 0.7 if batch == 2 else None
        assert_scans_as_the_loop(cell, input, state, w, g, mask=mask)


@pytest.mark.filterwarnings("ignore:fused_rnn runs this cell")
def test_an_assigned_number_may_overflow():
    def cell(x, h):
        scores = x + h
        scores[x < 0] = -1e9
        return scores.sigmoid()

    input, state = torch.randn(1, 3, 4).half(), torch.zeros(3, 4).half()
    torch.testing.assert_close(scan(cell, input, state)[1], cell(input[0], state))


def random_move(rng, value):
    """A function of tensors shaped like `value`, which pays no heed to where the batch is."""
    rank, size = value.dim(), value.shape[-1]
    a, b, letters = rng.randrange(rank), rng.randrange(rank), "abcdefgh"[:rank]
    shared = rng.sample(letters, rng.randint(1, min(2, rank)))
    right = "".join(rng.sample([*shared, "z"], len(shared) + 1))
    result = "".join(rng.sample([axis for axis in letters + "z" if axis != shared[0]], rank))
    weight = torch.randn([2 if axis == "z" else value.shape[letters.index(axis)] for axis in right]).double()
    other = torch.randn([rng.choice([1, n]) for n in value.shape[a:]], dtype=torch.float64)
    matrix = torch.randn(*value.shape[a:-2], size, size, dtype=torch.float64)
    moves = [
        lambda x: x.transpose(a, b),
        lambda x: x.unsqueeze(a).squeeze(b),
        lambda x: x * other,
        lambda x: x.unsqueeze(a) * x.unsqueeze(b).sin(),
        lambda x: torch.stack([x, -x], a).select(b, 0),
        lambda x: torch.cat([x, x.cos()], a),
        lambda x: x - x.mean(a, keepdim=True),
        lambda x: x.sum(a),
        lambda x: x @ matrix,
        lambda x: F.linear(x, matrix.flatten(0, -2), matrix.flatten(0, -2)[:, 0]),
        lambda x: torch.einsum(f"{letters},{right}->{result}", x, weight),
    ]
    return rng.choice(moves)


@pytest.mark.filterwarnings("ignore:fused_rnn runs this cell")
def test_rows_are_never_mixed_up(count=300):
    fused_count = 0
    for seed in range(count):
        rng, _ = random.Random(seed), torch.manual_seed(seed)
        batch = rng.choice([1, 2, 2])
        input = torch.randn(2, batch, rng.randint(1, 2), 2, dtype=torch.float64, requires_grad=True)
        value, moves = input[0], []
        for _ in range(rng.randint(1, 4)):
            with contextlib.suppress(RuntimeError, IndexError, ValueError):  # the move does not fit
                value = (move := random_move(rng, value))(value)
                moves.append(move)
        if batch not in value.shape:
            continue
        axis = rng.choice([axis for axis, size in enumerate(value.shape) if size == batch])

        def cell(x, h, moves=moves, axis=axis):
            for move in moves:
                x = move(x)
            return (x.movedim(axis, 0).reshape(h.shape) + h).tanh()

        state = torch.randn(batch, value.numel() // batch, dtype=torch.float64)
        assert_scans_as_the_loop(cell, input, state, run=scan)
        fused_count += "Fused" in explain(cell, input, state)
    assert fused_count > count / 3
