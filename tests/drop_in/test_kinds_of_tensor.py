"""Subclasses, sparse tensors, DTensors and mixed dtypes, wherever torch.nn takes them."""

import pytest
import torch
from namesakes import (
    CELLS,
    INPUTS,
    assert_same,
    build,
    each_cell,
    each_class,
    each_layer,
    example,
    floats,
    outcome,
    pair,
    random_state,
)
from torch import distributed, nn
from torch.distributed.tensor import DTensor, Replicate, distribute_module, init_device_mesh
from torch.utils._pytree import tree_map

import fused_rnn


class Tagged(torch.Tensor):
    pass


@each_class
@pytest.mark.parametrize("batched", [False, True])
def test_a_subclass_trains_and_comes_back_out(name, batched, device):
    ours, theirs = pair(name, device=device, **({} if name in CELLS else {"batch_first": True}))
    input = example(name, device=device)
    input = (input if batched else input[0]).as_subclass(Tagged).requires_grad_()
    assert all(type(part) is Tagged for part in floats(ours(input)))
    assert_same(outcome(ours, input), outcome(theirs, input))


@each_layer
@pytest.mark.parametrize("shape", [(4, 6, INPUTS), (6, INPUTS)])
def test_results_may_be_edited_and_detached_in_place(name, shape):
    ours, theirs = pair(name, batch_first=True)
    input = torch.randn(shape)
    assert_same(
        outcome(ours, input, call=lambda input: ours(input)[0].relu_()),
        outcome(theirs, input, call=lambda input: theirs(input)[0].relu()),
    )
    assert not any(part.detach_().requires_grad for part in floats(ours(input)))


@each_cell
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_input_to_a_cell(name, convert):
    ours, theirs = pair(name)
    input = example(name).relu()
    assert_same(outcome(ours, convert(input)), outcome(theirs, input))


def test_float32_c_with_a_bfloat16_cell():
    ours, theirs = pair("LSTMCell", dtype=torch.bfloat16)
    input = example("LSTMCell", dtype=torch.bfloat16)
    h, c = random_state(theirs, input)
    state = h, c.float().requires_grad_()
    torch.testing.assert_close(
        outcome(ours, input, state), outcome(theirs, input, state), rtol=0.03, atol=0.03
    )


@each_class
def test_an_h_of_another_dtype_is_refused(name):
    for module in pair(name):
        input = example(name)
        with pytest.raises(RuntimeError):
            module(input, tree_map(torch.Tensor.double, random_state(module, input)))


@pytest.fixture(scope="module")
def mesh():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@each_class
@pytest.mark.parametrize("has_state", [False, True])
def test_replicated_dtensors(name, has_state, mesh):
    plain, input = build(nn, name), example(name)
    arguments = (input, random_state(plain, input)) if has_state else (input,)
    module = distribute_module(build(fused_rnn, name), mesh)
    results = outcome(module, *tree_map(lambda t: DTensor.from_local(t, mesh, [Replicate()]), arguments))
    assert_same(tree_map(DTensor.full_tensor, results), outcome(plain, *arguments))
