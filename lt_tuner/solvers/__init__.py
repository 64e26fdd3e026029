"""Ways to compute a problem."""
