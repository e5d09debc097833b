"""A call of the ops, as every route sees it: its description, checks, axes and marks, and the two passes."""
