"""Follows one thread through a kernel's sm_90 SASS, to see which instructions it comes to.

Only integers and predicates are worked out, from the kernel's real parameters. Any other result is unknown,
and a branch that depends on one is an error, so the path is never a guess. Memory reads as zeros and
every wait ends at once: the exchange's first look finds its data.
"""

import operator
import re
from dataclasses import dataclass
from itertools import takewhile, zip_longest

WORD = 0xFFFFFFFF
PARAMETERS_AT = 0x210  # in constant bank 0
LONGEST_PATH = 100_000
LINE = re.compile(
    r"^(\S+):$|^\s+/\*\w+\*/\s+(?:@(\S+)\s+)?([\w.]+)\s*(.*?)\s*;.*\n\s+/\* (0x\w+)", re.MULTILINE
)
PREDICATE = re.compile(r"!?U?P[\dT]")
REGISTER = re.compile(r"(U?R)(\d+)")
COMPARISONS = {name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")}
JOINS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}
WRITES_NOTHING = ("ST", "BAR", "BSSY", "BSYNC", "BREAK", "WARPSYNC", "CCTL", "UCGABAR", "DEPBAR")


class UnknownValueError(Exception):
    pass


class Instruction:
    def __init__(self, guard: str, opcode: str, operands: str, high_word: int) -> None:
        # A slow instruction holds one of six scoreboards until its result is there. Others wait for a set.
        self.scoreboard, self.waits_for = 1 << (high_word >> 46 & 7), high_word >> 52 & 63
        self.guard = guard or "PT"
        self.name, *self.modifiers = opcode.split(".")
        self.operands = operands.replace(".reuse", "").split(", ")
        wide = self.name == "CS2R" or {"64", "WIDE"} & {*self.modifiers}
        self.words = 4 if "128" in self.modifiers else 2 if wide else 1  # of a result
        if self.name.startswith(WRITES_NOTHING):
            count = 0
        elif self.name.startswith("VOTE"):
            count = len(self.operands) - 1
        elif PREDICATE.fullmatch(self.operands[0]):  # a comparison or a logic operation, with two results
            count = 2
        else:  # a register, and any carries
            count = 1 + len(list(takewhile(PREDICATE.fullmatch, self.operands[1:])))
        self.results, self.sources = self.operands[:count], self.operands[count:]
        if self.results == ["PR"]:
            self.results = [f"P{i}" for i in range(7) if int(self.sources[-1], 16) >> i & 1]


@dataclass
class Kernel:
    code: list[Instruction]
    labels: dict[str, int]


def parse(listing: str) -> Kernel:
    """Takes nvdisasm's text for one kernel, with the encodings."""
    kernel = Kernel([], {})
    for label, guard, opcode, operands, high_word in LINE.findall(listing):
        if label:
            kernel.labels[f"`({label})"] = len(kernel.code)
        else:
            kernel.code.append(Instruction(guard, opcode, operands, int(high_word, 16)))
    return kernel


def signed(value: int) -> int:
    return value - (value >> 31 << 32)


