"""enable: torch.nn's own classes on our kernels. Each test compares with the same model while it is off."""

import gc
import io
import threading
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from namesakes import (
    CELLS,
    LAYERS,
    Tagger,
    assert_identical,
    assert_same,
    build,
    each_cell,
    each_class,
    each_layer,
    example,
    floats,
    kernel_runs,
    loss_of,
    outcome,
    random_state,
)
from torch import func, nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import fused_rnn
from fused_rnn import _torch
from fused_rnn._routes import aten

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
STACK = {"num_layers": 2, "bidirectional": True, "batch_first": True}


@pytest.fixture(autouse=True)
def off_afterwards():
    yield
    fused_rnn.disable()


def is_on():
    with kernel_runs() as runs:
        nn.GRU(3, 5)(example("GRU"))
    return bool(runs)


def assert_fused_and_same(compute):
    expected = compute()
    with fused_rnn.enable(), kernel_runs() as runs:
        actual = compute()
    assert runs
    assert_same(actual, expected)


@settings(max_examples=100)
@given(
    kind=st.sampled_from(
        [
            ("LSTM", {}),
            ("LSTM", {"proj_size": 2}),
            ("GRU", {}),
            ("RNN", {}),
            ("RNN", {"nonlinearity": "relu"}),
        ]
    ),
    layers=st.integers(1, 3),
    switches=st.fixed_dictionaries(dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())),
    form=st.sampled_from(["padded", "unbatched", "sorted", "unsorted"]),
    has_state=st.booleans(),
    dropout=st.sampled_from([0, 0.4]),
    training=st.booleans(),
)
def test_layers(kind, layers, switches, form, has_state, dropout, training):
    name, options = kind
    dropout *= layers > 1
    layer = (
        build(nn, name, num_layers=layers, dropout=dropout, **options, **switches).double().train(training)
    )
    input = example(name, dtype=torch.float64)
    if form == "unbatched":
        input = input[:, 0]
    elif form != "padded":
        lengths = [6, 4, 4, 1] if form == "sorted" else [4, 1, 6, 4]
        input = pack_padded_sequence(input, lengths, enforce_sorted=form == "sorted")
    state = random_state(layer, input) if has_state else None
    for leaf in floats((input, state)):
        leaf.requires_grad_()
    assert_fused_and_same(lambda: outcome(layer, input, state))


@each_cell
@pytest.mark.parametrize("absent", [[], ["bias_ih"], ["bias_hh"], ["bias_ih", "bias_hh"]], ids=str)
def test_cells(name, absent, device):
    cell = build(nn, name, device=device)
    for bias in absent if device == "cpu" or len(absent) != 1 else []:  # CUDA's own cells want both or none
        setattr(cell, bias, None)
    for input in (example(name, device=device), example(name, device=device)[0]):
        arguments = input.requires_grad_(), random_state(cell, input)
        assert_fused_and_same(lambda arguments=arguments: outcome(cell, *arguments))


@each_class
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_it_gives_the_bits_and_strides_of_our_own_classes(name, mode, device):
    options = {"device": device} | ({} if name in CELLS else STACK)
    layer, input = build(nn, name, **options), example(name, device=device)
    state = random_state(layer, input)
    with mode():
        before, ours = layer(input, state), build(fused_rnn, name, **options)(input, state)
        with fused_rnn.enable(), kernel_runs() as runs:
            result = layer(input, state)
    assert len(runs) == 1
    assert_identical(result, ours)
    assert_same(result, before)
    for part, expected in zip(floats(result), floats(before), strict=True):
        assert (part.stride(), part.requires_grad) == (expected.stride(), expected.requires_grad)


@each_class
def test_autocast_is_as_for_our_own_classes(name):
    def run(library):
        layer = build(library, name)
        return outcome(layer, input, state, call=torch.autocast("cpu", torch.bfloat16)(layer.forward))

    input = example(name)
    state = random_state(build(nn, name), input)
    with fused_rnn.enable():
        results, gradients = run(nn)
    assert (results[0].dtype, gradients[0].dtype) == (torch.bfloat16, torch.float32)
    assert_identical((results, gradients), run(fused_rnn))


