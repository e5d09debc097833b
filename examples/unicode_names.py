"""Data for two examples: the Unicode Character Database (Unicode, Inc.), as shipped with Python."""

import random
import sys
import unicodedata

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

ALPHABET_SIZE = 128  # the names are ASCII; 0 pads and ends a string


def named_characters() -> list[str]:
    """In a fixed shuffled order, without the many whose name is only a serial number or a syllable."""
    names = {character: unicodedata.name(character, "") for character in map(chr, range(sys.maxunicode))}
    characters = [c for c, name in names.items() if name and not name.startswith(("CJK", "HANGUL", "TANGUT"))]
    random.Random(0).shuffle(characters)
    return characters


def encode(strings: list[str]) -> tuple[Tensor, Tensor]:
    """Padded codes (T, B) and lengths (B)."""
    codes = [torch.tensor([*string.encode("ascii")]) for string in strings]
    return pad_sequence(codes), torch.tensor([len(string) for string in strings])
