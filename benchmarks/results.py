"""What a run's JSON holds, and what follows from it.

A suite's file has its "machine", its "copy" rate in bytes per microsecond, "cases" and "figures".
A case has "times" in microseconds and "errors", both by contender, "bytes" and "targets".
A figure is one named "value" with a "unit", and perhaps a "limit" that it must not pass.
"""

import statistics
from collections.abc import Iterable
from typing import Any, NamedTuple

Record = dict[str, Any]


class Peer(NamedTuple):
    label: str
    module: str


PEERS = {
    "torch": Peer("PyTorch", "torch"),
    "compile": Peer("torch.compile", "triton"),
    "cupy": Peer("CuPy", "cupy"),
    "jax": Peer("jax.jit", "jax"),
    "liger": Peer("Liger", "liger_kernel.ops"),
}
OURS = {
    "ck/cupy": "cukern, CuPy arrays",
    "ck/torch": "cukern, tensors",
    "ck/jax": "cukern, JAX arrays",
    "ck/numpy": "cukern, host arrays",
}
HELD_TO_TARGETS = ("ck/cupy", "ck/torch")


def time_of(case: Record, contender: str) -> float | None:
    """Microseconds, if the contender ran and its result was right."""
    return None if contender in case["errors"] else case["times"].get(contender)


def speed(
    case: Record, rival: str, copy: float, among: Iterable[str] = HELD_TO_TARGETS
) -> float | None:
    """The speed of the slowest of `among`, over that of a peer, "copy" or the best "eager" peer."""
    if rival == "copy":
        theirs = case["bytes"] and case["bytes"] / copy
    elif rival == "eager":
        theirs = min(filter(None, (time_of(case, "torch"), time_of(case, "cupy"))), default=None)
    else:
        theirs = time_of(case, rival)
    ours = max(filter(None, (time_of(case, name) for name in among)), default=None)
    return theirs / ours if theirs and ours else None


def mean_speed(cases: Iterable[Record], rival: str, copy: float) -> float | None:
    speeds = list(filter(None, (speed(case, rival, copy) for case in cases)))
    return statistics.geometric_mean(speeds) if speeds else None


def misses(case: Record, copy: float) -> dict[str, tuple[float, float]]:
    """The speed reached and the speed wanted, for each rival against which a target is missed."""
    reached = {rival: speed(case, rival, copy) for rival in case["targets"]}
    return {
        rival: (ratio, case["targets"][rival])
        for rival, ratio in reached.items()
        if ratio and ratio < case["targets"][rival]
    }


def failed(case: Record) -> bool:
    """Whether cukern or the case itself failed, as opposed to a peer."""
    return any(name not in PEERS for name in case["errors"])


def over_limit(figure: Record) -> bool:
    return figure["limit"] is not None and figure["value"] > figure["limit"]


def large_dense_shares(run: Record) -> list[float]:
    """The shares of copy speed of the dense cases that move 256 MB or more."""
    large = [c for c in run["cases"] if c["layout"] == "dense" and (c["bytes"] or 0) >= 256e6]
    return list(filter(None, (speed(case, "copy", run["copy"]) for case in large)))
