"""Ways to see which strategy a call takes, and to find inputs for each."""

import re
from functools import cache

from cukern._skeletons import row_strategy

SCOPES = ("Warp", "Block", "Cluster", "Grid")


def features(launches):
    """The words of the launched kernels' source that name a strategy, such as "Scope::kWarp"."""
    pattern = r"\b(?:Access|Route|Scope|PadMode)::k\w+|\w+Tile\b|\w+(?= loop;)"
    pattern += r"|kAcross = true|kLanes = 1\b|kMeasuring = 0|Index = long long"
    pattern += r"|\w+_packs|QuarterWarp|WholeBlock"
    found = set()
    for launch in launches:
        found |= {launch.kernel.name, *re.findall(pattern, launch.kernel.source)}
    return found


def thresholds(kind_of, values):
    """The neighbours in `values` between which `kind_of` first changes from one kind to another."""
    kinds = list(map(kind_of, values))
    pairs = {}
    for i in range(1, len(values)):
        if kinds[i - 1] != kinds[i]:
            pairs.setdefault(frozenset(kinds[i - 1 : i + 1]), (values[i - 1], values[i]))
    return list(pairs.values())


@cache
def first_width(scope, itemsize, *, rows_across=None, cluster_blocks=16):
    """The narrowest row of whole packs, and of at least 96 elements, that `scope` takes."""
    for width in range(96, 1 << 22, 96):
        if rows_across is None:
            strategy = row_strategy.along(width, itemsize, cluster_blocks)
        else:
            strategy = row_strategy.across(width, rows_across, itemsize)
        if strategy.scope == scope:
            return width
    raise AssertionError(f"no width takes the scope {scope}")
