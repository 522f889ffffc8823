"""The gradients of the embeddings. PyTorch gathers the rows again, and scatters their gradient."""

from collections.abc import Sequence
from functools import partial, reduce

import torch

from cukern._gradients.norms import norm_gradients
from cukern._gradients.rule import Pass, Rule
from cukern._plan import Array


def _backward(centred: bool, forward: Pass, gradient: Array) -> Sequence[Array | None]:
    operands, needs = forward.kept, forward.needs
    n = (len(operands) - 4) // 2
    tables, indices = operands[:n], [ids.long() for ids in operands[n : 2 * n]]
    waits, _ = forward.options
    if not waits:  # A row with a bad id is NaN whatever the tables hold, so it has no gradient.
        given, indices = indices, [i.clamp(0, len(table) - 1) for i, table in zip(indices, tables)]
        missing = reduce(torch.logical_or, map(torch.ne, given, indices))
        gradient = gradient.masked_fill(missing[..., None], 0)

    real = reduce(torch.promote_types, [t.dtype for t in (*tables, gradient)], torch.float32)
    rows = [torch.nn.functional.embedding(ids, table) for ids, table in zip(indices, tables)]
    total = reduce(torch.add, rows[1:], rows[0].to(real))
    dtotal, _, dweight, dbias = norm_gradients(
        centred, -1, total, gradient, operands[2 * n :], needs[2 * n :]
    )

    def scatter(table: Array, ids: Array) -> Array:
        drows = dtotal.sum_to_size(*ids.shape, table.shape[1])
        return torch.ops.aten.embedding_dense_backward(drows, ids, table.shape[0], -1, False)

    dtables = [
        scatter(t, ids) if needed else None for t, ids, needed in zip(tables, indices, needs)
    ]
    return *dtables, *[None] * n, dweight, dbias, None, None


RULES = {
    "embedding_layer_norm": Rule(partial(_backward, True)),
    "embedding_rms_norm": Rule(partial(_backward, False)),
}
