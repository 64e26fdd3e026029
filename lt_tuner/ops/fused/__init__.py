"""Products that run in one launch with their norm, siblings, GLU or residual."""
