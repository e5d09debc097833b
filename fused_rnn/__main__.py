"""python -m fused_rnn: versions, instruction set, a quick self-check and each CUDA schedule's verdict."""

import itertools
import platform
import sys
import warnings

import torch

import fused_rnn
from fused_rnn import _cuda_backend, _native

LAYERS = ("LSTM", "GRU", "RNN")
TOLERANCE = 1e-4  # float32 gives about 1e-7; a broken build gives far more
TF32_TOLERANCE = 5e-3


def largest_error(name: str, device: str) -> float:
    """The output's and every gradient's relative error in float32, against the float64 reference."""
    layer = getattr(fused_rnn, name)(13, 37, num_layers=2, bidirectional=True)
    input, weighting = torch.randn(11, 5, 13), torch.randn(11, 5, 74)
    results = []
    for module, dtype, where in (
        (fused_rnn.functional, torch.float32, device),
        (fused_rnn.reference, torch.float64, "cpu"),
    ):
        weights = {key: value.to(where, dtype).requires_grad_() for key, value in layer.state_dict().items()}
        own_input = input.to(where, dtype, copy=True).requires_grad_()
        output, _ = getattr(module, name.lower())(own_input, weights)
        gradients = torch.autograd.grad(output, [own_input, *weights.values()], weighting.to(output))
        results.append([tensor.detach().cpu().double() for tensor in (output, *gradients)])
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(*results, strict=True)]).max())


def check_layers(device: str) -> bool:
    passed = True
    for name in LAYERS:
        error = largest_error(name, device)
        within = error < (TOLERANCE if device == "cpu" else TF32_TOLERANCE)
        print(f"self-check, {name} on {device}: {'ok' if within else 'FAILED'} (error {error:.0e})")
        passed &= within
    return passed


def check_schedules(device: str, index: int, dtypes: list[torch.dtype]) -> bool:
    """Trains each layer for a step on each schedule, which makes it prove itself, and prints the verdicts."""
    passed = True
    for schedule in _cuda_backend.SCHEDULES:
        error = ""
        with _cuda_backend.force_schedule(schedule), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fused_rnn: the CUDA schedule")  # the verdict says the same
            try:
                for name, dtype in itertools.product(LAYERS, dtypes):
                    layer = getattr(fused_rnn, name)(13, 37).to(device, dtype)
                    layer(torch.ones(4, 2, 13, device=device, dtype=dtype))[0].sum().backward()
            except RuntimeError as raised:
                error = str(raised)
        proofs, failure = _cuda_backend.verdict(schedule, index)
        failure = failure or error
        verdict = (
            f"FAILED: {failure}" if failure else f"ok ({proofs} proofs)" if proofs else "not on this card"
        )
        print(f"schedule {schedule} on {device}: {verdict}")
        passed &= not failure
    return passed


def check_card(index: int) -> bool:
    device = f"cuda:{index}"
    if reason := _cuda_backend.why_unusable(torch.device(device)):
        print(f"no kernels on {device}: {reason}")
        return True
    has_bfloat16 = torch.cuda.get_device_capability(index)[0] >= 8
    dtypes = [torch.float32, torch.float16, *[torch.bfloat16] * has_bfloat16]
    return check_schedules(device, index, dtypes) and check_layers(device)


def main() -> int:
    threads = torch.get_num_threads() if _native._C.has_openmp else "1 (this torch has no OpenMP runtime)"
    print(f"fused_rnn {fused_rnn.__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"compiler: {_native._C.compiler}")
    print(f"instruction set: {_native.instruction_sets()[0]} on {platform.machine()}")
    print(f"threads: {threads}")
    print(f"CUDA: {_cuda_backend.status()}")
    torch.manual_seed(0)
    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return 0 if all([check_layers("cpu"), *map(check_card, cards)]) else 1


if __name__ == "__main__":
    sys.exit(main())
