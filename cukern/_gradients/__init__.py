"""The backward pass of each family of operations, as a `torch.autograd.Function`.

Each takes `(operation, options)` and then the operands. Autograd itself casts a gradient to its
operand's dtype, sums it over broadcast axes, and ignores extra `None`s after the last.
"""

import torch

# PyTorch's own derivatives may pass on zeros that have no memory. It does not document this test.
is_unallocated = torch.Tensor._is_zerotensor
