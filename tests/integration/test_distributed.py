"""DDP and FSDP2 under torchrun. Run as a script, this file is one of the two workers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from namesakes import Tagger, assert_same, example, loss_of
from torch import nn

import fused_rnn

CASES = [(wrapper, name) for wrapper in ("ddp", "fsdp") for name in ("LSTM", "GRU", "RNN")]


def gradients_after_a_step(model, inputs):
    """The step makes the second pass read weights that FSDP has freed and gathered again."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        optimizer.step()
        optimizer.zero_grad()
        (sum(loss_of(model(input)) for input in inputs) / len(inputs)).backward()
    return [parameter.grad for parameter in model.parameters()]


def problem(library, name):
    return Tagger(library, name, num_layers=2, bidirectional=True), [example(name), example(name)]


def work(path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    mesh, found = init_device_mesh("cpu", (2,)), {}
    for wrapper, name in CASES:
        model, inputs = problem(fused_rnn, name)
        if wrapper == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            fully_shard(model.rnn, mesh=mesh)
            fully_shard(model, mesh=mesh)
        gradients = gradients_after_a_step(model, [inputs[dist.get_rank()]])
        found[wrapper, name] = gradients if wrapper == "ddp" else [part.full_tensor() for part in gradients]
    if dist.get_rank() == 0:
        torch.save(found, path)
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def distributed_gradients(tmp_path_factory):
    path = tmp_path_factory.mktemp("distributed") / "gradients.pt"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    folders = [Path(fused_rnn.__file__).parents[1], Path(__file__).parents[1] / "support"]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    subprocess.run([*torchrun, *loopback, __file__, str(path)], env=environment, check=True, timeout=300)
    return torch.load(path)


@pytest.mark.parametrize(("wrapper", "name"), CASES)
def test_two_processes_give_the_gradients_of_one(distributed_gradients, wrapper, name):
    assert_same(distributed_gradients[wrapper, name], gradients_after_a_step(*problem(nn, name)))


if __name__ == "__main__":
    work(sys.argv[1])
