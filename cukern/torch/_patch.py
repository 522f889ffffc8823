"""Puts cukern's kernels into a model."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

from torch import nn

from cukern.torch._modules import LayerNorm, RMSNorm
from cukern.torch._replacements import COPIES, SINGLES, Patched, Single


@dataclass(frozen=True)
class Report:
    """What `patch` did, by the names that ``model.named_modules()`` gives. Print it for a summary.

    Attributes
    ----------
    changed : dict
        For each patched module, its class and the function that it now calls.
    left : dict
        For each norm, activation or MLP that stays as it was, its class and the reason.
    """

    changed: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [
            f"{verb} {count} x {what}"
            for verb, modules in (("changed", self.changed), ("left", self.left))
            for what, count in Counter(modules.values()).items()
        ]
        return "\n".join(lines) or "changed nothing"


def _is_copy(kind: Any, model: str, name: str) -> bool:
    """Whether `kind` has the very `forward` of the class `name` of a model of `transformers`."""
    source = import_module(f"transformers.models.{model}.modeling_{model}")
    ours, theirs = (getattr(k.forward, "__code__", None) for k in (kind, getattr(source, name)))
    if ours is None or theirs is None or theirs.co_qualname != f"{name}.forward":
        return False  # Another library has replaced it.
    fields = ("co_code", "co_consts", "co_names", "co_varnames")
    return all(getattr(ours, each) == getattr(theirs, each) for each in fields)


def _patched_class(kind: Any) -> type[Patched] | None:
    """The class that takes the place of `kind`, if `kind` is recognised."""
    path = f"{kind.__module__}.{kind.__qualname__}"
    if path in SINGLES:
        is_intact = getattr(kind.forward, "__globals__", {}).get("__name__") == kind.__module__
        return _subclass(kind, Single, path) if is_intact else None
    for ending, (model, name, base) in COPIES.items():
        if path.endswith(ending) and "transformers" in sys.modules and _is_copy(kind, model, name):
            return _subclass(kind, base, path)
    return None


@cache
def _subclass(kind: type, base: type, path: str) -> type[Patched]:
    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        """Pickle cannot find this class by name, so it is made again."""
        return _new_patched, (kind,), module.__getstate__()

    namespace = {"original": kind, "__module__": __name__, "__reduce_ex__": reduce}
    if base is Single:
        namespace |= {"replacement": SINGLES[path], "function": SINGLES[path].function}
    return type(kind.__name__, (base, kind), namespace)


def _new_patched(kind: Any) -> Any:
    return object.__new__(_patched_class(kind) or kind)


def _why_unknown(module: nn.Module) -> str | None:
    """For a module that a user might expect to be patched."""
    kind = type(module)
    if kind in (nn.ReLU, nn.Sigmoid):
        return "PyTorch's needs less memory in training"  # It keeps the result, not the input.
    is_activation = kind.__module__.endswith(("activation", "activations"))
    is_named = kind.__name__.endswith(("LayerNorm", "RMSNorm", "MLP"))
    return "not recognised" if is_named or (is_activation and not _has_children(module)) else None


def _has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def patch(model: nn.Module, /) -> Report:
    """Make the norms, activations and gated MLPs that it recognises in `model` call cukern.

    Modules change in place, and keep their parameters, hooks, class names and state dicts.

    Parameters
    ----------
    model : torch.nn.Module
        It may be on any device, and in any mode.

    Returns
    -------
    Report
        What was changed, and what was left alone and why.

    Examples
    --------
    >>> from torch import nn
    >>> print(patch(nn.Sequential(nn.LayerNorm(8), nn.SiLU(inplace=True))))
    changed 1 x LayerNorm: layer_norm
    left 1 x SiLU: it works in place
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}; expected a torch.nn.Module")
    report = Report()
    # Those without children go first, because the others may absorb them.
    for name, module in sorted(model.named_modules(), key=lambda item: _has_children(item[1])):
        if isinstance(module, Patched | LayerNorm | RMSNorm):
            continue
        kind = type(module)
        patched = _patched_class(kind)
        if not patched:
            reason = _why_unknown(module)
        elif "forward" in vars(module):
            reason = "its forward has been replaced"
        else:
            reason = patched.objection(module)
        if reason:
            report.left[name] = f"{kind.__name__}: {reason}"
        elif patched:
            module.__class__ = patched
            report.changed[name] = f"{kind.__name__}: {patched.function}"
    return report
