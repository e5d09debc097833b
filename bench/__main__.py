"""Measures fused_rnn against its peers. docs/benchmarks.md describes the method."""

import argparse
import contextlib
import importlib.util
import multiprocessing
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from tqdm import tqdm

from bench import tables
from bench.cases import CELLS, Case
from bench.results import DIRECTORY, Results, Row, describe_machine
from bench.speed import ALL_PEERS, Settings, WrongResult
from bench.suites import SUITES, Shapes, Suite
from fused_rnn import _native

DTYPES = ("float32", "bfloat16", "float16")
FILTERS = ("cell", "hidden", "batch", "steps", "mode", "group", "variant")
QUICK = {"cell": ["lstm", "gru"], "hidden": [64, 256, 1024], "batch": [16], "steps": [100], "group": ["grid"]}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def shape(text: str) -> list[int]:
    sizes = [positive(size) for size in text.split(",")]
    if not 4 <= len(sizes) <= 6 or sizes[5:] > [2]:
        raise argparse.ArgumentTypeError(f"expected T,B,I,H[,LAYERS[,DIRECTIONS (1 or 2)]], got {text}")
    return sizes


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--threads", type=positive, default=torch.get_num_threads())
    add("--dtype", nargs="+", choices=DTYPES, help="default: float32 on the CPU, all three on CUDA")
    add("--peers", nargs="*", choices=ALL_PEERS, help="default: all that are installed")
    add("--seconds", type=float, default=0.1, help="for each contender in each case (default: %(default)s)")
    add("--shape", type=shape, nargs="+", metavar="T,B,I,H[,LAYERS[,DIRECTIONS]]", help="your own shapes")
    add("--seed", type=int, default=Shapes.seed, help="of the random shapes")
    add("--random", type=int, default=Shapes.random_count, metavar="COUNT", help="of the random shapes")
    add("--quick", action="store_true", help="a few grid cases in training and inference")
    add("--save", nargs="?", type=Path, const=DIRECTORY, metavar="DIRECTORY", help="default: bench/results")
    add = parser.add_argument_group("filters").add_argument
    add("--cell", nargs="+", choices=CELLS)
    for size in ("--hidden", "--batch", "--steps"):
        add(size, nargs="+", type=positive)
    add("--mode", nargs="+", choices=["training", "inference", "cell", "stream"])
    add("--group", nargs="+", choices=["grid", "published", "random"])
    add("--variant", nargs="+", help="an option or a stress, as the tables name it")
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = make_parser()
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK)
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch sees no GPU")

    suites = [name for name, suite in SUITES.items() if arguments.device in suite.devices]
    if "avx2" not in _native.instruction_sets():
        suites = [name for name in suites if name != "avx2"]
    if unknown := [name for name in arguments.suites if name not in suites]:
        parser.error(f"no suite {unknown[0]!r} for this device; choose from {', '.join(suites)}")
    brief = arguments.quick or arguments.shape
    arguments.suites = arguments.suites or (["training", "inference"] if brief else suites)

    missing = [peer for peer in arguments.peers or ALL_PEERS if not importlib.util.find_spec(peer)]
    if missing and arguments.peers:
        parser.error(f"--peers: {missing[0]} is not installed")
    if arguments.peers is None:
        arguments.peers = [peer for peer in ALL_PEERS if peer not in missing]
        if missing and arguments.device == "cpu":
            print(f"Not installed, so not compared: {', '.join(missing)}", file=sys.stderr)
    arguments.dtype = arguments.dtype or (DTYPES if arguments.device == "cuda" else ["float32"])
    return arguments


def select_cases(suite: Suite, arguments: argparse.Namespace) -> list[Case]:
    custom = tuple(Case(cell, *sizes, source="custom") for sizes in arguments.shape or [] for cell in CELLS)
    shapes = Shapes(arguments.device, arguments.seed, arguments.random, custom)
    wanted = {name: values for name in FILTERS if (values := getattr(arguments, name))}
    return [
        replace(case, dtype=dtype)
        for case in suite.cases(shapes)
        if all(getattr(case, name) in values for name, values in wanted.items())
        for dtype in suite.dtypes or arguments.dtype
        if case.dtype in ("float32", dtype)  # a published model may run in one dtype only
    ]


@contextlib.contextmanager
def measurer(suite: Suite) -> Iterator[Callable[[Case, Settings], Row]]:
    """Libraries read their environment as they load, so a suite that sets it runs in a new process."""
    if not suite.environment:
        yield suite.measure
        return
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, suite.environment), ProcessPoolExecutor(1, context) as process:
        yield lambda case, settings: process.submit(suite.measure, case, settings).result()


def run_suite(name: str, cases: list[Case], arguments: argparse.Namespace) -> Results:
    suite = SUITES[name]
    peers = tuple(peer for peer in suite.peers if peer in arguments.peers)
    settings = Settings(arguments.device, arguments.threads, arguments.seconds, peers)
    rows = []
    with measurer(suite) as measure, tqdm(cases, desc=name, leave=False, disable=None) as progress:
        for case in progress:
            progress.set_postfix_str(str(case))
            try:
                rows.append(measure(case, settings))
            except WrongResult as error:
                progress.write(f"WRONG RESULT, not timed: {error}", file=sys.stderr)
    command = shlex.join(["python", "-m", "bench", *sys.argv[1:]])
    return Results(name, arguments.device, command, describe_machine(settings.device, settings.threads), rows)


def main() -> None:
    arguments = parse_arguments()
    work = {name: cases for name in arguments.suites if (cases := select_cases(SUITES[name], arguments))}
    if not work:
        sys.exit("No case passes the filters. Use --shape for a size that the suites lack.")
    runs, wrong = [], 0
    for name, cases in work.items():
        results = run_suite(name, cases, arguments)
        runs.append(results)
        wrong += len(cases) - len(results.rows)
        table = tables.case_table(results, tables.worst_first(results.rows))
        print(f"\n{SUITES[name].title}\n\n{table}", flush=True)
        if arguments.save and len(results.rows) == len(cases):
            results.save(arguments.save)
    print(f"\n{tables.target_table(runs)}\n\n{tables.machine_line(runs[0])}")
    if wrong:
        sys.exit(f"{wrong} cases gave wrong results; their suites were not saved.")


if __name__ == "__main__":
    main()
