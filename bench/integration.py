"""The ways that PyTorch wraps a module, each timed on ours and on torch.nn where that runs."""

import io
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, func, nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from bench.cases import Case
from bench.results import Row
from bench.speed import Settings, WrongResult
from bench.timing import Call, median_seconds
from bench.workloads import Workload

Path = Callable[[nn.Module, Tensor], Call]  # a call returns one tensor, which is checked


def _trained(layer: nn.Module, x: Tensor, run: Callable | None = None) -> Call:
    leaves, run = [x, *layer.parameters()], layer if run is None else run
    return lambda: torch.autograd.grad(run(x)[0].square().sum(), leaves)[0]


def _fullgraph(layer: nn.Module, x: Tensor) -> Call:
    call = _trained(layer, x, torch.compile(layer, fullgraph=True))
    with torch._dynamo.config.patch(allow_rnn=True):
        call()
    return call


def _autocast(layer: nn.Module, x: Tensor) -> Call:
    return _trained(layer, x, torch.autocast("cpu", torch.bfloat16)(layer.forward))


def _scripted(layer: nn.Module, x: Tensor) -> Call:
    return _trained(torch.jit.script(_Parent(layer)), x)


class _Parent(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.layer(x)[0],)


def _onnx(layer: nn.Module, x: Tensor) -> Call:
    """In ONNX Runtime. torch.nn's file comes from the legacy exporter, which gives it the standard node."""
    import onnxruntime

    if type(layer).__module__ == "fused_rnn":
        model = torch.onnx.export(_Parent(layer).eval(), (x,), verbose=False).model_proto.SerializeToString()
    else:
        torch.onnx.export(_Parent(layer), (x,), file := io.BytesIO(), dynamo=False)
        model = file.getvalue()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options)
    feed = {session.get_inputs()[0].name: x.detach().numpy()}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def _vmap(layer: nn.Module, x: Tensor) -> Call:
    return torch.no_grad()(lambda: func.vmap(layer, 1)(x)[0])


FUSED: dict[str, Path] = {
    "compile": lambda layer, x: _trained(layer, x, torch.compile(layer)),
    "fullgraph": _fullgraph,
    "export": lambda layer, x: _trained(torch.export.export(layer, (x,)).module(), x),
    "autocast": _autocast,
    "weight_norm": lambda layer, x: _trained(parametrizations.weight_norm(layer, "weight_hh_l0"), x),
    "checkpoint": lambda layer, x: _trained(layer, x, lambda x: checkpoint(layer, x, use_reentrant=False)),
    "functional_call": lambda layer, x: _trained(
        layer, x, lambda x: func.functional_call(layer, dict(layer.named_parameters()), x)
    ),
    "vmap": _vmap,
    "fx": lambda layer, x: _trained(torch.fx.symbolic_trace(_Parent(layer)), x),
}
NOT_OUR_KERNELS: dict[str, Path] = {
    "jit_trace": lambda layer, x: _trained(torch.jit.trace(layer, x), x),
    "jit_script": _scripted,
    "onnx": _onnx,
}
PATHS = FUSED | NOT_OUR_KERNELS


def measure(case: Case, settings: Settings) -> Row:
    """The baseline is a plain training step of ours."""
    torch.set_num_threads(settings.threads)
    torch.compiler.reset()
    work, plain = Workload(case, settings.device), Workload(case, settings.device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # deprecations, and vmap's slow fallbacks for torch.nn
        calls = {
            "ours": PATHS[case.variant](work.layer, work.input),
            "baseline": _trained(plain.layer, plain.input),
        }
        actual = calls["ours"]()
        if "torch" in settings.peers and (theirs := _on_torch_nn(case, work)):
            calls["torch"], expected = theirs, theirs()
            error = ((actual - expected).norm() / expected.norm()).item()
            if not error <= (1e-1 if case.variant == "autocast" else 1e-3):
                raise WrongResult(f"{case}: ours differs from PyTorch by {error:.1e}")
        times = median_seconds(calls, settings.seconds, settings.device)
    microseconds = {name: 1e6 * seconds for name, seconds in times.items()}
    return Row(case, microseconds.pop("ours"), baseline=microseconds.pop("baseline"), peers=microseconds)


def _on_torch_nn(case: Case, work: Workload) -> Call | None:
    """None where torch.nn fails."""
    # With fullgraph it fails in backward, or unrolls every step for minutes; so it gets the graph break.
    path = PATHS["compile" if case.variant == "fullgraph" else case.variant]
    try:
        call = path(work.torch_layer, work.input)
        call()
    except (RuntimeError, NotImplementedError):
        return None
    return call
