"""A mixture-of-experts layer: gate and up, down, and the weighted sum."""
