"""An encoder and a decoder (one to many): "VULGAR FRACTION THREE QUARTERS" becomes one vector, then "3/4".

Names and values are those of the numerals in the Unicode Character Database (Unicode, Inc.).
"""

import argparse
import random
import unicodedata
from fractions import Fraction

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from unicode_names import ALPHABET_SIZE, encode, named_characters

import fused_rnn

LONGEST_VALUE = 16


class Translator(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ALPHABET_SIZE, 32)
        self.encoder = fused_rnn.GRU(32, hidden)
        self.decoder = fused_rnn.GRU(32, hidden)
        self.readout = nn.Linear(hidden, ALPHABET_SIZE)

    def summarise(self, names: list[str]) -> Tensor:
        codes, lengths = encode(names)
        return self.encoder(self.embedding(codes), lengths=lengths)[1]

    def loss(self, names: list[str], values: list[str]) -> Tensor:
        """The decoder is shown the right characters so far, so all its steps are one call."""
        codes, lengths = encode([f"\0{value}\0" for value in values])
        output, _ = self.decoder(self.embedding(codes[:-1]), self.summarise(names), lengths=lengths - 1)
        real = torch.arange(len(output))[:, None] < lengths - 1
        return F.cross_entropy(self.readout(output[real]), codes[1:][real])

    @torch.no_grad()
    def translate(self, names: list[str]) -> list[str]:
        """The decoder is fed its own choices, a frame at a time."""
        stream = fused_rnn.Stream(self.decoder, batch_size=len(names))
        stream.state = self.summarise(names)
        codes = [torch.zeros(len(names), dtype=torch.long)]
        for _ in range(LONGEST_VALUE):
            codes.append(self.readout(stream(self.embedding(codes[-1]))).argmax(1))
        return [bytes(row).decode("ascii").partition("\0")[0] for row in torch.stack(codes[1:], 1).tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=750)
    parser.add_argument("--hidden", type=int, default=128)
    options = parser.parse_args()
    torch.manual_seed(0)
    random.seed(0)

    values = {
        unicodedata.name(character): str(Fraction(unicodedata.numeric(character)).limit_denominator(1000))
        for character in named_characters()
        if character.isnumeric()
    }
    held_out, training = list(values)[:200], list(values)[200:]

    model = Translator(options.hidden)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(1, options.steps + 1):
        names = random.sample(training, 64)
        optimizer.zero_grad()
        model.loss(names, [values[name] for name in names]).backward()
        optimizer.step()
        if step % 250 == 0 or step == options.steps:
            guesses = zip(held_out, model.translate(held_out), strict=True)
            accuracy = sum(values[name] == guess for name, guess in guesses) / len(held_out)
            print(f"step {step:5}  held-out accuracy {accuracy:.1%}", flush=True)

    for name, guess in zip(held_out[:8], model.translate(held_out[:8]), strict=True):
        print(f"{name} -> {guess}" + ("" if guess == values[name] else f" (should be {values[name]})"))


if __name__ == "__main__":
    main()
