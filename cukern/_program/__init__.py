"""Programs: what a skeleton computes, as a graph of expressions, and their CUDA source."""
