"""A bidirectional LSTM over ragged sequences (many to one): a character's category from its Unicode name.

Names and categories are those of the Unicode Character Database (Unicode, Inc.).
"""

import argparse
import random
import unicodedata

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from unicode_names import ALPHABET_SIZE, encode, named_characters

import fused_rnn

CATEGORIES = {"L": "letter", "M": "mark", "N": "number", "P": "punctuation", "S": "symbol"}


class Classifier(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ALPHABET_SIZE, 32)
        self.lstm = fused_rnn.LSTM(32, hidden, bidirectional=True)
        self.readout = nn.Linear(2 * hidden, len(CATEGORIES))

    def forward(self, characters: list[str]) -> Tensor:
        codes, lengths = encode([unicodedata.name(character) for character in characters])
        # No sorting or packing: each direction's final state is taken at the row's own end.
        _, (h_n, _) = self.lstm(self.embedding(codes), lengths=lengths)
        return self.readout(torch.cat([h_n[0], h_n[1]], dim=1))


def labels(characters: list[str]) -> Tensor:
    return torch.tensor([list(CATEGORIES).index(unicodedata.category(c)[0]) for c in characters])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--hidden", type=int, default=96)
    options = parser.parse_args()
    torch.manual_seed(0)
    random.seed(0)

    characters = named_characters()
    groups = [[c for c in characters if unicodedata.category(c)[0] == category] for category in CATEGORIES]
    held_out = [character for group in groups for character in group[:100]]  # balanced: chance is 20%
    training = [group[100:] for group in groups]

    model = Classifier(options.hidden)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(1, options.steps + 1):
        batch = [character for group in training for character in random.sample(group, 12)]
        optimizer.zero_grad()
        F.cross_entropy(model(batch), labels(batch)).backward()
        optimizer.step()
        if step % 250 == 0 or step == options.steps:
            with torch.no_grad():
                accuracy = (model(held_out).argmax(1) == labels(held_out)).float().mean()
            print(f"step {step:5}  held-out accuracy {accuracy:.1%}", flush=True)

    shown = held_out[::100]
    for character, guess in zip(shown, model(shown).argmax(1), strict=True):
        print(f"{unicodedata.name(character)} -> {list(CATEGORIES.values())[guess]}")


if __name__ == "__main__":
    main()
