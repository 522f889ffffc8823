"""Calls whose operands kernels cannot take as they are. `Detour` lists the modules.

Each has `forward(operation, operands, outs, options)`, which returns what `call` would.
"""
