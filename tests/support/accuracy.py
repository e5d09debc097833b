"""How close is close enough: a small multiple of PyTorch's own error against float64."""

import math
from functools import lru_cache

import torch
from problems import Trial
from torch.utils._python_dispatch import TorchDispatchMode

from fused_rnn import _native

MULTIPLE = 4
DRAWS = 4
LARGEST_SHARE = 0.1  # of a tensor's norm, that its allowance may be


class IllConditioned(AssertionError):
    """Rounding alone can move a tensor so far that a wrong one would pass. The problem needs other data."""


class RandomRounding(TorchDispatchMode):
    """Rounds every float64 result up or down to a dtype's precision: one way that a loop in it may err."""

    def __init__(self, dtype, device, seed):
        super().__init__()
        self.spacing = round(torch.finfo(dtype).eps / torch.finfo(torch.float64).eps)
        self.generator = torch.Generator(device).manual_seed(seed)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):  # these round as they sum, too
            result = op(*(argument.float() for argument in args)).double()
        else:
            result = op(*args, **kwargs or {})
        if not op.is_view and isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            bits = result.view(torch.int64)
            bits += torch.empty_like(bits).random_(self.spacing, generator=self.generator)
            bits &= -self.spacing
        return result


def distance(value, exact):
    return (value.double() - exact).norm().item()


@lru_cache(maxsize=256)
def exact_results(problem, device):
    return Trial(problem, device, torch.float64).run("reference")


@lru_cache(maxsize=1024)
def pytorch_errors(problem, device, draw):
    """Draw 0 is torch.nn in the problem's dtype, or for our own options the reference.

    Where a few roundings decide a tensor's error (a sum that cancels, a norm of a zero state), one run can
    be far too lucky. Later draws repeat the reference's loop with other roundings.
    """
    exact = exact_results(problem, device)
    if draw:
        trial = Trial(problem, device, torch.float64)
        with RandomRounding(problem.dtype, device, draw):
            results = trial.run("reference")
        # Rounding at random errs by that much more than rounding to nearest
        return {name: distance(results[name], exact[name]) / math.sqrt(2) for name in exact}
    # cuDNN draws other dropout masks, has no backward pass in eval mode, and refuses strided states
    beyond_cudnn = problem.features & {"dropout", "eval", "strided"}
    has_it = problem.torch_has_it and (device == "cpu" or not beyond_cudnn)
    results = Trial(problem, device).run("torch" if has_it else "reference")
    return {name: distance(results[name], exact[name]) for name in exact}


def allowances(problem, device, name):
    """Estimates of the error that a tensor may have, the cheapest first. An exact zero may have none."""
    norm = exact_results(problem, device)[name].norm().item()
    # Its terms may be near 1 and cancel. The wide types can spare four digits for that.
    size = norm + min(1, 1e4 * norm) if problem.dtype.itemsize > 2 else norm
    if problem.dtype == torch.float64:  # there is nothing finer to measure PyTorch with
        yield 1e-12 * size
        return
    yield MULTIPLE * size * torch.finfo(problem.dtype).eps / 2  # one rounding
    for draw in range(DRAWS + 1 if norm else 0):
        yield MULTIPLE * pytorch_errors(problem, device, draw)[name]


def assert_near_exact(runs, problem, device):
    """Each tensor gets the first allowance that it needs. A wrong one is reported before an unproved one."""
    exact, unproved = exact_results(problem, device), []
    for run, name, value in [(run, *item) for run, results in runs.items() for item in results.items()]:
        where = f"{name} {run} in {problem}, {problem.dtype}, seed {problem.seed}"
        assert (value.shape, value.dtype) == (exact[name].shape, problem.dtype), where
        error, norm, allowed = distance(value, exact[name]), exact[name].norm().item(), 0
        for allowance in allowances(problem, device, name):
            allowed = max(allowed, allowance)
            if error <= allowed:
                break
        assert error <= allowed, f"{where}: off by {error:.2e}, allowed {allowed:.2e}"
        if allowed > LARGEST_SHARE * norm:
            unproved.append(f"{where}: allowed {allowed:.2e}, of a norm of {norm:.2e}")
    if unproved:
        raise IllConditioned("\n".join(unproved))


def assert_accurate(problem, device="cpu", plan=None):
    """Checks every result and gradient, then the results without autograd, which is another kernel path."""
    exact, trial = exact_results(problem, device), Trial(problem, device)
    with _native.force_plan(**plan or {}):
        training = trial.run()
        with torch.no_grad():
            inference = trial.forward()
    assert training.keys() == exact.keys()
    assert_near_exact({"with autograd": training, "without autograd": inference}, problem, device)


def assert_same_bits(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
