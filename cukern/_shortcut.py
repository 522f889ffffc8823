"""The fast path: a function that recognises the calls that are like one already made.

It asks each operand only whether it is as before, which is several times quicker than describing
it. For `leaky_relu` of a CuPy array, that is:

    def shortcut(operands, outs, options):
        x0, x1 = operands
        if not outs and options == () and type(x0) is ndarray and x0.shape == (4096,) and ...:
            if x1 is not slope:
                check((value0, x1))
            return run(operands, outs, value0, x1)
"""

from collections.abc import Callable, Sequence
from typing import Any

from cukern._arrays import DESCRIBERS, describe
from cukern._arrays.library import Signature
from cukern._execute import Run
from cukern._layout import PACK_BYTES
from cukern._plan import Array, Check, Options
from cukern._script import Script, listed

# Gives the result of a call, or None if the call is not of its kind.
Shortcut = Callable[[tuple[Any, ...], tuple[Array, ...], Options], Any]


def shortcut_for(
    operands: tuple[Any, ...],
    outs: tuple[Array, ...],
    options: Options,
    checks: Sequence[Check],
    run: Run,
) -> Shortcut:
    """`run` is what is bound to this call, which has passed `checks`. No array is kept."""
    script = Script("operands", "outs", "options")
    add, hold = script.add, script.hold
    names = [f"x{slot}" for slot in range(len(operands))]
    add(f"{listed(names)} = operands")
    names += [f"outs[{index}]" for index in range(len(outs))]

    alike = [f"len(outs) == {len(outs)}" if outs else "not outs", f"options == {hold(options)}"]
    values, changed = [], []
    for slot, (name, operand) in enumerate(zip(names, operands + outs)):
        signature, describer = describe(operand)[0], DESCRIBERS[type(operand)]
        if operand is None:
            alike.append(f"{name} is None")
            values.append(name)
        elif isinstance(signature, type):
            alike.append(f"type({name}) is {hold(type(operand))}")
            values.append(f"{hold(describer)}({name})[1]" if describer else name)
            changed.append(f"{name} is not {hold(operand)}")
        else:
            library, *_, misalignment = Signature(*signature)
            address = f"(value{slot} := {library.address.format(name)})"
            alike.append(library.likeness(name, operand, hold))
            alike.append(f"{address} % {PACK_BYTES} == {hold(misalignment)}")
            values.append(f"value{slot}")

    add(f"if {' and '.join(alike)}:")
    for check in checks if changed else ():
        add(f"    if {' or '.join(changed)}: {hold(check)}({listed(values)})")
    add(f"    return {hold(run)}(operands, outs, {', '.join(values)})")
    return script.function()
