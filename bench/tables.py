"""Results as Markdown tables, which read well in a terminal too."""

import statistics

from bench.cases import CELLS
from bench.results import Results, Row
from bench.suites import SUITES
from bench.targets import judge


def case_table(results: Results, rows: list[Row]) -> str:
    peers = list(dict.fromkeys(peer for row in rows for peer in row.peers))
    baseline = SUITES[results.suite].baseline
    lines = [["Case", "Unit", "Ours", *peers, "Ratio", "Limit", baseline, f"Ours / {baseline}"]]
    lines[0] += ["Our error", *(f"{peer}'s" for peer in peers)]
    for row in rows:
        figures = map(_figure, [row.ours, *map(row.peers.get, peers)])
        share = f"{row.share:.0%}" if row.share else ""
        ratio, cost = _ratio(row.ratio), _ratio(row.cost)
        lines.append([str(row.case), row.unit, *figures, ratio, share, _figure(row.baseline), cost])
        lines[-1] += [_error((row.errors or {}).get(name)) for name in ("ours", *peers)]
    return _markdown(lines)


def worst_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row.ratio or 1 / (row.cost or 1))


def summary_table(title: str, kinds: dict[str, list[Row]]) -> str:
    """A line for each kind of case and a column for each cell: the mean ratio, and the worst in brackets.

    A narrow mode adds its mean speed over the baseline, and its median error beside the most exact peer's.
    """
    lines = [[title, *(cell.upper() for cell in CELLS), "Over our float32", "Our error", "Peer's error"]]
    for kind, rows in kinds.items():
        lines.append([kind])
        for cell in CELLS:
            own = [row for row in rows if row.case.cell == cell]
            if any(row.ratio for row in rows):
                ratios = [row.ratio for row in own if row.ratio]
            else:
                ratios = [1 / row.cost for row in own if row.cost]
            lines[-1].append(f"{mean_ratio(ratios)} ({min(ratios):.2f})" if ratios else "")
        lines[-1] += _narrow_summary(rows) if rows[0].errors else [""] * 3
    return _markdown(lines)


def _narrow_summary(rows: list[Row]) -> list[str]:
    gains = [1 / row.cost for row in rows]
    ours = statistics.median(row.errors["ours"] for row in rows)
    theirs = [min(row.errors[peer] for peer in row.peers) for row in rows if row.peers]
    return [
        f"{mean_ratio(gains)} ({min(gains):.2f})",
        _error(ours),
        _error(statistics.median(theirs) if theirs else None),
    ]


def mean_ratio(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}x"


def target_table(runs: list[Results]) -> str:
    lines = [["Target", "Bound", "Figure", "Verdict", "Cases", "Outside"]]
    for results in runs:
        for verdict in judge(results):
            target = verdict.target
            bound = f"{'<=' if target.summary is max else '>='} {target.bound:g}"
            outcome = [f"{verdict.figure:.3f}", "met" if verdict.met else "MISSED", str(verdict.cases)]
            lines.append([f"{results.suite}: {target.text}", bound, *outcome, str(verdict.failing or "")])
    return _markdown(lines)


def machine_line(results: Results) -> str:
    return ", ".join(f"{name} {value}" for name, value in results.machine.items())


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _error(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}"


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _markdown(lines: list[list[str]]) -> str:
    """The first line is the header. Empty columns are left out; all but the first are right-aligned."""
    columns = []
    for index, (title, *cells) in enumerate(zip(*lines, strict=True)):
        if any(cells):
            width = max(3, *map(len, [title, *cells]))
            rule, pad = ("-" * (width - 1) + ":", str.rjust) if index else ("-" * width, str.ljust)
            columns.append([pad(cell, width) for cell in [title, rule, *cells]])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
