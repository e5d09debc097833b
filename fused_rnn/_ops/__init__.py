"""From a call to the kernels: its description, checks, axes and masks, the router, and autograd."""
