"""Times cukern beside its peers, and flags each target that it misses. Times are microseconds."""

import argparse
import json
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter

import torch
from tqdm import tqdm

from benchmarks import measure, results
from benchmarks.cases import Case
from benchmarks.results import OURS, PEERS, Record
from benchmarks.suites import SUITES, Settings, jobs
from benchmarks.workers import Worker, WorkerLost

_MOST_WORKERS = 12
_GPU_BYTES_PER_WORKER = 6 * 2**30
_NAME_WIDTH = 52

_ENVIRONMENT = {
    "JAX_ENABLE_X64": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # The workers are the pool.
    "OMP_NUM_THREADS": "1",
}
_SMOKE_ENVIRONMENT = {"CUKERN_SIMULATE": "1", "JAX_PLATFORMS": "cpu"}


def _parse() -> tuple[argparse.Namespace, Settings]:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"{', '.join(SUITES)} (default: large small)")
    add("-k", "--filter", default="", metavar="REGEX", help="only the cases whose names match")
    add("--peers", help=f"among {','.join(PEERS)}, or none (default: all that are installed)")
    add("--output", type=Path, default=Path("build/benchmarks"), help="folder for SUITE.json")
    add("--seed", type=int, default=0, help="of the random suite")
    add("--draws", type=int, default=300, help="of the random suite")
    add("--workers", type=int, help="processes that compile side by side")
    add("--smoke", action="store_true", help="tiny arrays on the CPU: checks, but no useful times")
    options = parser.parse_args()

    options.suites = options.suites or ["large", "small"]
    if unknown := [suite for suite in options.suites if suite not in SUITES]:
        parser.error(f"{unknown[0]} is not a suite; expected {', '.join(SUITES)}")
    if not options.smoke and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --smoke runs tiny cases on the CPU")
    usable = [name for name, peer in PEERS.items() if find_spec(peer.module.split(".")[0])]
    if options.smoke:
        usable = [name for name in usable if name in ("torch", "jax")]
    peers = usable if options.peers is None else options.peers.replace("none", "").split(",")
    if unknown := [name for name in peers if name and name not in usable]:
        parser.error(f"{unknown[0]} is not a peer that can run here; expected {','.join(usable)}")
    absent = {"ck/cupy": options.smoke, "ck/jax": "jax" not in peers}
    contenders = [name for name in OURS if not absent.get(name)]
    contenders += [name for name in PEERS if name in peers]
    settings = Settings(
        tuple(contenders), options.filter, options.smoke, options.seed, options.draws
    )
    return options, settings


def _worker_count(smoke: bool) -> int:
    if smoke:
        return 1
    room = torch.cuda.get_device_properties(0).total_memory // _GPU_BYTES_PER_WORKER
    return max(min(_MOST_WORKERS, os.cpu_count() or 1, room), 1)


def _compile(suite: str, count: int, workers: list[Worker]) -> dict[int, Worker | WorkerLost]:
    """Gives, for each job, the worker that compiled it or the reason why that was lost."""
    waiting = iter(range(count))
    owners: dict[int, Worker | WorkerLost] = {}

    def drain(worker: Worker) -> None:
        for index in waiting:
            try:
                worker.ask("warm", suite, index)
                owners[index] = worker
            except WorkerLost as error:
                owners[index] = error
            bar.update()

    bar = tqdm(total=count, desc=f"{suite}: compiling", leave=False, disable=None)
    with bar, ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(drain, workers))
    return owners


