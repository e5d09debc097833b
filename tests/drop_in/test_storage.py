"""The native entries hold the memory that they use, and check that each view lies inside it."""

import multiprocessing
import threading

import pytest
import torch
from namesakes import assert_same, build, each_class, example, floats, loss_of, pair, random_state
from torch import nn

import fused_rnn

each_mode = pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
FREED = pytest.raises(RuntimeError, match="storage")


@each_class
@pytest.mark.parametrize("loss", [lambda y: (y - 1).abs().sum(), lambda y: y.sgn().sum() + y.abs().sum()])
def test_penalty_on_a_loss_whose_second_derivative_is_a_zero_tensor(name, loss, device):
    def penalty_gradients(module):
        module.to(device).train()
        torch.manual_seed(0)
        input = torch.randn(3, *example(name).shape, device=device, requires_grad=True)
        with torch.backends.cudnn.flags(enabled=False):
            outputs = torch.stack([floats(module(part))[0] for part in input])
        (gradient,) = torch.autograd.grad(loss(outputs), input, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), list(module.parameters()))

    assert_same(*map(penalty_gradients, pair(name)))


@each_class
@each_mode
def test_a_slice_of_a_zero_tensor_is_zeros(name, mode):
    module, shape = build(fused_rnn, name), example(name).shape
    with mode():
        assert_same(module(torch._efficientzerotensor(2, *shape)[1]), module(torch.zeros(shape)))


@each_class
@each_mode
@pytest.mark.parametrize("kept", [0, 0.9])
@pytest.mark.parametrize("victim", ["input", "state", "weight", "bias"])
def test_a_view_into_freed_memory_is_refused(name, mode, kept, victim, device):
    module, input = build(fused_rnn, name).to(device), example(name, device=device)
    state, weights = random_state(module, input), list(module.parameters())
    tensor = {"input": input, "state": floats(state)[-1], "weight": weights[1], "bias": weights[3]}[victim]
    tensor.untyped_storage().resize_(int(kept * tensor.nbytes))
    with mode(), FREED:
        module(input, state)


@pytest.mark.parametrize("option", ["lengths", "reset"])
def test_freed_lengths_and_resets_are_refused(option):
    given = torch.ones(4, dtype=torch.int64) if option == "lengths" else torch.ones(6, 4, dtype=torch.bool)
    given.untyped_storage().resize_(0)
    with FREED:
        build(fused_rnn, "GRU")(example("GRU"), **{option: given})


@each_class
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_weight_freed_before_backward_is_refused(name, create_graph, device):
    module = build(fused_rnn, name).to(device)
    input = example(name, device=device, requires_grad=True)
    loss = loss_of(module(input))
    next(module.parameters()).untyped_storage().resize_(0)
    with FREED:
        torch.autograd.grad(loss, input, create_graph=create_graph)


def test_a_stream_refuses_freed_tensors():
    stream, frame, state = fused_rnn.Stream(nn.GRU(3, 5), 4), torch.randn(4, 3), torch.randn(1, 4, 5)
    frame.untyped_storage().resize_(0)
    state.untyped_storage().resize_(0)
    with FREED:
        stream(frame)
    with FREED:
        stream.state = state


@pytest.mark.parametrize("name", ["LSTM", "GRUCell"])
@each_mode
def test_another_thread_may_replace_the_weights(name, mode):
    """The weights are large enough that freeing them unmaps their pages."""
    module, input = getattr(fused_rnn, name)(600, 600), torch.randn(40, 600)
    vector = nn.utils.parameters_to_vector(module.parameters()).detach()
    expected, results = floats(module(input))[0], []

    def serve():
        with mode():
            results.extend(floats(module(input))[0] for _ in range(20))

    server = threading.Thread(target=serve)
    server.start()
    while server.is_alive():
        nn.utils.vector_to_parameters(vector.clone(), module.parameters())
    assert_same(results, [expected] * 20)


def answer(stream, frame, results):
    results.put(stream(frame).tolist())


def test_a_stream_sent_to_a_process_goes_on_in_both():
    layer, frame = fused_rnn.LSTM(64, 64, 2), torch.randn(3, 64)
    sent, kept = fused_rnn.Stream(layer, 3), fused_rnn.Stream(layer, 3)
    sent(frame), kept(frame)
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    worker = context.Process(target=answer, args=(sent, frame, results))
    worker.start()
    theirs = torch.tensor(results.get(timeout=300))
    worker.join()
    expected = kept(frame)
    assert_same((theirs, sent(frame), sent.state), (expected, expected, kept.state))
