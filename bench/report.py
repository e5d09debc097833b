"""Renders the tables in docs/ and the chart docs/speed.png from saved results."""

import argparse
import statistics
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from bench import tables
from bench.cases import CELLS, Case
from bench.results import DIRECTORY, Results, Row
from bench.suites import SUITES

BEGIN, END = "<!-- results: written by python -m bench.report -->", "<!-- end of results -->"
CHARTED = {
    "training": "Training",
    "inference": "Inference",
    "stream": "Stream",
}
PEER_NAMES = {"torch": "torch.nn", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
LONGEST_TABLE = 60  # a longer one is summarised


def load_runs(directory: Path) -> list[Results]:
    runs = map(Results.load, directory.glob("*.jsonl"))
    return sorted(runs, key=lambda results: (results.device, list(SUITES).index(results.suite)))


def render_tables(runs: list[Results]) -> str:
    blocks = []
    for device in dict.fromkeys(results.device for results in runs):
        chosen = [results for results in runs if results.device == device]
        machines = dict.fromkeys(map(tables.machine_line, chosen))
        blocks += [f"## Results: {device.upper()}", *(f"Measured with {machine}." for machine in machines)]
        blocks += ["### Targets", tables.target_table(chosen)]
        for results in chosen:
            blocks += [f"### {SUITES[results.suite].title}", f"`{results.command}`", *_suite_tables(results)]
    return "\n\n".join(blocks)


def _suite_tables(results: Results) -> list[str]:
    if results.suite == "integration":
        return ["The times are in [the page on PyTorch's tools](pytorch.md#timings)."]
    if len(results.rows) <= LONGEST_TABLE:
        return [tables.case_table(results, results.rows)]
    blocks = [tables.summary_table(results.rows, lambda row: _kind(row.case))]
    if models := [row for row in results.rows if row.case.group == "published"]:
        blocks += ["Published models:", tables.case_table(results, models)]
    blocks += ["The five worst cases:", tables.case_table(results, tables.worst_first(results.rows)[:5])]
    return [*blocks, "Every case is in [bench/results](../bench/results)."]


def _kind(case: Case) -> str:
    if case.group == "published":
        return "published"
    shapes = case.variant or (f"grid T{case.steps}" if case.group == "grid" else case.group)
    return f"{case.cell.upper()} {case.mode} {case.dtype} {shapes}"


def draw_chart(runs: list[Results], path: Path) -> None:
    """A panel for each job, a dot for each case, and a bar at each cell's geometric mean."""
    runs = [results for results in runs if results.suite in CHARTED and any(r.ratio for r in results.rows)]
    figure = Figure(figsize=(3.1 * len(runs) + 0.5, 3.7), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    for panel, results in zip(panels, runs, strict=True):
        for position, cell in enumerate(CELLS):
            rows = [row for row in results.rows if row.case.cell == cell and row.ratio]
            if rows:
                _draw_cell(panel, position, rows)
        peers = [name for peer, name in PEER_NAMES.items() if any(peer in row.peers for row in results.rows)]
        against = "cuDNN" if results.device == "cuda" else ", ".join(peers)
        panel.set_title(f"{CHARTED[results.suite]} ({results.device.upper()})\nvs {against}", fontsize=10)
        panel.set_xticks(range(len(CELLS)), [cell.upper() for cell in CELLS])
        panel.set_xlim(-0.5, len(CELLS) - 0.3)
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
    panel.text(position + 0.28, mean, f"{mean:.1f}x", va="center", fontsize=9, fontweight="bold")


def render_paths(results: Results) -> str:
    return f"{tables.path_table(results.rows)}\n\nMeasured with {tables.machine_line(results)}."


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
    for results in runs:
        if results.suite == "integration":
            write_between_markers(arguments.docs / "pytorch.md", render_paths(results))
    draw_chart(runs, arguments.docs / "speed.png")


if __name__ == "__main__":
    main()
