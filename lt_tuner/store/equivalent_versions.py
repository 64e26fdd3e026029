"""Versions of a solver whose sources differ, and whose kernels compile to the same machine code.

Each row names the current version exactly, so it lapses as soon as one of that solver's kernels is edited.
Renew a row only after comparing the two versions' SASS, and delete it otherwise.
"""

# The solver, its released version, and its current one.
EQUIVALENT_VERSIONS = {
    ("four_bit", "1-4b5edea40a6a", "1-5317c63de206"),
    ("four_bit", "1-9238bf518b02", "1-4a3202775553"),  # fused
    ("fp8", "1-4b5edea40a6a", "1-b692d1c5f4bf"),
    ("fp8", "1-9238bf518b02", "1-a4dc4e5db258"),  # fused
    ("experts", "1-76d22dc84157", "1-007e84f489d0"),
    ("tiled", "1-76e7ca36409f", "1-07db409c30c2"),
    ("gemv", "1-dfa957b094fb", "1-fc033f86bfaf"),
    ("nvfp4_gemv", "1-4b172649060e", "1-6a02438f6524"),
}


def has_same_code(solver: str, stored: str, current: str) -> bool:
    return stored == current or (solver, stored, current) in EQUIVALENT_VERSIONS
