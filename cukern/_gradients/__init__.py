"""The backward pass of each family of operations, on PyTorch tensors."""
