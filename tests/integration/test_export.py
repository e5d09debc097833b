import io

import pytest
import torch
from namesakes import (
    HIDDEN,
    assert_same,
    build,
    each_cell,
    each_layer,
    example,
    loss_of,
    outcome,
    pair,
    taggers,
)
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence

import fused_rnn
from fused_rnn._ops import schema
from fused_rnn._ops.call import Call

TIME_AND_BATCH = {0: Dim("time"), 1: Dim("batch")}


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


@each_layer
@pytest.mark.parametrize("strict", [False, True])
def test_dynamic_axes_saved_loaded_and_trained(name, strict):
    ours, theirs = taggers(name, num_layers=2, bidirectional=True)
    program = torch.export.export(ours, (example(name),), dynamic_shapes=(TIME_AND_BATCH,), strict=strict)
    assert "fused_rnn.forward" in program.graph_module.code
    loaded = saved_and_loaded(program).module()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in (loaded, theirs)]
    for steps, batch in [(9, 2), (1, 1), (20, 3)]:
        input = example(name, steps, batch)
        assert_same(loaded(input), theirs(input))
        for model, optimizer in zip((loaded, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            loss_of(model(input)).backward()
            optimizer.step()
    assert_same(dict(loaded.named_parameters()), dict(theirs.named_parameters()))


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("decomposed", [False, True])
def test_trains_however_it_was_exported(grad_mode, decomposed):
    ours, theirs = pair("LSTM", batch_first=True)
    with grad_mode():
        program = torch.export.export(ours, (example("LSTM"),), dynamic_shapes=(TIME_AND_BATCH,))
        program = program.run_decompositions() if decomposed else program
    input = example("LSTM", 3, 11, requires_grad=True)
    assert_same(outcome(program.module(), input), outcome(theirs, input))


def test_options_and_keywords():
    layer = build(fused_rnn, "LSTM", peephole=True, layer_norm=True, zoneout=0.2, recurrent_dropout=0.1)

    def inputs(steps, batch):
        keywords = {"lengths": torch.randint(steps + 1, (batch,)), "reset": torch.rand(steps, batch) < 0.3}
        return (example("LSTM", steps, batch),), {**keywords, "return_states": True}

    axes = {"input": TIME_AND_BATCH, "lengths": {0: TIME_AND_BATCH[1]}, "reset": TIME_AND_BATCH}
    program = torch.export.export(layer, *inputs(6, 4), dynamic_shapes={**axes, "return_states": None})
    (input,), keywords = inputs(9, 3)
    assert_same(
        outcome(saved_and_loaded(program).module(), input, **keywords), outcome(layer, input, **keywords)
    )


@each_cell
def test_cells(name):
    ours, theirs = pair(name)
    program = torch.export.export(ours, (example(name),), dynamic_shapes=({0: Dim("batch")},))
    input = example(name, batch=7)
    assert_same(outcome(saved_and_loaded(program).module(), input), outcome(theirs, input))


def test_a_program_is_right_under_transforms_and_autocast():
    ours, theirs = pair("GRU")
    input, tangent = example("GRU"), example("GRU")
    program = torch.export.export(ours, (input,)).module()
    assert_same(torch.func.jvp(program, (input,), (tangent,)), torch.func.jvp(theirs, (input,), (tangent,)))
    gradients = [torch.func.grad(lambda x, m=m: loss_of(m(x)))(input) for m in (program, theirs)]
    assert_same(*gradients)
    assert_same(torch.vmap(program)(torch.stack([input, tangent]))[0][1], theirs(tangent)[0])
    stacked = {key: torch.stack([0 * value, value]) for key, value in program.state_dict().items()}
    assert_same(
        torch.vmap(lambda w: torch.func.functional_call(program, w, input))(stacked)[0][1], theirs(input)[0]
    )
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(program(input), ours(input), rtol=0, atol=0)


def op_arguments(case, device):
    """The forward op's arguments."""
    name = {"step": "GRUCell", "packed": "GRU"}.get(case, "LSTM")
    stack = {} if case == "step" else {"num_layers": 2, "bidirectional": True}
    options = {"peephole": True, "layer_norm": True} if case == "options" else {}
    dtype = torch.bfloat16 if case == "half" else torch.float32
    layer = build(fused_rnn, name, device=device, dtype=dtype, **stack, **options)
    input = example(name, 9, device=device, dtype=dtype)
    call = Call(input, list(layer._read_weights()), layer._cell(), layer._flags)
    state = torch.randn(4, 4, HIDDEN, device=device, requires_grad=True)
    if case == "packed":
        packed = pack_padded_sequence(input, [9, 4, 4, 1])
        call = call._replace(input=packed.data, batch_sizes=packed.batch_sizes, state=(state,))
    if case == "batch_first":
        call = call._replace(flags=call.flags | schema.BATCH_FIRST)
    if case == "unbatched":
        call = call._replace(input=input[0], state=(state[:, 0].detach().requires_grad_(),))
    if case == "options":
        call = call._replace(
            flags=call.flags | schema.RETURN_STATES | schema.RECOMPUTE,
            state=(state, state.detach().cos()),
            lengths=torch.tensor([9, 0, 3, 5], device=device),
            reset=torch.rand(9, 4, device=device) < 0.3,
            dropout_mask=state.detach().sin(),
            zoneout_seeds=torch.arange(4, device=device),
            zoneout=0.25,
        )
    return call._replace(input=call.input.requires_grad_())


@pytest.mark.parametrize("case", ["plain", "half", "step", "packed", "options", "batch_first", "unbatched"])
def test_opcheck(case, device):
    call = op_arguments(case, device)
    torch.library.opcheck(torch.ops.fused_rnn.forward.default, call.op_arguments())

    call = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, call)
    call = call._replace(flags=call.flags | schema.SAVE)
    # A backend need not write every byte of `saved`, so runs cannot be compared by it.
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(torch.ops.fused_rnn.forward.default, call.op_arguments(), test_utils=checks)
    first, *_, saved = torch.ops.fused_rnn.forward(*call.op_arguments())
    incoming = [None] * 5
    incoming[case == "step"] = torch.randn_like(first)
    needs = [int(operand is not None) for operand in call.operands()]
    torch.library.opcheck(
        torch.ops.fused_rnn.backward.default, (*call.op_arguments(), saved, *incoming, needs)
    )


def test_make_fx_takes_a_reset_of_zeros_and_ones():
    layer, input = fused_rnn.GRU(3, 5), torch.randn(4, 4, 3)
    graph = make_fx(lambda input, reset: layer(input, reset=reset))(input, torch.zeros(4, 4))
    torch.testing.assert_close(graph(input, torch.eye(4)), layer(input, reset=torch.eye(4)))
