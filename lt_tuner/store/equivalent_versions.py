"""Versions of a solver whose sources differ, and whose kernels compile to the same machine code.

Each row names the current version exactly, so it lapses as soon as one of that solver's kernels is edited.
Renew a row only after comparing the two versions' SASS, and delete it otherwise.
"""

# The solver, its released version, and its current one.
EQUIVALENT_VERSIONS = {
    ("four_bit", "1-4b5edea40a6a", "1-17c837838fc2"),
    ("four_bit", "1-9238bf518b02", "1-3e4dd391f03e"),  # fused
    ("fp8", "1-4b5edea40a6a", "1-be0cf5edfeed"),
    ("fp8", "1-9238bf518b02", "1-575625c6d2f7"),  # fused
    ("experts", "1-76d22dc84157", "1-838b50e50f34"),
    ("tiled", "1-76e7ca36409f", "1-b2b19471a422"),
    ("gemv", "1-dfa957b094fb", "1-898918588a63"),
    ("nvfp4_gemv", "1-4b172649060e", "1-7450a09e85a1"),
}


def has_same_code(solver: str, stored: str, current: str) -> bool:
    return stored == current or (solver, stored, current) in EQUIVALENT_VERSIONS
