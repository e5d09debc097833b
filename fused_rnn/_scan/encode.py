"""Writes a recurrence as the words that csrc/binding/program.cpp reads.

program      the count of buffers, the buffers, whether some rows are not live, the place that says
             which, the count of stages, the stages
buffer       kind, width, and what that kind needs: a value, a number, rows or an operand
stage        work, width, and what that work needs: instructions, or sizes and places
instruction  op, the result's place, each operand's place
place        buffer, column, and in a matrix or a sum the row
"""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from .._native import _C
from .graph import Node, Recurrence, Window
from .lower import Buffer, Task, View, lower

_KINDS = ("given", "matrix", "literal", "state", "sequence", "sum", "step", "chunk", "reg")
_WORKS = ("lanes", "total", "product", "outer")


class Program(NamedTuple):
    words: Tensor
    operands: list[int]  # which of the recurrence's it takes, in order
    matrices: set[int]  # among those
    stages: list[list[Task]]


def encode(recurrence: Recurrence) -> Program:
    stages, results = lower(recurrence)
    writer = _Writer(results)
    stage_words = [word for stage in stages for word in writer.stage(stage)]
    buffer_words = [word for buffer in writer.buffers for word in writer.buffer(buffer)]
    head = [len(writer.buffers), *buffer_words, *writer.live(recurrence.live)]
    with torch.inference_mode(False):
        words = torch.tensor([*head, len(stages), *stage_words], device="cpu")
    return Program(words, list(writer.operands), set(writer.matrices), stages)


class _Writer:
    def __init__(self, results: list[Buffer]) -> None:
        self.buffers = {buffer: index for index, buffer in enumerate(results)}
        self.operands: dict[int, int] = {}
        self.matrices: dict[int, Buffer] = {}
        self.registers = [Buffer("reg", 1, number) for number in range(_C.MOST_INSTRUCTIONS)]

    def buffer(self, buffer: Buffer) -> list[int]:
        words, kind = [_KINDS.index(buffer.kind), buffer.width], buffer.kind
        if kind == "literal":
            return [*words, *struct.unpack("q", struct.pack("d", float.fromhex(buffer.detail)))]
        if kind == "given":
            return [*words, self._operand(buffer.detail.operand)]
        if kind == "matrix":
            return [*words, buffer.detail.shape[0], self._operand(buffer.detail.operand)]
        if kind == "state":
            operand, starts_at_zero = buffer.detail
            return [*words, 0] if starts_at_zero else [*words, 1, self._operand(operand)]
        return [*words, buffer.detail] if kind in ("sum", "reg") else words

    def live(self, node: Node | None) -> list[int]:
        found = [n for buffer, n in self.buffers.items() if node and buffer.detail is node.detail]
        return [1, found[0], 0] if found else [0]

    def stage(self, tasks: list[Task]) -> list[int]:
        task = tasks[0]
        if task.op not in _WORKS:
            return [_WORKS.index("lanes"), task.width, len(tasks), *self._instructions(tasks)]
        assert task.home
        work, first, places = _WORKS.index(task.op), task.inputs[0], list(map(self._place, task.inputs))
        if task.op == "total":
            return [work, first.width, *self._result(task), *places[0]]
        if task.op == "outer":
            return [
                work,
                task.width,
                first.width,
                *self._window(task.home[0], task.detail),
                *places[0],
                *places[1],
            ]
        window, transposed = task.detail
        matrix = self.matrices.setdefault(window.operand, Buffer("matrix", window.shape[1], window))
        sizes = [work, task.width, first.width, task.is_hoisted, transposed]
        bias = [1, *places[1]] if len(places) > 1 else [0]
        return [*sizes, *self._result(task), *places[0], *self._window(matrix, window), *bias]

    def _instructions(self, tasks: list[Task]) -> list[int]:
        last_reader = {view.task: task for task in tasks for view in task.inputs}
        free, words = self.registers[::-1], []
        for task in tasks:
            places = [word for view in task.inputs for word in self._place(view)]
            for source in dict.fromkeys(view.task for view in task.inputs):
                if source.home and source.home[0].kind == "reg" and last_reader[source] is task:
                    free.append(source.home[0])
            task.home = task.home or (free.pop(), 0)
            words += [_C.lane_ops.index(task.op), *self._result(task), *places]
        return words

    def _operand(self, operand: int) -> int:
        return self.operands.setdefault(operand, len(self.operands))

    def _number(self, buffer: Buffer) -> int:
        return self.buffers.setdefault(buffer, len(self.buffers))

    def _place(self, view: View) -> list[int]:
        assert view.task.home
        return [self._number(view.task.home[0]), view.task.home[1] + view.first]

    def _result(self, task: Task) -> list[int]:
        return self._place(View(task, 0, task.width))

    def _window(self, buffer: Buffer, window: Window) -> list[int]:
        return [self._number(buffer), window.column, window.row]
