"""Trains a character language model, then samples from it frame by frame (many to many).

The default text is Python's language reference, as shipped in the standard library's pydoc_data
(Python Software Foundation). For several processes: torchrun --nproc-per-node 2 examples/language_model.py
"""

import argparse
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F

import fused_rnn


class LanguageModel(nn.Module):
    def __init__(self, alphabet_size: int, options: argparse.Namespace) -> None:
        super().__init__()
        package = torch.nn if options.layer == "torch" else fused_rnn  # the only difference
        self.embedding = nn.Embedding(alphabet_size, 64)
        self.recurrent = getattr(package, options.cell.upper())(64, options.hidden, options.layers)
        self.readout = nn.Linear(options.hidden, alphabet_size)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each next character of (T + 1, B) windows."""
        output, _ = self.recurrent(self.embedding(windows[:-1]))
        return F.cross_entropy(self.readout(output).flatten(0, 1), windows[1:].flatten())


def train(model: LanguageModel, text: Tensor, options: argparse.Namespace, rank: int, ranks: int) -> None:
    windows = text.unfold(0, options.length + 1, 1)  # every window, as a view
    split = len(windows) * 19 // 20
    training, held_out = windows[: split - options.length], windows[split :: options.length][:256].T
    replica = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    start = time.perf_counter()
    for step in range(1, options.steps + 1):
        rows = torch.randint(len(training), (options.batch,))  # the same draw in every process
        loss = replica(training[rows[rank::ranks]].T)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if rank == 0 and (step % max(options.steps // 10, 1) == 0 or step == options.steps):
            training_loss = loss.item()  # waits for the device
            paused = time.perf_counter()
            with torch.no_grad():
                held_out_loss = model(held_out).item()
            speed = step * options.batch * options.length / (paused - start)
            losses = f"loss {training_loss:.4f}  held-out {held_out_loss:.4f}"
            print(f"step {step:5}/{options.steps}  {losses}  {speed:9,.0f} tokens/s", flush=True)
            start += time.perf_counter() - paused
    if rank == 0 and options.int8:
        print(f"In int8: {fused_rnn.quantize(model.cpu())(held_out.cpu()).item():.4f} on the held-out text")


@torch.no_grad()
def sample(model: LanguageModel, first: int, count: int, temperature: float = 0.7) -> list[int]:
    model = fused_rnn.convert(model.cpu().eval())
    stream = fused_rnn.Stream(model.recurrent)
    tokens = [torch.tensor([first])]
    for _ in range(count):
        logits = model.readout(stream(model.embedding(tokens[-1])))
        tokens.append(torch.multinomial((logits[0] / temperature).softmax(0), 1))
    return torch.cat(tokens).tolist()


def read_text(path: Path | None, shortest: int) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig") if path else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    if len(text) < shortest:
        sys.exit(f"The text has {len(text)} characters, and this --length needs at least {shortest}.")
    return text


def parse_options(ranks: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file")
    parser.add_argument("--cell", choices=["lstm", "gru", "rnn"], default="lstm")
    parser.add_argument("--layer", choices=["fused", "torch"], default="fused", help="ours or torch.nn's")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["ieee", "tf32", "bf16"], default="ieee", help="on the CPU")
    parser.add_argument("--int8", action="store_true", help="quantize the trained model before sampling")
    parser.add_argument("--seed", type=int, default=0)
    sizes = {"steps": 2000, "hidden": 256, "layers": 1, "batch": 32, "length": 100, "sample": 400}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    for name in sizes:
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be at least 1")
    if options.batch % ranks:
        parser.error(f"--batch must be a multiple of the {ranks} processes")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch sees no GPU")
    return options


def main() -> None:
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # set by torchrun
    options = parse_options(ranks)
    sys.stdout.reconfigure(errors="replace")  # the terminal may lack some of the sample's characters
    text = read_text(options.text, shortest=20 * options.length)
    alphabet = sorted(set(text))
    codes = {character: code for code, character in enumerate(alphabet)}
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if ranks > 1:
        distributed.init_process_group("nccl" if options.device == "cuda" else "gloo")

    if options.precision != "ieee":
        torch.backends.mkldnn.rnn.fp32_precision = options.precision
    torch.manual_seed(options.seed)
    model = LanguageModel(len(alphabet), options).to(options.device)
    if rank == 0:
        print(f"{len(text):,} characters, {len(alphabet)} distinct; {options.layer} {model.recurrent}")
    train(model, torch.tensor([codes[c] for c in text], device=options.device), options, rank, ranks)
    if ranks > 1:
        distributed.barrier()  # or a rank may exit, and abort, while gloo still holds its last gradients
        distributed.destroy_process_group()
    if rank == 0:
        print(
            "\nSample:\n" + "".join(alphabet[code] for code in sample(model, codes[text[0]], options.sample))
        )


if __name__ == "__main__":
    main()
