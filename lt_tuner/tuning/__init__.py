"""The search: a parent that needs no torch, and a worker process that runs the candidates."""
