"""Hooks into eager torch: `route_torch` and `record`."""
