"""Gives a recurrence's values their places in memory, and sorts its work into stages."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._native import _C
from .graph import Node, Recurrence, in_order


@dataclass(eq=False)
class Buffer:
    kind: str  # of csrc/core/program.h. "scratch" becomes "step" or "chunk"
    width: int
    detail: Any = None
    is_gathered: bool = False  # its rows may be in another order, which only lanes can follow


@dataclass(eq=False)
class Task:
    """Computes one value. A "leaf" is there from the start, and a "join" once its inputs have filled it."""

    op: str
    width: int
    inputs: list["View"] = field(default_factory=list)
    detail: Any = None
    home: tuple[Buffer, int] | None = None  # with its first column
    after: list["Task"] = field(default_factory=list)  # these still read what this overwrites
    is_hoisted: bool = False
    # Even phases are loops over a chunk's steps. Odd ones hold the hoisted products between those.
    phase: int = 0

    def earlier(self) -> list["Task"]:
        return [view.task for view in self.inputs] + self.after


class View(NamedTuple):
    task: Task
    first: int
    width: int


class Schedule(NamedTuple):
    stages: list[list[Task]]
    results: list[Buffer]


NOT_LANES = ("leaf", "join", "product", "total", "outer")
_PAIRS = {"mul_add", "add_sigmoid", "add_tanh", "mul_through_sigmoid", "mul_through_tanh"}
_ON_ROWS = {"product": 1, "total": 1, "outer": 2}  # with the number of inputs whose rows each reads


def lower(recurrence: Recurrence) -> Schedule:
    views = _make_tasks(recurrence)
    results = [Buffer("sequence", node.width, None, bool(recurrence.live)) for node in recurrence.outputs]
    sinks = [_place(views[node], buffer, 0) for node, buffer in zip(recurrence.outputs, results, strict=True)]
    states = [views[state].task for state, _ in recurrence.carries]
    results += [state.home[0] for state in states if state.home]
    for outers in recurrence.sums:
        results.append(Buffer("sum", outers[0].window.shape[1], outers[0].window.shape[0]))
        for left, right, window in outers:
            inputs = [views[left], views[right]]
            sinks.append(Task("outer", right.width, inputs, window, (results[-1], 0), is_hoisted=True))

    followers = [views[following] for _, following in recurrence.carries]
    for task in reversed(in_order([*sinks, *(view.task for view in followers)], Task.earlier)):
        _settle(task)
    commits = _commit(states, followers, sinks)
    tasks = in_order([*commits, *sinks], Task.earlier)
    tasks += _assign_phases(tasks)
    stages = _sort_into_stages(in_order(tasks, Task.earlier))
    _give_scratch(stages)
    return Schedule(stages, results)


def _whole(task: Task) -> View:
    return View(task, 0, task.width)


def _copy(view: View, home: tuple[Buffer, int] | None = None) -> Task:
    return Task("copy", view.width, [view], home=home)


def _make_tasks(recurrence: Recurrence) -> dict[Node, View]:
    nodes = in_order(recurrence.roots())
    uses = Counter([*recurrence.roots(), *(arg for node in nodes for arg in node.args)])
    feeds_state = set(in_order(following for _, following in recurrence.carries))
    views: dict[Node, View] = {}
    for node in nodes:
        inputs = [views[arg] for arg in node.args]
        if node.op in ("columns", "detach"):
            views[node] = View(inputs[0].task, inputs[0].first + (node.detail or 0), node.width)
            continue
        task = Task(node.op, node.width, inputs, node.detail)
        if not inputs:
            is_gathered = node.op == "given" and bool(recurrence.live)
            task = Task("leaf", node.width, home=(Buffer(node.op, node.width, node.detail, is_gathered), 0))
        elif node.op == "product":
            task.is_hoisted = not (node.reads_state and node in feeds_state)
        else:
            for index, arg in enumerate(node.args[: 2 if node.op == "add" else 1]):
                inner, both = inputs[index].task, f"{arg.op}_{node.op}"
                if both in _PAIRS and uses[arg] == 1 and inner.op == arg.op:
                    task = Task(both, node.width, [*inner.inputs, *inputs[:index], *inputs[index + 1 :]])
        views[node] = _whole(task)
    return views


def _place(view: View, buffer: Buffer, column: int) -> Task:
    """Has the value computed in that place, or else copied there."""
    task = view.task
    is_barred = buffer.kind != "scratch" if task.is_hoisted else buffer.is_gathered and task.op in _ON_ROWS
    if task.home or view.width != task.width or is_barred:
        return _copy(view, (buffer, column))
    task.home = buffer, column
    for index, part in enumerate(task.inputs if task.op == "join" else ()):
        task.inputs[index] = _whole(_place(part, buffer, column))
        column += part.width
    return task


def _settle(task: Task) -> None:
    """Gives a join its buffer, and a product or a sum operands that it can read."""
    if task.op == "join" and not task.home:
        _place(_whole(task), Buffer("scratch", task.width), 0)
    for index, view in enumerate(task.inputs[: _ON_ROWS.get(task.op, 0)]):
        source = view.task.home[0] if view.task.home else Buffer("scratch", 0)
        may_repeat_rows = task.op == "product" and source.kind in ("given", "literal")
        if source.is_gathered or may_repeat_rows or (task.is_hoisted and source.kind != "scratch"):
            task.inputs[index] = _whole(_copy(view))


def _is_state(task: Task) -> bool:
    return task.op == "leaf" and task.home is not None and task.home[0].kind == "state"


def _commit(states: list[Task], followers: list[View], sinks: list[Task]) -> list[Task]:
    """The tasks that write the next states, each once nothing reads the old one any more."""
    followers = [_whole(_copy(view)) if _is_state(view.task) else view for view in followers]
    tasks = in_order([*sinks, *(view.task for view in followers)], Task.earlier)
    readers = defaultdict(list)
    for task in tasks:
        for view in task.inputs:
            readers[view.task].append(task)
    sources = Counter(view.task for view in followers)
    commits = []
    for state, view in zip(states, followers, strict=True):
        task = view.task
        is_free = not (task.home or task.is_hoisted or readers[task]) and sources[task] == 1
        may_read = state if task.op not in (*NOT_LANES, "spread") else None
        is_safe = all(read.task is may_read for read in task.inputs if _is_state(read.task))
        commit = task if is_free and is_safe and view.width == task.width else _copy(view)
        commit.home, commit.after = state.home, [reader for reader in readers[state] if reader is not commit]
        commits.append(commit)
    return commits


def _assign_phases(tasks: list[Task]) -> list[Task]:
    """Returns the copies by which loops after the main one get to see a state."""
    stateful: set[Task] = set()
    for task in tasks:
        if (task.home and task.home[0].kind == "state") or not stateful.isdisjoint(task.earlier()):
            stateful.add(task)

    def ready(task: Task) -> int:
        return max((view.task.phase + view.task.phase % 2 for view in task.inputs), default=0)

    for task in tasks:
        task.phase = 0 if task in stateful else ready(task) + task.is_hoisted
    main = max((task.phase + 1 for task in tasks if task.op == "product" and task not in stateful), default=0)
    copies: dict[Task, Task] = {}
    for task in (task for task in tasks if task in stateful):
        task.phase = max(main, ready(task)) + task.is_hoisted
        for index, view in enumerate(task.inputs):
            if task.phase > main and _is_state(view.task):
                copy = copies.setdefault(view.task, _copy(_whole(view.task)))
                copy.phase, task.inputs[index] = main, view._replace(task=copy)
    for task in tasks:
        task.after = [reader for reader in task.after if reader.phase <= main]
        task.after += [
            copy for state, copy in copies.items() if task.home is state.home and task is not state
        ]

    # What needs no state waits until it is wanted, so that it can stay in a register.
    wanted_by: dict[Task, int] = defaultdict(lambda: main)
    for task in reversed(tasks):
        if task not in stateful and (task.op == "outer" or not task.is_hoisted):
            task.phase = max(task.phase, wanted_by[task] + task.is_hoisted)
        for view in task.inputs:
            wanted_by[view.task] = min(wanted_by[view.task], task.phase - task.is_hoisted)
    return list(copies.values())


def _sort_into_stages(tasks: list[Task]) -> list[list[Task]]:
    """Products go first, so that each stage of lanes finds as much as possible to do."""
    done = {task for task in tasks if task.op == "leaf"}
    stages = []
    for phase in sorted({task.phase for task in tasks}):
        waiting = [task for task in tasks if task.phase == phase and task not in done]
        while waiting:
            ready = [task for task in waiting if done.issuperset(task.earlier())]
            others = [task for task in ready if task.op in NOT_LANES]
            stage = others[:1] or _gather_lanes(waiting, ready[0].width, done)
            stages += [stage] if stage[0].op != "join" else []
            done.update(stage)
            waiting = [task for task in waiting if task not in done]
    return stages


def _gather_lanes(waiting: list[Task], width: int, done: set[Task]) -> list[Task]:
    """Tasks that depend on each other only lane by lane."""
    stage: dict[Task, None] = {}
    for task in waiting:
        if task.width != width or task.op in NOT_LANES or len(stage) == _C.MOST_INSTRUCTIONS:
            continue
        can_read = all(
            view.task in done or (view.task in stage and view.width == width) for view in task.inputs
        )
        can_write = all(
            reader in done or (reader in stage and reader.op != "spread") for reader in task.after
        )
        if can_read and can_write:
            stage[task] = None
    return list(stage)


def _give_scratch(stages: list[list[Task]]) -> None:
    """Values that one stage of lanes keeps to itself stay without a home, for its registers."""
    stage_of = {task: index for index, stage in enumerate(stages) for task in stage}
    phases: dict[Buffer, set[int]] = defaultdict(set)
    for task in stage_of:
        for source in (view.task for view in task.inputs):
            if not source.home and stage_of[source] != stage_of[task]:
                source.home = Buffer("scratch", source.width), 0
    for task in stage_of:
        for used in (task, *(view.task for view in task.inputs)):
            if used.home:
                phases[used.home[0]].add(task.phase)
    for buffer, seen in phases.items():
        if buffer.kind == "scratch":
            buffer.kind = "step" if len(seen) == 1 and min(seen) % 2 == 0 else "chunk"
