"""Rewrites the figures in README.md and docs/performance.md from benchmarks/results/*.json.

A file's name starts with its suite's, as in large.json or random-2.json. Text between the lines
`<!-- begin NAME -->` and `<!-- end NAME -->` is replaced, and all other text is kept.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks import charts, measure, results
from benchmarks.cases import Case
from benchmarks.results import HELD_TO_TARGETS, OURS, PEERS, Record
from benchmarks.suites import SUITES, Settings, jobs

PAGES = ("README.md", "docs/performance.md")

_TITLES = {
    "large": "Large arrays",
    "small": "Small arrays",
    "widths": "Norms by width",
    "activations": "Every activation",
    "layouts": "Hard layouts",
    "fused": "Fused chains",
    "backward": "Backward passes",
    "graphs": "CUDA graphs",
    "models": "Whole models",
    "random": "Random draws",
    "costs": "Other costs",
}
_HEADLINES = ("large", "small", "widths", "fused", "backward", "models")
_LABELS = OURS | {name: peer.label for name, peer in PEERS.items()}
_RIVALS = _LABELS | {"copy": "of copy", "eager": "The better of eager PyTorch and CuPy"}
_LARGE_TARGETS = {"eager": 2.3, "cupy": 6.0, "compile": 1.1}  # For the geometric mean.
_MEDIAN_TARGET = 0.95  # Of copy speed, for a width sweep and for large dense draws.
_MOST_OPEN_ROWS = 10
_NOT_MEASURED = "Not measured."
_MARKED = re.compile(r"(<!-- begin (\w+) -->\n).*?(<!-- end \2 -->)", re.DOTALL)


@dataclass
class Suite:
    """A suite's runs by file name. Each case carries its own run's "copy" rate."""

    name: str
    runs: dict[str, Record] = field(default_factory=dict)
    cases: list[Record] = field(default_factory=list)
    figures: list[Record] = field(default_factory=list)


def load(folder: Path) -> dict[str, Suite]:
    suites = {name: Suite(name) for name in _TITLES}
    for path in sorted(folder.glob("*.json")):
        suite = suites.get(re.split("[^a-z]", path.name)[0])
        if suite is None:
            raise ValueError(f"{path} is of no suite; expected a name among {', '.join(suites)}")
        run = suite.runs[path.name] = json.loads(path.read_text())
        if not run["machine"]["gpu"]:
            raise ValueError(f"{path} was not measured on a GPU; run the suite without --smoke")
        suite.cases += [case | {"copy": run["copy"]} for case in run["cases"]]
        suite.figures += run["figures"]
    return suites


# Numbers


def _speeds(
    cases: Iterable[Record], rival: str, among: Sequence[str] = HELD_TO_TARGETS
) -> list[float]:
    return list(filter(None, (results.speed(case, rival, case["copy"], among) for case in cases)))


def _misses(case: Record) -> dict[str, tuple[float, float]]:
    return results.misses(case, case["copy"])


def _shortfall(case: Record) -> float:
    """0 for a failure, 1 where every target is met, and otherwise the least share of a target."""
    shares = (reached / wanted for reached, wanted in _misses(case).values())
    return 0 if results.failed(case) else min(shares, default=1)


def _flawed(suite: Suite) -> int:
    cases = sum(_shortfall(case) < 1 for case in suite.cases)
    return cases + sum(map(results.over_limit, suite.figures))


def _with_targets(suite: Suite) -> int:
    cases = sum(
        results.failed(case) or any(_speeds([case], rival) for rival in case["targets"])
        for case in suite.cases
    )
    return cases + sum(figure["limit"] is not None for figure in suite.figures)


def _entered(cases: Iterable[Record]) -> list[str]:
    names = {name for case in cases for name in (*case["times"], *case["errors"])}
    return [name for name in _LABELS if name in names]


def _ratio(value: float, rival: str) -> str:
    return f"{value:.1%}".replace(".0", "") if rival == "copy" else f"{value:.2f}x"


def _judged(value: float, rival: str, target: float) -> str:
    verdict = "meets {}" if value >= target else "**misses {}**"
    return f"{_ratio(value, rival)}: {verdict.format(_ratio(target, rival))}"


def _mean(cases: list[Record], rival: str, among: Sequence[str] = HELD_TO_TARGETS) -> str:
    speeds = _speeds(cases, rival, among)
    return _ratio(geometric_mean(speeds), rival) if speeds else ""


# Markdown


def _table(header: Sequence[str], rows: Iterable[Sequence[object]], words: int = 0) -> str:
    """The first column and the last `words` hold words, and the others numbers."""
    rule = ["---", *["--:"] * (len(header) - 1 - words), *["---"] * words]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def _folded(summary: str, text: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{text}\n\n</details>"


def _link(suite: Suite, page: str = "") -> str:
    title = _TITLES[suite.name]
    return f"[{title}]({page}#{title.lower().replace(' ', '-')})"


def _case_table(cases: list[Record], with_copy: bool) -> str:
    columns = _entered(cases)

    def row(case: Record) -> Iterator[str]:
        times = {name: results.time_of(case, name) for name in columns}
        fastest = min(filter(None, times.values()), default=None)
        yield case["name"]
        for name, time in times.items():
            text = f"{time:,.{int(time < 100)}f}" if time else "failed" * (name in case["errors"])
            yield f"**{text}**" if time and time == fastest else text
        if with_copy:
            yield _mean([case], "copy")
        missed = [
            f"{_ratio(wanted, rival)} {_RIVALS[rival]}"
            for rival, (_, wanted) in _misses(case).items()
        ]
        yield "**failed**" if results.failed(case) else ", ".join(missed)

    header = ["Case", *[_LABELS[name] for name in columns], *["Of copy"] * with_copy, "Misses"]
    return _table(header, [list(row(case)) for case in cases], words=1)


def _figure_table(figures: list[Record]) -> str:
    def row(figure: Record) -> list[str]:
        value, limit = (
            "" if figure[key] is None else f"{figure[key]:,g} {figure['unit']}".strip()
            for key in ("value", "limit")
        )
        return [
            figure["name"],
            value,
            f"**misses {limit}**" if results.over_limit(figure) else limit,
        ]

    return _table(["Cost", "Measured", "Target, at most"], map(row, figures))


# The parts of a suite's section


def _cases(suite: Suite) -> Iterator[str]:
    """All of them. A long table is folded, and leaves its worst cases in view."""
    with_copy = suite.name != "small" and bool(_speeds(suite.cases, "copy"))
    table = _case_table(suite.cases, with_copy)
    if suite.name == "large" or len(suite.cases) <= 2 * _MOST_OPEN_ROWS:
        yield table
        return
    if flawed := sorted((case for case in suite.cases if _shortfall(case) < 1), key=_shortfall):
        worst = f" The worst {_MOST_OPEN_ROWS}:" if len(flawed) > _MOST_OPEN_ROWS else ""
        yield f"Cases that miss a target: {len(flawed)} of {len(suite.cases)}.{worst}"
        yield _case_table(flawed[:_MOST_OPEN_ROWS], with_copy)
    yield _folded(f"All {len(suite.cases)} cases", table)


def _large(suite: Suite) -> Iterator[str]:
    with_both = [case for case in suite.cases if {"torch", "cupy"} <= {*_entered([case])}]
    rows = [
        (_RIVALS[rival], len(speeds), _judged(geometric_mean(speeds), rival, target))
        for rival, target in _LARGE_TARGETS.items()
        if (speeds := _speeds(with_both if rival == "eager" else suite.cases, rival))
    ]
    if rows:
        yield _table(["Against", "Cases", "Geometric mean"], rows)


def _sweeps(suite: Suite) -> dict[str, list[Record]]:
    sweeps: dict[str, list[Record]] = {}
    for case in sorted(suite.cases, key=lambda case: case["shape"][-1]):
        sweeps.setdefault(f"{case['function']} {case['dtype']}", []).append(case)
    return sweeps


def _widths(suite: Suite) -> Iterator[str]:
    yield "![Share of copy speed against width, for cukern and its peers](images/widths.svg)"
    rows = [
        (
            title,
            len(shares),
            _judged(median(shares), "copy", _MEDIAN_TARGET),
            _ratio(min(shares), "copy"),
        )
        for title, cases in _sweeps(suite).items()
        if (shares := _speeds(cases, "copy"))
    ]
    yield _table(["Sweep", "Widths", "Median share of copy", "Lowest"], rows)


def _draws(run: Record) -> Iterator[str]:
    cases = [case | {"copy": run["copy"]} for case in run["cases"]]
    text = f"**Seed {run['seed']}**, {len(cases)} draws."
    if shares := results.large_dense_shares(run):
        share = _judged(median(shares), "copy", _MEDIAN_TARGET)
        text += f" The {len(shares)} large dense ones' median share of copy speed is {share}."
    yield text
    rows = []
    for name, label in OURS.items():
        if drawn := [case for case in cases if name in _entered([case])]:
            speeds = _speeds(drawn, "eager", [name])
            lowest = _ratio(min(speeds), "eager") if speeds else ""
            slow = sum(speed < 1 / 1.1 for speed in speeds)
            rows.append((label, len(drawn), _mean(drawn, "eager", [name]), lowest, slow))
    yield _table(["Arrays", "Draws", "Mean speed", "Lowest", "Over 10% slower"], rows)

    failures = list(filter(results.failed, cases))
    timed = [case for case in cases if _speeds([case], "eager") and not results.failed(case)]
    slowest = sorted(timed, key=lambda case: _speeds([case], "eager"))[:_MOST_OPEN_ROWS]
    yield "The worst draws with CuPy arrays or tensors, after any that failed:"
    yield _case_table(failures + slowest, with_copy=False)


def _gaps(suite: Suite) -> Iterator[str]:
    """What the suite defines and its runs lack."""
    if suite.name not in SUITES or suite.name == "random":
        return
    measured = {case["name"]: case for case in suite.cases}
    defined = [job for job in jobs(suite.name, Settings(())) if isinstance(job, Case)]
    gaps = []
    if absent := sum(case.name not in measured for case in defined):
        gaps.append(f"{absent} of the suite's {len(defined)} cases")
    for peer in PEERS:
        able = [c.name for c in defined if c.name in measured and measure.entrants(c, [peer])]
        if absent := sum(peer not in _entered([measured[name]]) for name in able):
            gaps.append(_LABELS[peer] + (f" on {absent} cases" if absent < len(able) else ""))
    if gaps:
        yield f"Not measured: {'; '.join(gaps)}."


def _section(suite: Suite) -> Iterator[str]:
    if not suite.cases and not suite.figures:
        yield _NOT_MEASURED
        return
    if suite.name == "random":
        for run in suite.runs.values():
            yield from _draws(run)
    elif suite.cases:
        if suite.name == "large":
            yield from _large(suite)
        if suite.name == "widths":
            yield from _widths(suite)
        yield from _cases(suite)
    if suite.figures:
        yield _figure_table(suite.figures)
    yield from _gaps(suite)


# What stands for all the suites


def _runs(suites: dict[str, Suite]) -> dict[str, Record]:
    return {name: run for suite in suites.values() for name, run in suite.runs.items()}


def _summary(suites: dict[str, Suite], page: str = "") -> Iterator[str]:
    peers = [peer for peer in PEERS if any(_speeds(s.cases, peer) for s in suites.values())]

    def row(suite: Suite) -> Iterator[str]:
        yield _link(suite, page)
        yield f"{_flawed(suite)} of {_with_targets(suite)}" if suite.runs else "not measured"
        shares = _speeds([case for case in suite.cases if "copy" in case["targets"]], "copy")
        yield f"{median(shares):.0%}" if shares else ""
        counts = {peer: len(_speeds(suite.cases, peer)) for peer in peers}
        for peer, count in counts.items():
            yield _mean(suite.cases, peer) + f" ({count})" * (0 < count < max(counts.values()))

    header = ["Suite", "Miss a target", "Of copy", *[_LABELS[peer] for peer in peers]]
    yield _table(header, [list(row(suite)) for suite in suites.values()])
    yield (
        '"Of copy" is the median share of a plain copy\'s speed. Under a peer is how many times '
        "faster cukern is: the geometric mean over the cases that both ran, whose number is in "
        "brackets where the peer ran fewer than another."
    )


def _hardware(suites: dict[str, Suite]) -> Iterator[str]:
    groups: dict[str, dict[str, Record]] = {}
    for name, run in _runs(suites).items():
        machine = run["machine"]
        versions = ", ".join(" ".join(pair) for pair in machine["versions"].items())
        text = f"{machine['gpu']}, CUDA {machine['cuda']}, {machine['cores']} CPU cores; {versions}"
        groups.setdefault(f"{text}; {machine['date']}", {})[name] = run
    for text, runs in groups.items():
        files = [
            f"[{name}](../benchmarks/results/{name})"
            + (f" ({run['copy'] / 1e6:.2f} TB/s)" if run["copy"] else "")
            for name, run in runs.items()
        ]
        yield f"{text}. Runs, with their copy rates: {', '.join(files)}."


def _headline(suites: dict[str, Suite]) -> Iterator[str]:
    shown = {name: suites[name] for name in _HEADLINES if suites[name].cases}
    if "large" in shown:
        yield "![Share of copy speed of cukern and its peers](docs/images/large.svg)"
    if gpus := sorted({run["machine"]["gpu"] for run in _runs(shown).values()}):
        yield f"Measured on: {', '.join(gpus)}."
        yield from _summary(shown, PAGES[1])


def fill(page: str, suites: dict[str, Suite]) -> str:
    """`page`, with the text between its markers made afresh."""
    general = {"headline": _headline, "summary": _summary, "hardware": _hardware}

    def replace(match: re.Match[str]) -> str:
        begin, name, end = match.groups()
        parts = general[name](suites) if name in general else _section(suites[name])
        text = "\n\n".join(parts) or _NOT_MEASURED
        return f"{begin}\n{text}\n\n{end}"

    return _MARKED.sub(replace, page)


def write(root: Path) -> None:
    suites = load(root / "benchmarks/results")
    for page in PAGES:
        (root / page).write_text(fill((root / page).read_text(), suites))
    for name, draw in [
        ("large", lambda suite: charts.by_case(suite.cases)),
        ("widths", lambda suite: charts.by_width(_sweeps(suite))),
    ]:
        path = root / f"docs/images/{name}.svg"
        path.unlink(missing_ok=True)
        if suites[name].cases:
            charts.save(draw(suites[name]), path)


if __name__ == "__main__":
    argparse.ArgumentParser("python -m benchmarks.report", description=__doc__).parse_args()
    try:
        write(Path(__file__).parent.parent)
    except ValueError as error:
        sys.exit(str(error))
