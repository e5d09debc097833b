"""The many ways to write one thing are all fused, also where sizes are 1 or happen to be equal."""

import pytest
import torch
import torch.nn.functional as F
from own_cells import assert_scans_as_the_loop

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
