"""Turns a user's function into one operation.

`recording` finds what the function did for such arguments before, if its `guards` still hold.
Otherwise the `tracer` runs it on stand-ins, which gives a `graph` of cukern's own operations and of
`ufuncs`. `planning` hands that graph to a skeleton.
"""
