"""Imports the package as if torch had lost one private name, for each name given, and checks its results."""

import operator
import os
import sys
import traceback

import torch
import torch._dynamo  # once, rather than in each child
from torch import nn
from torch.autograd import forward_ad


def import_without(path):
    """torch itself needs the name back afterwards."""
    owner, _, name = f"torch.{path}".rpartition(".")
    owner = operator.attrgetter(owner)(sys.modules[__name__])
    value = getattr(owner, name)
    delattr(owner, name)
    import fused_rnn

    setattr(owner, name, value)
    return fused_rnn


def results_of(library):
    torch.manual_seed(0)
    layer, cell = library.GRU(3, 5, 2, batch_first=True), library.LSTMCell(3, 5)
    x = torch.randn(4, 6, 3, requires_grad=True)

    def loss(x):
        return layer(x)[0].sin().sum() + cell(x[0])[1].sin().sum()

    def gradients(total, **options):
        return torch.autograd.grad(total, [x, *layer.parameters(), *cell.parameters()], **options)

    results = {"backward": gradients(loss(x)), "func": torch.func.grad(loss)(x)}
    samples = torch.func.grad(lambda w, x: torch.func.functional_call(layer, w, x)[0].sin().sum())
    weights = dict(layer.named_parameters())
    if library is nn:
        results["samples"] = torch.stack([samples(weights, row)["weight_hh_l0"] for row in x])
    else:
        results["samples"] = torch.vmap(samples, (None, 0))(weights, x)["weight_hh_l0"]
    results["double"] = gradients(gradients(loss(x), create_graph=True)[0].square().sum())
    with forward_ad.dual_level():
        results["tangent"] = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.double, torch.Tensor.float):
        results["hooks"] = gradients(loss(x))
    with torch.profiler.profile():
        results["watched"] = gradients(loss(x))
    with torch.no_grad():
        results["inference"] = loss(x)
        results["traced"] = torch.jit.trace(layer, x)(x[:2])
    results["compiled"] = gradients(torch.compile(loss, backend="eager")(x))
    with torch.autocast("cpu"):
        assert layer(x)[0].dtype == torch.bfloat16 or library is nn
    if library is nn:
        results["mapped"] = torch.stack([layer(part)[0] for part in (x, 2 * x)])
        results["reset"] = layer(x)
    else:
        results["mapped"] = torch.vmap(layer)(torch.stack([x, 2 * x]))[0]
        with torch.profiler.profile():
            results["reset"] = layer(x, reset=torch.zeros(4, 6))
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)  # threads do not survive a fork
    expected, failures = results_of(nn), 0
    for path in sys.argv[1:]:
        if child := os.fork():
            failures += os.waitpid(child, 0)[1] != 0
            continue
        try:
            torch.testing.assert_close(results_of(import_without(path)), expected, rtol=1e-4, atol=1e-4)
        except BaseException:
            print(f"without {path}:", traceback.format_exc(), file=sys.stderr, flush=True)
            os._exit(1)
        os._exit(0)
    sys.exit(failures)