def test_a_subclass_and_a_tensor_subclass():
    class Doubles(nn.LSTM):
        def forward(self, input):
            return super().forward(2 * input)

    class Tagged(torch.Tensor):
        pass

    layer, input = Doubles(3, 5), example("LSTM").as_subclass(Tagged)
    assert_fused_and_same(lambda: outcome(layer, input))
    with fused_rnn.enable():
        assert type(layer) is Doubles and type(layer(input)[0]) is Tagged


@each_class
@pytest.mark.parametrize("capture", ["script", "trace"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning:torch")
def test_torchscript_files_hold_torch_s_ops_and_run_on_ours(name, capture):
    model, file = build(nn, name) if name in CELLS else Tagger(nn, name, **STACK), io.BytesIO()
    with fused_rnn.enable():
        torch.jit.save(
            torch.jit.script(model) if capture == "script" else torch.jit.trace(model, example(name)), file
        )
    loaded, input = torch.jit.load(io.BytesIO(file.getvalue())), example(name, 9, 2)
    assert "fused_rnn::" not in str(loaded.inlined_graph)
    # The executor optimises after its first runs. torch traces a cell as its products and gates.
    for _ in range(0 if capture == "trace" and name in CELLS else 3):
        assert_fused_and_same(lambda: outcome(loaded, input))
    assert_same(outcome(loaded, input), outcome(model, input))


@pytest.mark.parametrize("name", ["GRU", "LSTMCell"])
def test_tracing_our_own_classes_does_not_recurse(name):
    model, input = build(fused_rnn, name), example(name, 9)
    with fused_rnn.enable():
        traced = torch.jit.trace(model, example(name))
    assert "fused_rnn::" not in str(traced.inlined_graph)
    assert_same(traced(input), model(input))


def ops_of(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


CAPTURES = {
    "make_fx": lambda model, input: make_fx(model)(input),
    "export": lambda model, input: torch.export.export(model, (input,)).module(),
    "decomposed": lambda model, input: torch.export.export(model, (input,)).run_decompositions().module(),
}


@pytest.mark.parametrize("name", ["LSTM", "GRUCell"])
@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.filterwarnings("ignore")  # export's, about torch.nn's list of weights
def test_captured_graphs_are_those_of_torch(name, capture, mode):
    model, input = build(nn, name), example(name, 2)
    with mode():
        with fused_rnn.enable():
            captured = CAPTURES[capture](model, input)
        expected = CAPTURES[capture](model, input)
        assert ops_of(captured.graph) == ops_of(expected.graph)
        assert_identical(captured(input), expected(input))


@pytest.mark.filterwarnings("ignore")
def test_export_keeps_a_dynamic_batch_while_on_and_afterwards():
    model, input = build(nn, "GRU"), example("GRU", 2, 7)
    for switch in (fused_rnn.enable, nullcontext):
        with switch():
            program = torch.export.export(model, (example("GRU", 2),), dynamic_shapes=({1: Dim("batch")},))
        assert_fused_and_same(lambda program=program: program.module()(input))


def test_symbolic_sizes_stay_so_while_on_and_afterwards():
    def run(input, h, weights):
        return torch.gru(input, h, weights, True, 1, 0.0, False, False, False)

    def arguments(batch):
        return (
            example("GRU", 2, batch),
            torch.randn(1, batch, 5),
            list(build(nn, "GRU").state_dict().values()),
        )

    graphs, other, choices = [], arguments(7), torch.ops.aten.gru.input._dispatch_cache
    for switch in (nullcontext, fused_rnn.enable, nullcontext):
        if switch is fused_rnn.enable:
            choices.clear()  # as in a process that has captured nothing yet
        with switch():
            graphs.append(make_fx(run, tracing_mode="symbolic")(*arguments(4)))
        assert ops_of(graphs[-1].graph) == ops_of(graphs[0].graph)
        assert_same(graphs[-1](*other), run(*other))
    assert callable(choices[torch.DispatchKey.AutogradCPU])  # Python's decomposition once more


def test_a_subclass_that_handles_ops_itself_gets_torch_s():
    class Logs(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            seen.add(op.namespace)
            return super().__torch_dispatch__(op, types, args, kwargs)

    cell, input, seen = build(nn, "GRUCell"), example("GRUCell"), set()
    with fused_rnn.enable():
        result = cell(input.as_subclass(Logs))
    assert seen == {"aten"}
    assert_identical(result.as_subclass(torch.Tensor), cell(input))


@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "legacy"])
@pytest.mark.filterwarnings("ignore")
def test_onnx_export(dynamo, tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, input, path = Tagger(nn, "LSTM").eval(), example("LSTM"), str(tmp_path / "model.onnx")
    with fused_rnn.enable():
        torch.onnx.export(model, (input,), path, input_names=["input"], dynamo=dynamo, verbose=False)
    assert "LSTM" in {node.op_type for node in onnx.load(path).graph.node}
    results = onnxruntime.InferenceSession(path).run(None, {"input": input.numpy()})
    assert_same(list(map(torch.from_numpy, results)), floats(model(input)))


def test_compile_runs_a_layer_fused():
    model, input = Tagger(nn, "LSTM"), example("LSTM")
    compiled = torch.compile(model, backend="aot_eager")
    assert_fused_and_same(lambda: outcome(model, input, call=compiled))


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_a_compiled_graph_never_holds_our_op(mode):
    """The compiler's cache would hand it to programs without the switch."""
    from torch._dynamo.backends.common import aot_autograd

    def compile_cell():
        def record(module, _):
            graphs.append(ops_of(module.graph))
            return module

        torch.compiler.reset()
        with mode():
            return torch.compile(
                cell, backend=aot_autograd(fw_compiler=record, bw_compiler=record), dynamic=True
            )(input)

    cell, input, graphs = build(nn, "LSTMCell"), example("LSTMCell"), []
    with fused_rnn.enable():
        result = compile_cell()
    assert_identical(result, compile_cell())
    assert graphs and graphs[: len(graphs) // 2] == graphs[len(graphs) // 2 :]


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNNCell"])
def test_torch_func(name):
    layer, input = build(nn, name).double(), example(name, dtype=torch.float64)
    weights, rows = dict(layer.named_parameters()), input.unbind(-2)

    def loss(weights, input):
        return loss_of(func.functional_call(layer, weights, input))

    each_row = [func.grad(loss)(weights, row) for row in rows]
    per_sample = {key: torch.stack([row[key] for row in each_row]) for key in weights}
    tangent = func.jvp(layer, (input,), (input,))
    with fused_rnn.enable():
        assert_same(func.grad(loss)(weights, rows[0]), each_row[0])
        assert_same(func.vmap(func.grad(loss), (None, -2))(weights, input), per_sample)
        assert_same(func.jvp(layer, (input,), (input,)), tangent)
        with kernel_runs() as runs:
            mapped = func.vmap(lambda row: loss_of(layer(row)), -2)(input)
    assert len(runs) == 1
    assert_same(mapped, torch.stack([loss_of(layer(row)) for row in rows]))


@each_layer
def test_checkpointing_and_double_backward(name):
    layer = build(nn, name, num_layers=2, dropout=0.5).double()
    input = example(name, dtype=torch.float64, requires_grad=True)

    def penalty(input):
        return torch.autograd.grad(loss_of(layer(input)), input, create_graph=True)

    assert_fused_and_same(lambda: outcome(layer, input, call=penalty))
    assert_fused_and_same(
        lambda: outcome(layer, input, call=lambda x: checkpoint(layer, x, use_reentrant=False))
    )


@pytest.mark.parametrize("name", ["RNN", "GRUCell"])
def test_a_dtype_without_kernels_runs_as_before(name):
    layer, input = build(nn, name, dtype=torch.complex64), example(name, dtype=torch.complex64)

    def run():
        output = layer(input)[0]
        return output, torch.autograd.grad(output.abs().sum(), list(layer.parameters()))

    expected = run()
    with fused_rnn.enable():
        assert_identical(run(), expected)
        with torch.inference_mode():
            assert_identical(layer(input)[0], expected[0])


def test_a_device_without_kernels_runs_as_before(monkeypatch):
    """The meta device stands in for one."""
    monkeypatch.setattr(aten, "why_no_kernels", lambda device: "none")
    monkeypatch.setattr(aten, "run", None)
    layer, input = nn.GRU(3, 5, device="meta"), example("GRU", device="meta")
    with fused_rnn.enable():
        assert layer(input)[0].shape == (6, 4, 5)
        assert func.grad(lambda x: layer(x)[0].sum())(input).shape == input.shape
        with torch.inference_mode():
            assert layer(input)[0].shape == (6, 4, 5)


def test_bad_calls_of_the_ops_raise():
    layer, input, h = nn.GRU(3, 5), example("GRU"), torch.zeros(1, 4, 5)
    weights = list(layer.parameters())
    with fused_rnn.enable():
        with pytest.raises(RuntimeError, match=r"Expected hidden size \(1, 4, 5\)"):
            torch.gru(input, h[:, :2], weights, True, 1, 0.0, False, False, False)
        with pytest.raises(RuntimeError, match="Expected more hidden states"):  # torch's own
            torch.gru(input, h, weights, True, 2, 0.0, False, False, False)
        with pytest.raises(RuntimeError, match="input has inconsistent input_size: got 5 expected 3"):
            nn.LSTMCell(3, 5)(h[0])


def test_nesting():
    assert not is_on()
    with fused_rnn.enable():
        with fused_rnn.enable():
            assert is_on()
        assert is_on()
    assert not is_on()

    fused_rnn.enable()
    gc.collect()
    with pytest.raises(KeyError), fused_rnn.enable():
        raise KeyError
    assert is_on()
    with fused_rnn.enable():
        fused_rnn.disable()
        assert not is_on()
    assert not is_on()
    fused_rnn.disable()

    first, second = fused_rnn.enable(), fused_rnn.enable()  # as two threads' blocks may overlap
    first.__exit__()
    assert is_on()
    second.__exit__()
    assert not is_on()


def test_disable_restores_torch_s_kernels_and_a_graph_outlives_it():
    def registrations():
        return [torch._C._dispatch_dump_table(op.name()) for op in aten.OPS]

    layer, input, before = build(nn, "LSTM"), example("LSTM"), registrations()
    expected = outcome(layer, input)
    fused_rnn.enable()
    loss = loss_of(layer(input))
    fused_rnn.disable()
    assert registrations() == before
    assert_identical(outcome(layer, input), expected)
    assert_same(torch.autograd.grad(loss, list(layer.parameters())), expected[1])


def test_other_threads_see_it_and_survive_the_switch():
    layers = [build(nn, name) for name in LAYERS]
    input, stop, results = example("GRU"), threading.Event(), [[] for _ in layers]

    def work(layer, found):
        while not stop.is_set():
            found.append(layer(input)[0])

    threads = [threading.Thread(target=work, args=pair) for pair in zip(layers, results, strict=True)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(50):
            with fused_rnn.enable():
                stop.wait(0.001)
            stop.wait(0.001)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    for layer, found in zip(layers, results, strict=True):
        assert {type(output.grad_fn).__name__ == "FusedStackBackward" for output in found} == {True, False}
        assert_same(torch.stack(found), layer(input)[0].expand(len(found), -1, -1, -1))


def test_without_the_name_of_python_s_dispatcher(monkeypatch):
    monkeypatch.setattr(_torch, "_PYTHON_DISPATCHER", None)
    cell, input = build(nn, "GRUCell"), example("GRUCell")
    with fused_rnn.enable():
        program = torch.export.export(cell, (input,))
    assert_same(program.module()(input), cell(input))
