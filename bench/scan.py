"""scan against the Python loop and jax.lax.scan, and the layers' mask against the plain layer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_rnn
from bench.cases import Case
from bench.own_cells import OWN_CELLS, OwnCell
from bench.results import Row
from bench.speed import Settings, _check, _seeded
from bench.timing import Call, median_seconds
from bench.workloads import Workload

_SAME = ("sigmoid", "tanh", "exp", "maximum", "relu", "detach")
_TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in _SAME},
    affine=lambda x, w, b: torch.addmm(b, x, w),
    chunk=lambda x, count: x.chunk(count, -1),
    cat=lambda parts: torch.cat(parts, 1),
    layer_norm=lambda x, gain, shift: F.layer_norm(x, gain.shape, gain, shift),
    logsigmoid=F.logsigmoid,
    block_linear=fused_rnn.block_linear,
)


def measure(case: Case, settings: Settings) -> Row:
    torch.set_num_threads(settings.threads)
    with torch.inference_mode(not case.training):
        calls = _mask_calls(case, settings) if case.variant == "mask" else _scan_calls(case, settings)
        times = median_seconds(calls, settings.seconds, settings.device)
    microseconds = {name: 1e6 * seconds for name, seconds in times.items()}
    return Row(
        case, microseconds.pop("ours"), baseline=microseconds.pop("baseline", None), peers=microseconds
    )


def _mask_calls(case: Case, settings: Settings) -> dict[str, Call]:
    """A tenth of the steps are masked, half of those as left padding."""
    work = Workload(case, settings.device)
    starts = torch.linspace(0, 0.1 * case.steps, case.batch)
    mask = (torch.rand(case.steps, case.batch) > 0.05) & (torch.arange(case.steps).unsqueeze(1) >= starts)
    return {
        "ours": work._call(work.layer, work._forward(work.layer, mask=mask.to(settings.device))),
        "baseline": work.ours(),
    }


def _scan_calls(case: Case, settings: Settings) -> dict[str, Call]:
    torch.manual_seed(0)
    own, device = OWN_CELLS[case.variant], settings.device
    with torch.device(device):
        shapes = own.shapes(case.inputs, case.hidden)
        weights = {name: (torch.rand(shape) - 0.5) / case.hidden**0.5 for name, shape in shapes.items()}
        fixed = {"mask": F.dropout(torch.ones(case.batch, case.hidden), 0.2)}
        input, gradient = (torch.randn(case.steps, case.batch, width) for width in (case.inputs, case.hidden))
        state = tuple(torch.zeros(case.batch, case.hidden) for _ in range(own.states))
    leaves = [leaf.requires_grad_() for leaf in (input, *weights.values())]
    everything = weights | fixed

    def cell(x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return own.step(_TORCH, everything, x, *state)

    def train(run: Callable[..., tuple[Tensor, Any]]) -> tuple[Tensor, ...]:
        output, _ = run(cell, input, state)
        return output, *torch.autograd.grad(output, leaves, gradient)

    calls: dict[str, Call] = {"ours": partial(train, fused_rnn.scan), "torch": partial(train, _loop)}
    if "jax" in settings.peers and device == "cpu":
        calls["jax"] = _jax_call(own, input, weights, fixed, state, gradient)
    expected = _seeded(calls["torch"])
    # One spike that rounding flips changes all that follows it in its row.
    checked = case if case.variant != "spiking" else replace(case, dtype="bfloat16")
    for name, call in calls.items():
        _check(name, call, expected, checked, device)
    if case.variant == "lstm":
        calls["baseline"] = Workload(case, device).ours()
    return {name: call for name, call in calls.items() if name in ("ours", "baseline", *settings.peers)}


def _loop(cell: Any, input: Tensor, state: Any) -> tuple[Tensor, Any]:
    outputs = []
    for x in input:
        state = cell(x, state)
        outputs.append(state[0])
    return torch.stack(outputs), state


def _jax_call(own: OwnCell, *tensors: Any) -> Call:
    import jax
    import jax.numpy as jnp

    def layer_norm(x: Any, gain: Any, shift: Any) -> Any:
        return (x - x.mean(1, keepdims=True)) * jax.lax.rsqrt(x.var(1, keepdims=True) + 1e-5) * gain + shift

    functions = SimpleNamespace(
        **{name: getattr(jnp, name) for name in ("tanh", "exp", "maximum")},
        sigmoid=jax.nn.sigmoid,
        relu=jax.nn.relu,
        detach=jax.lax.stop_gradient,
        affine=lambda x, w, b: x @ w + b,
        chunk=lambda x, count: jnp.split(x, count, -1),
        cat=lambda parts: jnp.concatenate(parts, 1),
        layer_norm=layer_norm,
        logsigmoid=jax.nn.log_sigmoid,
        block_linear=lambda x, w: jnp.einsum("bhi,hoi->bho", x.reshape(len(x), len(w), -1), w),
    )
    names = list(tensors[1])

    @jax.jit
    def train(input: Any, weights: Any, fixed: Any, state: Any, gradient: Any) -> Any:
        def forward(input: Any, weights: Any) -> Any:
            def step(state: Any, x: Any) -> Any:
                state = own.step(functions, weights | fixed, x, *state)
                return state, state[0]

            return jax.lax.scan(step, state, input)[1]

        output, backward = jax.vjp(forward, input, weights)
        d_input, d_weights = backward(gradient)
        return output, d_input, *(d_weights[name] for name in names)

    arrays = jax.tree.map(lambda tensor: jnp.asarray(tensor.detach().numpy()), tensors)
    return lambda: tuple(map(torch.from_dlpack, jax.block_until_ready(train(*arrays))))
