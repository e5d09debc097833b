"""Data that breaks products with a shared scale, and TF32's error on it."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def relative_error(value, exact):
    return ((value.double() - exact).norm() / exact.norm()).item()


class RoundedProducts(TorchDispatchMode):
    """Rounds both operands of each float64 product, in either pass, to `bits` significant bits."""

    def __init__(self, bits):
        super().__init__()
        self.spacing = 1 << 53 - bits

    def round(self, operand):
        bits = operand.contiguous().view(torch.int64)
        return ((bits + self.spacing // 2) & -self.spacing).view(torch.float64)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            args = (*args[:-2], *map(self.round, args[-2:]))
        return op(*args, **kwargs or {})


def _scales(count, low, high):
    return torch.logspace(low, high, count)[torch.randperm(count)]


# Each edits a one-layer problem's tensors, by name. `gradient` is the output's.
def ordinary(t):
    pass


def raw_features(t):
    """As training leaves the weights."""
    scales = _scales(t["input"].shape[-1], -2, 3)
    t["input"] *= scales
    t["weight_ih_l0"] /= scales


def raw_features_at_the_start_of_training(t):
    t["input"] *= _scales(t["input"].shape[-1], -2, 3)


def one_huge_feature(t):
    t["input"][..., 3] *= 1e4


def one_outlier(t):
    t["input"][2, 1, 5] = 1e4


def one_outlying_weight(t):
    t["weight_ih_l0"][7, 5] = 1e3
    t["weight_hh_l0"][9, 2] = 30
    t["input"][::2, :, 5] = 0


def rows_of_many_sizes(t):
    scales = _scales(t["input"].shape[1], -6, 1)[:, None]
    t["input"] *= scales
    t["h0"] *= scales
    t["gradient"] *= scales.flip(0)
    t["bias_ih_l0"] *= 0
    t["bias_hh_l0"] *= 0


def units_of_many_sizes(t):
    for name in ("weight_ih_l0", "weight_hh_l0"):
        t[name] *= _scales(len(t[name]), -4, 0)[:, None]


def groups_of_features(t):
    """Half of the units see only the small half of the features."""
    half = t["input"].shape[-1] // 2
    t["input"][..., :half] *= 1e5
    t["weight_ih_l0"][::2, :half] = 0
    t["weight_ih_l0"][1::2, half:] = 0


def one_hot(t):
    t["input"].copy_(t["input"] == t["input"].amax(-1, keepdim=True))


def never_negative(t):
    t["input"].uniform_()


def all_alike(t):
    """Every product has one sign, and the largest sum."""
    t["input"].fill_(0.37)
    t["weight_ih_l0"].fill_(1.3 / t["input"].shape[-1])


def large_h0(t):
    t["h0"] *= 300


def vanishing_gradients(t):
    t["gradient"][:-1] = 0
    t["gradient"] *= 1e-22


def huge_gradients(t):
    t["gradient"] *= 1e24


KINDS = [
    ordinary,
    raw_features,
    raw_features_at_the_start_of_training,
    one_huge_feature,
    one_outlier,
    one_outlying_weight,
    rows_of_many_sizes,
    units_of_many_sizes,
    groups_of_features,
    one_hot,
    never_negative,
    all_alike,
    large_h0,
    vanishing_gradients,
    huge_gradients,
]


def tensors_for(layer, kind, steps, batch):
    tensors = {name: value.detach().clone() for name, value in layer.named_parameters()}
    tensors["input"] = torch.randn(steps, batch, layer.input_size)
    tensors["h0"] = 0.3 * torch.randn(1, batch, layer.hidden_size)
    tensors["gradient"] = torch.randn(steps, batch, layer.hidden_size)
    kind(tensors)
    return tensors


def state_for(layer, h0):
    return (h0, torch.zeros_like(h0)) if layer.mode == "LSTM" else h0