def _run_suite(suite: str, settings: Settings, workers: list[Worker], folder: Path) -> Record:
    table = jobs(suite, settings)
    start = perf_counter()
    owners = _compile(suite, len(table), workers)
    compiled = perf_counter()
    run = {
        "machine": workers[0].ask("machine"),
        "copy": workers[0].ask("copy_rate"),
        "seed": settings.seed,
        "cases": [],
        "figures": [],
    }
    cases = [job for job in table if isinstance(job, Case)]
    entered = {name for case in cases for name in measure.entrants(case, settings.contenders)}
    columns = [name for name in settings.contenders if name in entered]
    title = f"{suite} (copy: {run['copy'] / 1e6:.2f} TB/s)"
    print(f"\n{title:{_NAME_WIDTH}}" + "".join(f"{name:>9}" for name in columns) + "  copy")

    for index, job in enumerate(tqdm(table, f"{suite}: timing", leave=False, disable=None)):
        try:
            if isinstance(owner := owners[index], WorkerLost):
                raise owner
            answer = owner.ask("run", suite, index)
        except WorkerLost as error:
            answer = {"times": {}, "errors": {"case": str(error)}, "bytes": None}
        if isinstance(answer, list):
            run["figures"] += answer
            lines = [_figure_line(figure) for figure in answer]
        else:
            fields = {"function": "", "dtype": "", "shape": (), "layout": "", "targets": {}}
            about = {name: getattr(job, name, default) for name, default in fields.items()}
            run["cases"].append({"name": job.name} | about | answer)
            lines = _case_lines(run["cases"][-1], columns, run["copy"])
        for line in lines:
            tqdm.write(line)
        (folder / f"{suite}.json").write_text(_json(run))
    print(f"Compiled in {compiled - start:.0f} s, timed in {perf_counter() - compiled:.0f} s.")
    return run


def _json(run: Record) -> str:
    """With a line for each case or figure."""
    return json.dumps(run).replace('{"name"', '\n{"name"').replace(" \n", "\n") + "\n"


def _case_lines(case: Record, columns: list[str], copy: float) -> list[str]:
    times = "".join(
        f"{case['times'][name]:9.1f}" if name in case["times"] else f"{'-':>9}" for name in columns
    )
    share = results.speed(case, "copy", copy)
    line = f"{case['name']:{_NAME_WIDTH}}{times}{f'{share:.0%}' if share else '-':>6}"
    if missed := results.misses(case, copy):
        line += "  MISS " + " ".join(f"{k} {a:.2f}<{b:.2f}" for k, (a, b) in missed.items())
    errors = case["errors"].items()
    return [line, *(f"    FAILED {name}: {' '.join(text.split())[:160]}" for name, text in errors)]


def _figure_line(figure: Record) -> str:
    line = f"{figure['name']:{_NAME_WIDTH + 20}}{figure['value']:9g} {figure['unit']}"
    return line + (f"  MISS over {figure['limit']}" if results.over_limit(figure) else "")


def _summary(suite: str, run: Record) -> str:
    cases, copy = run["cases"], run["copy"]
    missed = sum(bool(results.misses(case, copy)) for case in cases)
    missed += sum(map(results.over_limit, run["figures"]))
    parts = [f"{suite}: {missed} of {len(cases) + len(run['figures'])} miss a target"]
    parts.append(f"{sum(map(results.failed, cases))} failed")
    if shares := results.large_dense_shares(run):
        parts.append(f"large dense cases: median {statistics.median(shares):.0%} of copy")
    means = {rival: results.mean_speed(cases, rival, copy) for rival in ("eager", *PEERS)}
    parts += [f"{mean:.2f}x {rival}" for rival, mean in means.items() if mean]
    return "; ".join(parts)


def main() -> int:
    """The exit status is 1 if cukern raised an error or gave a wrong result."""
    options, settings = _parse()
    os.environ.update(_ENVIRONMENT | (_SMOKE_ENVIRONMENT if settings.smoke else {}))
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    options.output.mkdir(parents=True, exist_ok=True)
    suites = [suite for suite in options.suites if jobs(suite, settings)]
    if not suites:
        sys.exit(f"No case of {', '.join(options.suites)} matches {settings.pattern!r}.")
    workers = [Worker(settings) for _ in range(options.workers or _worker_count(settings.smoke))]
    try:
        runs = {suite: _run_suite(suite, settings, workers, options.output) for suite in suites}
    finally:
        for worker in workers:
            worker.stop()
    print("", *(_summary(suite, run) for suite, run in runs.items()), sep="\n")
    return any(results.failed(case) for run in runs.values() for case in run["cases"])


if __name__ == "__main__":
    sys.exit(main())
