"""torch.func, double backward and Opacus: against a plain training step of ours, and against the peer."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor, func, nn

from bench.cases import Case
from bench.results import Row
from bench.speed import Settings, WrongResult
from bench.timing import Call, median_seconds
from bench.workloads import Workload

Path = Callable[[nn.Module, Tensor], Call]  # a call returns one tensor, which is checked
FEW = 4  # stacked models, or rows of a Jacobian
_CHECKED = "weight_hh_l0"


def _loss(layer: nn.Module) -> Callable[[dict[str, Tensor], Tensor], Tensor]:
    return lambda weights, x: func.functional_call(layer, weights, x)[0].square().sum()


def _step(layer: nn.Module, x: Tensor) -> Call:
    """As for `grad`, the input wants no gradient."""
    return lambda: torch.autograd.grad(layer(x)[0].square().sum(), list(layer.parameters()))[1]


def _grad(layer: nn.Module, x: Tensor) -> Call:
    weights = layer.state_dict()
    return lambda: func.grad(_loss(layer))(weights, x)[_CHECKED]


def _vjp(layer: nn.Module, x: Tensor) -> Call:
    weights = layer.state_dict()

    def call() -> Tensor:
        output, pull = func.vjp(lambda w: func.functional_call(layer, w, x)[0], weights)
        return pull(output)[0][_CHECKED]

    return call


def _per_sample(layer: nn.Module, x: Tensor) -> Call:
    gradient, weights = func.vmap(func.grad(_loss(layer)), (None, 1)), layer.state_dict()
    return lambda: gradient(weights, x)[_CHECKED]


def _jacrev(layer: nn.Module, x: Tensor) -> Call:
    return torch.no_grad()(lambda: func.jacrev(lambda x: layer(x)[0][-1, :, :FEW].sum(0))(x)[:, -1])


def _stacked(layer: nn.Module, x: Tensor) -> Call:
    """torch.nn fails under vmap, so it gets a loop."""
    weights = layer.state_dict()
    if type(layer).__module__ != "fused_rnn":
        return lambda: torch.stack([_loss(layer)(weights, x) for _ in range(FEW)])
    stacked = {name: torch.stack([weight] * FEW) for name, weight in weights.items()}
    return lambda: func.vmap(_loss(layer), (0, None))(stacked, x)


def _jvp(layer: nn.Module, x: Tensor) -> Call:
    return torch.no_grad()(lambda: func.jvp(layer, (x,), (x,))[1][0])


def _hessian(layer: nn.Module, x: Tensor) -> Call:
    """By the scales of a few inputs, since the whole of it would not fit in memory."""
    loss, weights = _loss(layer), layer.state_dict()
    hessian = func.hessian(lambda s: loss(weights, x * s.repeat(x.shape[-1])[: x.shape[-1]]))
    return lambda: hessian(torch.ones(FEW))


def _penalty(layer: nn.Module, x: Tensor) -> Call:
    x = x.clone().requires_grad_()

    def call() -> Tensor:
        (slope,) = torch.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))[1]

    return call


def _opacus(layer: nn.Module, x: Tensor) -> Call:
    """torch.nn's layer is replaced by Opacus's own."""
    import opacus

    if type(layer).__module__ != "fused_rnn":
        sizes = layer.input_size, layer.hidden_size, layer.num_layers
        own = getattr(opacus.layers, f"DP{type(layer).__name__}")(*sizes, bidirectional=layer.bidirectional)
        own.load_state_dict(layer.state_dict())
        layer = own
    wrapped = opacus.GradSampleModule(layer, batch_first=False, loss_reduction="sum")

    def call() -> Tensor:
        wrapped.zero_grad(set_to_none=True)
        wrapped(x)[0].square().sum().backward()
        return getattr(layer, _CHECKED).grad_sample

    return call


PATHS: dict[str, Path] = {
    "grad": _grad,
    "vjp": _vjp,
    "per_sample": _per_sample,
    "jacrev": _jacrev,
    "stacked_weights": _stacked,
    "jvp": _jvp,
    "hessian": _hessian,
    "double_backward": _penalty,
    **({"opacus": _opacus} if find_spec("opacus") else {}),
}


def measure(case: Case, settings: Settings) -> Row:
    torch.set_num_threads(settings.threads)
    work, plain = Workload(case, settings.device), Workload(case, settings.device)
    path, x = PATHS[case.variant], work.input.detach()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # vmap's slow fallbacks for torch.nn, and Opacus's hooks
        calls = {"ours": path(work.layer, x), "baseline": _step(plain.layer, x)}
        if "torch" in settings.peers and (peer := _first_that_runs(path(work.torch_layer, x))):
            calls["opacus" if case.variant == "opacus" else "torch"], expected = peer
            error = ((calls["ours"]() - expected).norm() / expected.norm()).item()
            if not error <= 1e-3:
                raise WrongResult(f"{case}: ours differs from the peer by {error:.1e}")
        times = median_seconds(calls, settings.seconds, settings.device)
    microseconds = {name: 1e6 * seconds for name, seconds in times.items()}
    return Row(case, microseconds.pop("ours"), baseline=microseconds.pop("baseline"), peers=microseconds)


def _first_that_runs(call: Call) -> tuple[Call, Tensor] | None:
    """With its result. oneDNN's LSTM has no forward-mode rule, and under vmap torch.nn often fails."""
    for attempt in (call, torch.backends.mkldnn.flags(enabled=False)(call)):
        try:
            return attempt, attempt()
        except (RuntimeError, NotImplementedError):
            continue
    return None
