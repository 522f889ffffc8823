"""Calls whose operands kernels cannot take as they are. `Detour` lists the modules.

Each has `forward(operation, operands, outs, options)`, which returns what `call` would.
`families` is no detour, but what those of JAX and Dask both need to know.
"""
