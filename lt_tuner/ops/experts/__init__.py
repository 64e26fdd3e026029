"""A mixture-of-experts layer: the gate and up projections, the down projection, and the weighted sum."""
