"""Versions of a solver whose sources differ, and whose kernels compile to the same machine code.

Each row names the current version exactly, so it lapses as soon as one of that solver's kernels is edited.
Renew a row only after comparing the two versions' SASS, and delete it otherwise.
"""

# The solver, its released version, and its current one.
EQUIVALENT_VERSIONS = {
    ("four_bit", "1-4b5edea40a6a", "1-5ab2f4bf455d"),
    ("four_bit", "1-9238bf518b02", "1-327973118db6"),  # fused
    ("fp8", "1-4b5edea40a6a", "1-56e44318c8e8"),
    ("fp8", "1-9238bf518b02", "1-47ef95ef2562"),  # fused
    ("experts", "1-76d22dc84157", "1-3bbfbc090380"),
    ("tiled", "1-76e7ca36409f", "1-74dc5fc9d5d4"),
    ("gemv", "1-dfa957b094fb", "1-db77dae77e55"),
    ("nvfp4_gemv", "1-4b172649060e", "1-ca02276e8c49"),
}


def has_same_code(solver: str, stored: str, current: str) -> bool:
    return stored == current or (solver, stored, current) in EQUIVALENT_VERSIONS
