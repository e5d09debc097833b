"""The modules, and what takes one: convert, Stream and explain."""
