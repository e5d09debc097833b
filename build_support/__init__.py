"""Code that runs only at build time. It is not installed."""
