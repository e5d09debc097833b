"""On a device that has no kernels the layers still run, on torch's own ops or the reference."""

import warnings

import pytest
import torch
from accuracy import assert_same_bits
from problems import ALL_OPTIONS, Trial, each_cell_with
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fused_rnn
from fused_rnn import _cuda_backend
from fused_rnn._export import standard

# The one other device that autograd knows in every build of torch. Its own backend cannot run torch.nn.LSTM.
OTHER = torch.device("lazy:0")
CLASSES = ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"]
FEATURES = [
    "no_state",
    "stacked bidirectional batch_first projection strided",
    "dropout no_bias recompute frozen",
    "packed stacked bidirectional projection",
    "packed bidirectional no_state layer_norm recurrent_dropout zoneout",
    "zoneout eval return_states final_loss",
    ALL_OPTIONS,
]

pytestmark = pytest.mark.filterwarnings("ignore:fused_rnn runs on")


class Elsewhere(torch.Tensor):
    """To torch it lies on the other device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=OTHER, **layout)
        tensor.values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise AssertionError("only OtherDevice computes")


class OtherDevice(TorchDispatchMode):
    """Has all of torch's ops and none of ours. Like a GPU, it takes no operand from the CPU but a scalar."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device.type for tensor in tensors if tensor.dim() or not tensor.is_cpu}
        args, kwargs = tree_map_only(Elsewhere, lambda tensor: tensor.values_on_cpu, (args, kwargs or {}))
        if op.namespace != "aten" and OTHER.type in devices:
            raise NotImplementedError(op)
        assert len(devices) < 2 or op.overloadpacket.__name__ in ("copy_", "_pack_padded_sequence"), op
        if kwargs.get("device"):
            devices, kwargs["device"] = {kwargs["device"].type}, torch.device("cpu")
        results = op(*args, **kwargs)
        if op._schema.is_mutable:
            return tensors[0]
        if op is torch.ops.aten._pack_padded_sequence.default and OTHER.type in devices:
            return Elsewhere(results[0]), results[1]
        return tree_map_only(torch.Tensor, Elsewhere, results) if OTHER.type in devices else results


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(standard, "_warned", set())


@pytest.fixture
def other_device():
    with OtherDevice(), torch.autograd.set_multithreading_enabled(False):
        yield


def on_cpu(results):
    assert all(tensor.device == OTHER for tensor in tree_leaves(results))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)


def train(layer, input, *state):
    """Its results and every gradient."""
    input = input.clone().requires_grad_()
    results = tree_leaves(layer(input, *state))
    loss = sum(result.sin().sum() for result in results)
    return [*results, *torch.autograd.grad(loss, [input, *layer.parameters()])]


@pytest.mark.parametrize("problem", each_cell_with(FEATURES, steps=4, batch=3, dtype=torch.float64), ids=str)
def test_results_and_gradients_are_those_of_the_kernels(problem, other_device):
    results = on_cpu(Trial(problem, OTHER).run())
    torch.testing.assert_close(results, Trial(problem).run(), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("batch", [(), (2,)], ids=["unbatched", "batched"])
@pytest.mark.parametrize("name", CLASSES)
def test_each_class_gives_the_bits_of_its_namesake(name, batch, has_state, other_device):
    ours, theirs = (getattr(package, name)(3, 5, device=OTHER) for package in (fused_rnn, nn))
    ours.load_state_dict(theirs.state_dict())
    is_cell = name.endswith("Cell")
    input = torch.randn(*[] if is_cell else [4], *batch, 3, device=OTHER)
    h, c = torch.randn(2, *[] if is_cell else [1], *batch, 5, device=OTHER)
    state = [(h, c) if "LSTM" in name else h] * has_state
    assert_same_bits(on_cpu(train(ours, input, *state)), on_cpu(train(theirs, input, *state)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTMCell", {"peephole": True, "layer_norm": True}),
        ("GRUCell", {"layer_norm": True}),
        ("GRUCell", {"reset_after": False}),
    ],
    ids=str,
)
def test_cells_keep_their_options(name, options, other_device):
    ours, on_kernels = (getattr(fused_rnn, name)(3, 5, **options, device=where) for where in (OTHER, "cpu"))
    ours.load_state_dict(on_kernels.state_dict())
    input, h = torch.randn(2, 3), torch.randn(2, 5)
    state = (h, -h) if name == "LSTMCell" else h
    results = train(ours, *tree_map_only(torch.Tensor, lambda tensor: tensor.to(OTHER), (input, state)))
    torch.testing.assert_close(on_cpu(results), train(on_kernels, input, state), rtol=1e-4, atol=1e-5)


def test_lengths_and_resets_may_stay_on_the_cpu(other_device):
    ours, on_kernels = (fused_rnn.GRU(3, 5, device=where) for where in (OTHER, "cpu"))
    ours.load_state_dict(on_kernels.state_dict())
    input, keywords = torch.randn(4, 2, 3), {"lengths": [4, 1], "reset": torch.eye(4, 2)}
    torch.testing.assert_close(on_cpu(ours(input.to(OTHER), **keywords)), on_kernels(input, **keywords))
    with pytest.raises(ValueError, match="lengths must lie between"):
        ours(input.to(OTHER), lengths=[4, 5])


def test_a_program_exported_on_the_cpu_runs_and_trains():
    layer, input = fused_rnn.LSTM(3, 5, 2, peephole=True), torch.randn(4, 2, 3)
    program, expected = torch.export.export(layer, (input,)).module(), train(layer, input)
    with OtherDevice(), torch.autograd.set_multithreading_enabled(False):
        results = on_cpu(train(program.to(OTHER), input.to(OTHER)))
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5)


def test_one_warning_says_why(other_device):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in CLASSES * 2:
            train(getattr(fused_rnn, name)(3, 5, device=OTHER), torch.ones(2, 3, device=OTHER))
        layer = fused_rnn.GRU(3, 5, layer_norm=True, device=OTHER)
        layer(input := torch.ones(2, 3, device=OTHER))
    (warning,) = caught
    assert "on lazy:0 without its kernels: it has them only for the CPU and NVIDIA" in str(warning.message)
    assert "Standard operators run: it has them only for" in fused_rnn.explain(layer, input)


@pytest.mark.parametrize("name", ["LSTM", "RNN", "LSTMCell", "RNNCell"])  # torch cannot fake its GRU there
def test_an_unusable_card_is_given_none_of_our_ops(name, monkeypatch):
    """Fake tensors have no values, but they can lie on a card that is not there."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # it would look for a driver
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.namespace)
            return op(*args, **kwargs or {})

    with FakeTensorMode(), torch.no_grad(), Watch(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer, input = getattr(fused_rnn, name)(3, 5), torch.empty(2, 3, device="cuda:0")
        for key, weight in list(layer.named_parameters()):
            setattr(layer, key, nn.Parameter(torch.empty(weight.shape, device="cuda:0")))
        monkeypatch.setattr(_cuda_backend, "why_unusable", lambda _: "it is too old. Buy another")
        results = [tree_leaves(layer(input)) for _ in range(2)]
        assert "fused_rnn" not in seen
        monkeypatch.setattr(_cuda_backend, "why_unusable", lambda _: "")
        expected = tree_leaves(layer(input))
        assert "fused_rnn" in seen
    assert [(t.shape, t.device) for t in results[0]] == [(t.shape, t.device) for t in expected]
    (message,) = [str(warning.message) for warning in caught if "fused_rnn" in str(warning.message)]
    assert "on cuda:0 without its kernels: it is too old. Buy another." in message
