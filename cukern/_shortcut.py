"""The fast path: a function that recognises the calls that are like an earlier one, and runs them.

It asks each operand only whether it is as before, which is several times quicker than describing
it. For `leaky_relu` of a CuPy array it comes to:

    def shortcut(operands, outs, options):
        x0, value1 = operands
        if not (not outs and options == () and type(x0) is ndarray and x0.shape == (4096,) ...):
            return None
        if value1 is not slope: check((value0, value1))
        ...  # The lines of the plan.
"""

from collections.abc import Sequence
from typing import Any

from cukern._arrays import DESCRIBERS, describe
from cukern._arrays.library import Signature
from cukern._execute import value_names
from cukern._layout import PACK_BYTES
from cukern._plan import Array, Check, Options, Shortcut
from cukern._script import Script, listed


def shortcut_for(
    operands: tuple[Any, ...],
    outs: tuple[Array, ...],
    options: Options,
    checks: Sequence[Check],
    body: Script,
) -> Shortcut:
    """`body` runs this call, which has passed `checks`. None of its arrays is kept."""
    script = Script(body)
    add, hold = script.add, script.hold
    values = value_names(len(operands + outs))
    alike = [f"len(outs) == {len(outs)}" if outs else "not outs", f"options == {hold(options)}"]
    names, conversions, changes = [], [], []
    for slot, (operand, value) in enumerate(zip(operands + outs, values)):
        signature, describer = describe(operand)[0], DESCRIBERS[type(operand)]
        name = f"x{slot}" if describer else value
        if slot < len(operands):
            names.append(name)
        else:
            name = f"outs[{slot - len(operands)}]"
        if operand is None:
            alike.append(f"{name} is None")
        elif isinstance(signature, type):
            alike.append(f"type({name}) is {hold(type(operand))}")
            changes.append(f"{name} is not {hold(operand)}")
            if describer:
                conversions.append(f"{value} = {hold(describer)}({name})[1]")
        else:
            library, *_, misalignment = Signature(*signature)
            address = f"({value} := {library.address(name)})"
            alike.append(library.likeness(name, operand, hold))
            alike.append(f"{address} % {PACK_BYTES} == {hold(misalignment)}")

    add(f"{listed(names)} = operands", f"if not ({' and '.join(alike)}): return None", *conversions)
    if changes:
        add(*[f"if {' or '.join(changes)}: {hold(check)}({listed(values)})" for check in checks])
    return script.function("operands", "outs", "options")
