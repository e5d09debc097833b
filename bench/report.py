"""Renders the tables in docs/benchmarks.md and the chart docs/speed.png from saved results."""

import argparse
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from bench import tables
from bench.cases import CELLS, Case
from bench.integration import FUSED, NOT_OUR_KERNELS
from bench.results import DIRECTORY, Results, Row
from bench.suites import SUITES
from bench.targets import is_compared, is_large

BEGIN, END = "<!-- results: written by python -m bench.report -->", "<!-- end of results -->"
PEER_NAMES = {
    "torch": "torch.nn",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "jax": "JAX",
    "opacus": "Opacus",
}
LONG_GRID, SEQUENCES, FRAMES = "Grid, T=100", "Whole sequences", "Frame by frame"
PATH_KINDS = {"Fused": FUSED, "The same kernels on both sides": NOT_OUR_KERNELS}
AWKWARD = {
    "transposed": "Transposed weights",
    "tiny": "H up to 18",
    "wide": "20,000 inputs and H=1",
    "one_step": "One step",
}
# The chart's panels: a title, and the kind of case that README.md quotes
CHARTED = {
    "training": ("Training, 100 steps", LONG_GRID),
    "inference": ("Inference over sequences", SEQUENCES),
    "stream": ("Stream, frame by frame", FRAMES),
}


def load_runs(directory: Path) -> list[Results]:
    runs = map(Results.load, directory.glob("*.jsonl"))
    return sorted(runs, key=lambda results: (results.device, list(SUITES).index(results.suite)))


def render_tables(runs: list[Results]) -> str:
    blocks = []
    for device in dict.fromkeys(results.device for results in runs):
        chosen = [results for results in runs if results.device == device]
        machines = dict.fromkeys(map(tables.machine_line, chosen))
        setups = [f"With {machine}." for machine in machines]
        setups.append(
            "Each file in [bench/results](../bench/results) starts with its command and its machine."
        )
        blocks += [f"## Results: {device.upper()}", *setups]
        for results in chosen:
            suite = SUITES[results.suite]
            against = _peers(results) or f"the {suite.baseline} figure"
            blocks.append(tables.summary_table(f"`{results.suite}`, against {against}", _by_kind(results)))
        blocks += [f"## Targets: {device.upper()}", tables.target_table(chosen)]
    return "\n\n".join(blocks)


def _peers(results: Results) -> str:
    names = [name for peer, name in PEER_NAMES.items() if any(peer in row.peers for row in results.rows)]
    return "cuDNN" if results.device == "cuda" else ", ".join(names)


def _by_kind(results: Results) -> dict[str, list[Row]]:
    several_dtypes = len({row.case.dtype for row in results.rows}) > 1
    kinds = defaultdict(list)
    for row in results.rows:
        kinds[_kind(results.suite, row.case) + f", {row.case.dtype}" * several_dtypes].append(row)
    return kinds


def _kind(suite: str, case: Case) -> str:
    match suite:
        case "training":
            return f"Grid, T={case.steps}" if case.group == "grid" else "Other shapes"
        case "inference":
            return SEQUENCES
        case "steps":
            return "Cell classes" if case.mode == "cell" else "Layers at T=1"
        case "stream":
            return FRAMES if case.steps == 1 else "Short chunks"
        case "tf32" | "bf16":
            return f"{case.mode.title()}, {'H >= 256 and B >= 16' if is_large(case) else 'other shapes'}"
        case "int8":
            return (
                FRAMES if case.mode == "stream" else "Grid, T=100" if case.group == "grid" else "Other shapes"
            )
        case "scan" if case.variant != "mask":
            return f"H={case.hidden}, B={case.batch}" if is_compared(case) else "Other shapes"
        case "awkward":
            return f"{AWKWARD[case.variant]}, {case.mode}"
        case "interfaces":
            return "`functional`, other layouts, packed input, autocast"
        case "enable" if case.mode == "cell":
            return "Cell classes"
        case "integration":
            name = next(name for name, paths in PATH_KINDS.items() if case.variant in paths)
            return f"{name}: {', '.join(PATH_KINDS[name])}"
    return f"`{case.variant}`" if case.variant else case.mode.title()


def charted_rows(results: Results) -> tuple[str, list[Row]]:
    """A panel's title and cases. A run without the usual kind shows all that it has."""
    title, kind = CHARTED[results.suite]
    rows = [row for row in results.rows if row.ratio]
    usual = [row for row in rows if _kind(results.suite, row.case) == kind]
    return (title, usual) if usual else (SUITES[results.suite].title, rows)


def draw_chart(runs: list[Results], path: Path) -> None:
    """A panel for each job, a dot for each case, and a bar at each cell's geometric mean."""
    runs = [results for results in runs if results.suite in CHARTED and any(r.ratio for r in results.rows)]
    figure = Figure(figsize=(3.1 * len(runs) + 0.5, 3.7), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    for panel, results in zip(panels, runs, strict=True):
        title, charted = charted_rows(results)
        for position, cell in enumerate(CELLS):
            if rows := [row for row in charted if row.case.cell == cell]:
                _draw_cell(panel, position, rows)
        panel.set_title(f"{title} ({results.device.upper()})\nvs {_peers(results)}", fontsize=10)
        panel.set_xticks(range(len(CELLS)), [cell.upper() for cell in CELLS])
        panel.set_xlim(-0.5, len(CELLS) - 0.2)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.grid(axis="y", alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yscale("log", base=2)
    panels[0].yaxis.set_major_locator(LogLocator(base=2, numticks=20))
    panels[0].yaxis.set_major_formatter("{x:g}x")
    panels[0].set_ylabel("Speed over the fastest peer")
    hardware = dict.fromkeys(
        run.machine.get("gpu") or f"{run.machine['processor']}, {run.machine['threads']} threads"
        for run in runs
    )
    legend = "Dots: cases, by hidden size from left to right. Bars: geometric means."
    figure.supxlabel(f"{legend}\n{'; '.join(hardware)}", fontsize=8, color="dimgray")
    figure.savefig(path, metadata={"Software": None})


def _draw_cell(panel: Axes, position: int, rows: list[Row]) -> None:
    ratios = [row.ratio for row in sorted(rows, key=lambda row: row.case.hidden)]
    offsets = [position + 0.44 * ((index + 0.5) / len(ratios) - 0.5) for index in range(len(ratios))]
    colors = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
    panel.scatter(offsets, ratios, s=10, c=colors, alpha=0.55, linewidths=0)
    mean = statistics.geometric_mean(ratios)
    panel.hlines(mean, position - 0.25, position + 0.25, color="black", linewidth=2)
    panel.text(position + 0.28, mean, tables.mean_ratio(ratios), va="center", fontsize=8, fontweight="bold")


def write_between_markers(page: Path, text: str) -> None:
    before, begin, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        sys.exit(f"{page} lacks the markers {BEGIN} and {END}")
    page.write_text(f"{before}{begin}\n\n{text}\n\n{end}{after}", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=DIRECTORY)
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs")
    arguments = parser.parse_args()
    runs = load_runs(arguments.results)
    if not any(results.suite in CHARTED for results in runs):
        sys.exit(f"{arguments.results} has nothing to chart: run `python -m bench --save` first.")
    write_between_markers(arguments.docs / "benchmarks.md", render_tables(runs))
    draw_chart(runs, arguments.docs / "speed.png")


if __name__ == "__main__":
    main()
