"""python -m fused_rnn: versions, instruction set, CUDA status and a quick self-check."""

import platform
import sys

import torch

import fused_rnn
from fused_rnn import _cuda_backend, _native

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


def main() -> int:
    threads = torch.get_num_threads() if _native._C.has_openmp else "1 (this torch has no OpenMP runtime)"
    print(f"fused_rnn {fused_rnn.__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"compiler: {_native._C.compiler}")
    print(f"instruction set: {_native.instruction_sets()[0]} on {platform.machine()}")
    print(f"threads: {threads}")
    print(f"CUDA: {_cuda_backend.status()}")
    torch.manual_seed(0)
    passed = True
    for device in ["cpu", "cuda"] if _cuda_backend.extension and torch.cuda.is_available() else ["cpu"]:
        for name in ("LSTM", "GRU", "RNN"):
            error = largest_error(name, device)
            within = error < (TF32_TOLERANCE if device == "cuda" else TOLERANCE)
            print(f"self-check, {name} on {device}: {'ok' if within else 'FAILED'} (error {error:.0e})")
            passed &= within
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
