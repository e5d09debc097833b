"""The ways from a Call to its results, in each of PyTorch's modes, and the choice among them."""
