"""AOTInductor and ExecuTorch, reached as the manual says."""

import subprocess
import sys

import pytest
import torch
from namesakes import Tagger, assert_same, build, each_layer, example, floats
from torch.export import Dim

import fused_rnn

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_aot_inductor_in_a_new_process(tmp_path):
    layer = build(fused_rnn, "LSTM", num_layers=2, layer_norm=True).eval()
    with torch.no_grad():
        program = torch.export.export(layer, (example("LSTM"),), dynamic_shapes=({0: Dim("T"), 1: Dim("B")},))
        torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    torch.save(input := example("LSTM", 9, 2), tmp_path / "input.pt")
    script = (
        "import torch, torch._inductor, fused_rnn\n"
        f"model = torch._inductor.aoti_load_package({str(tmp_path / 'model.pt2')!r})\n"
        f"torch.save(model(torch.load({str(tmp_path / 'input.pt')!r})), {str(tmp_path / 'results.pt')!r})"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert_same(torch.load(tmp_path / "results.pt"), layer(input))


@each_layer
def test_executorch_after_revert(name, tmp_path):
    exir, runtime = pytest.importorskip("executorch.exir"), pytest.importorskip("executorch.runtime")
    model, input = Tagger(fused_rnn, name, num_layers=2).eval(), example(name)
    expected = floats(model(input))
    with fused_rnn.enable():  # which must not matter
        program = torch.export.export(fused_rnn.revert(model), (torch.randn_like(input),))
        (path := tmp_path / "model.pte").write_bytes(exir.to_edge(program).to_executorch().buffer)
    loaded = runtime.Runtime.get().load_program(path)
    assert_same(list(loaded.load_method("forward").execute([input])), expected)
