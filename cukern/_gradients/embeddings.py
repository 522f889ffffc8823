"""The gradients of the embeddings. PyTorch gathers the rows again, and scatters their gradient."""

from functools import reduce
from typing import Any

import torch
from torch.autograd import Function

from cukern._dispatch import call
from cukern._gradients import is_unallocated
from cukern._gradients.norms import norm_gradients
from cukern._plan import Array, Operation, Options


def _scatter(dtotal: Array, table: Array, ids: Array) -> Array:
    drows = dtotal.sum_to_size(*ids.shape, table.shape[1])
    return torch.ops.aten.embedding_dense_backward(drows, ids, table.shape[0], -1, False)


class Embedding(Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Operation, Options], *operands: Any) -> Array:
        operation, options = how
        result = call(operation, operands, None, options)
        ctx.kept = "layer" in operation.name, options[0], operands[-2:]
        ctx.save_for_backward(*operands[:-2])
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> tuple[Array | None, ...]:
        needs = ctx.needs_input_grad[1:]
        centred, has_checked_ids, numbers = ctx.kept
        *arrays, weight, bias = ctx.saved_tensors
        n = len(arrays) // 2
        tables, indices = arrays[:n], [ids.long() for ids in arrays[n:]]
        if is_unallocated(gradient) or any([table.shape[0] == 0 for table in tables]):
            return None, *[None] * len(needs)
        if not has_checked_ids:  # A bad id's row is NaN whatever the tables hold: no gradient.
            given, indices = indices, [i.clamp(0, t.shape[0] - 1) for i, t in zip(indices, tables)]
            missing = reduce(torch.logical_or, map(torch.ne, given, indices))
            gradient = gradient.masked_fill(missing[..., None], 0)

        real = reduce(torch.promote_types, [t.dtype for t in (*tables, gradient)], torch.float32)
        rows = [torch.nn.functional.embedding(ids, table) for ids, table in zip(indices, tables)]
        total = reduce(torch.add, rows[1:], rows[0].to(real))
        dtotal, _, dweight, dbias = norm_gradients(
            (total, gradient, None, weight, bias, *numbers), (centred, -1, None, *needs[-4:-2])
        )
        dtables = [
            _scatter(dtotal, table, ids) if needed else None
            for table, ids, needed in zip(tables, indices, needs)
        ]
        return None, *dtables, *[None] * n, dweight, dbias, None, None