def truth_table(table: int, a: int, b: int, c: int) -> int:
    terms = (
        (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table >> i & 1
    )
    return sum(term & WORD for term in terms)


class Thread:
    """A thread of the first block. An instruction's method returns the values of its first operands."""

    def __init__(self, index: int, parameters: bytes) -> None:
        self.constants = bytes(PARAMETERS_AT) + parameters
        self.known = {
            "RZ": 0,
            "URZ": 0,
            "SRZ": 0,
            "PT": 1,
            "UPT": 1,
            "SR_TID.X": index,
            "SR_LANEID": index % 32,
        }
        self.known |= {f"SR_CTAID.{axis}": 0 for axis in "XYZ"} | {"SR_CgaCtaId": 0}
        self.causes: dict[str, str] = {}

    def run(self, kernel: Kernel) -> list[Instruction]:
        """The instructions that it comes to, in order, whether or not a predicate then turns them off."""
        path = []
        at = 0
        for _ in range(LONGEST_PATH):
            path.append(instruction := kernel.code[at])
            at += 1
            if instruction.name not in ("BRA", "EXIT"):
                self.execute(instruction)
                continue
            conditions = [instruction.guard, *filter(PREDICATE.fullmatch, instruction.operands)]
            between_lanes = {"DIV", "ANY"} & {*instruction.modifiers}  # taken only where lanes disagree
            if not between_lanes and all(map(self.read, conditions)):
                if instruction.name == "EXIT":
                    return path
                at = kernel.labels[instruction.operands[-1]]
        raise RuntimeError("the thread does not end")

    def execute(self, instruction: Instruction) -> None:
        name, results = instruction.name, instruction.results
        cause, values = f"the result of {name}", []
        try:
            if not results or not self.read(instruction.guard):
                return
            if method := getattr(self, name.removeprefix("U").lower(), None):
                values = method(instruction.modifiers, *instruction.sources)
        except UnknownValueError as error:
            cause = str(error)
        for result, value in zip_longest(results, values[: len(results)], fillvalue=cause):
            self.write(result, value, instruction.words)

    def write(self, result: str, value: int | str, words: int) -> None:
        """An unknown value is given as its cause."""
        if register := REGISTER.fullmatch(result):
            names = [f"{register[1]}{int(register[2]) + i}" for i in range(words)]
        else:
            names = [result] if result[-1:].isdigit() else []
        for i, name in enumerate(names):
            if isinstance(value, str):
                self.known.pop(name, None)
                self.causes[name] = value
            else:
                self.known[name] = value >> 32 * i & WORD if register else int(value != 0)

    def read(self, operand: str) -> int:
        if operand in self.known:
            return self.known[operand]
        if operand[0] == "!":
            return 1 - self.read(operand[1:])
        if operand[0] in "-~":
            return (~self.read(operand[1:]) + (operand[0] == "-")) & WORD
        if operand.startswith("0x"):
            return int(operand, 16)
        if operand.startswith("c[0x0]"):
            return self.ldc([], operand)[0]
        if REGISTER.fullmatch(operand) and operand not in self.causes:
            return 0  # never written: the compiler packs predicates into such a register, a bit at a time
        raise UnknownValueError(self.causes.get(operand, operand))

    def read_pair(self, operand: str) -> int:
        register = REGISTER.fullmatch(operand)
        return self.read(operand) | (
            self.read(f"{register[1]}{int(register[2]) + 1}") << 32 if register else 0
        )

    def integers(self, modifiers: list[str], *operands: str) -> list[int]:
        return [
            self.read(operand) if "U32" in modifiers else signed(self.read(operand)) for operand in operands
        ]

    def ldc(self, modifiers, source):
        if not source.startswith("c[0x0]"):
            return []
        at = sum(signed(self.read(term)) for term in source[7:-1].split("+"))
        size = (
            8 if "64" in modifiers else 1 if {"U8", "S8"} & {*modifiers} else 2 if "U16" in modifiers else 4
        )
        return [int.from_bytes(self.constants[at : at + size], "little")]

    def mov(self, modifiers, source, *_):
        return [self.read(source)]

    s2r = s2ur = cs2r = r2ur = mov

    def iabs(self, modifiers, source):
        return [abs(signed(self.read(source)))]

    def p2r(self, modifiers, _, rest, mask, kind="P"):
        bits = sum(self.read(f"{kind}{i}") << i for i in range(7) if self.read(mask) >> i & 1)
        return [self.read(rest) & ~self.read(mask) | bits]

    def p2ur(self, modifiers, _, rest, mask):
        return self.p2r(modifiers, _, rest, mask, "UP")

    def r2p(self, modifiers, source, mask):
        return [self.read(source) >> i & 1 for i in range(7) if self.read(mask) >> i & 1]

    def voteu(self, modifiers, source):
        return [self.read(source)]  # how the compiler moves a predicate that all lanes share

    def ldg(self, modifiers, *_):
        return [0]

    lds = ldg

    def syncs(self, modifiers, *_):
        return [1]

    def iadd3(self, modifiers, *terms):
        # A negated term counts as its complement and one, which carries where the term is zero.
        total = sum((~self.read(t[1:]) & WORD) + 1 if t[0] == "-" else self.read(t) for t in terms)
        return [total, total >> 32 > 0, total >> 32 > 1]

    viadd = iadd3

    def imad(self, modifiers, a, b, c, carry="!PT"):
        # A division starts from a float's reciprocal, which is unknown. In the first block it divides zero.
        is_zero = 0 in (self.known.get(a), self.known.get(b))
        product = 0 if is_zero else operator.mul(*self.integers(modifiers, a, b))
        if "HI" in modifiers:
            return [product + self.read_pair(c) >> 32]
        return [product + (self.read_pair(c) if "WIDE" in modifiers else self.read(c)) + self.read(carry)]

    def lea(self, modifiers, low, term, *rest):
        if "HI" not in modifiers:
            total = (self.read(low) << self.read(rest[0]) & WORD) + self.read(term)
            return [total, total >> 32]
        high, shift, *carry = (None, *rest) if "SX32" in modifiers else rest
        whole = self.read(high) << 32 | self.read(low) if high else signed(self.read(low))
        return [(whole << self.read(shift) >> 32) + self.read(term) + sum(map(self.read, carry))]

    def shf(self, modifiers, low, shift, high):
        top = signed(self.read(high)) if {"S32", "S64"} & {*modifiers} else self.read(high)
        whole, by = top << 32 | self.read(low), self.read(shift)
        by = by % 32 if "W" in modifiers else min(by, 64 if {"U64", "S64"} & {*modifiers} else 32)
        return [(whole << by if "L" in modifiers else whole >> by) >> 32 * ("HI" in modifiers)]

    def lop3(self, modifiers, a, b, c, table, _):
        return [truth_table(*map(self.read, (table, a, b, c)))] * 2  # a predicate may come first

    def plop3(self, modifiers, a, b, c, table, _):
        return [self.lop3(modifiers, a, b, c, table, _)[0] & 1]

    def isetp(self, modifiers, a, b, other, low_words=None):
        left, right = self.integers(modifiers, a, b)
        holds = (
            self.read(low_words) if low_words and left == right else COMPARISONS[modifiers[0]](left, right)
        )
        join = next(JOINS[name] for name in modifiers if name in JOINS)
        return [join(bool(holds), self.read(other)), join(not holds, self.read(other))]

    def sel(self, modifiers, a, b, first):
        return [self.read(a if self.read(first) else b)]

    def vimnmx(self, modifiers, *operands):
        return [(min if self.read(operands[-1]) else max)(self.integers(modifiers, *operands[:-1]))]

    vimnmx3 = vimnmx

    def viaddmnmx(self, modifiers, a, b, c, least):
        total = self.read(a) + self.read(b) & WORD
        values = total if "U32" in modifiers else signed(total), *self.integers(modifiers, c)
        return [(min if self.read(least) else max)(values)]

    def prmt(self, modifiers, a, selector, b):
        source = (self.read(b) << 32 | self.read(a)).to_bytes(8, "little")
        digits = (self.read(selector) >> 4 * i & 15 for i in range(4))
        return [
            int.from_bytes(
                bytes(source[d] if d < 8 else 255 * (source[d - 8] >> 7) for d in digits), "little"
            )
        ]
