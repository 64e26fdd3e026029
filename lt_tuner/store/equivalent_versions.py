"""Versions of a solver whose sources differ, and whose kernels compile to the same machine code.

Each row names the current version exactly, so it lapses as soon as one of that solver's kernels is edited.
Renew a row only after comparing the two versions' SASS, and delete it otherwise.
"""

# The solver, its released version, and its current one.
EQUIVALENT_VERSIONS = {
    ("four_bit", "1-4b5edea40a6a", "1-0b8d2bb5eb62"),
    ("four_bit", "1-9238bf518b02", "1-52ccb32df6b2"),  # fused
    ("fp8", "1-4b5edea40a6a", "1-a58d915eacda"),
    ("fp8", "1-9238bf518b02", "1-525529d83a42"),  # fused
    ("experts", "1-76d22dc84157", "1-469ce1b972d1"),
    ("tiled", "1-76e7ca36409f", "1-0566ceada90f"),
    ("gemv", "1-dfa957b094fb", "1-898918588a63"),
    ("nvfp4_gemv", "1-4b172649060e", "1-7450a09e85a1"),
}


def has_same_code(solver: str, stored: str, current: str) -> bool:
    return stored == current or (solver, stored, current) in EQUIVALENT_VERSIONS
