"""Versions of a solver whose sources differ, and whose kernels compile to the same machine code.

Each row names the current version exactly, so it lapses as soon as one of that solver's kernels is edited.
Renew a row only after comparing the two versions' SASS, and delete it otherwise.
"""

# The solver, its released version, and its current one.
EQUIVALENT_VERSIONS = {
    ("four_bit", "1-4b5edea40a6a", "1-ffa76f18508b"),
    ("four_bit", "1-9238bf518b02", "1-2ffcb524359c"),  # fused
    ("fp8", "1-4b5edea40a6a", "1-60edd9238bc5"),
    ("fp8", "1-9238bf518b02", "1-2f57909e229c"),  # fused
    ("experts", "1-76d22dc84157", "1-4557aea0df22"),
    ("tiled", "1-76e7ca36409f", "1-f6badebd3e1b"),
}


def has_same_code(solver: str, stored: str, current: str) -> bool:
    return stored == current or (solver, stored, current) in EQUIVALENT_VERSIONS
