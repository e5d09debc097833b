"""scan: a step of a user's cell is taped, translated to a graph, differentiated, and lowered to a program."""
