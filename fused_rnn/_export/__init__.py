"""A call in standard operators, for runtimes and devices that lack our kernels."""
