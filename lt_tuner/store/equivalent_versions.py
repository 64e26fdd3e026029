"""Versions of a solver whose sources differ, and whose kernels do the same arithmetic.

Each row names the current version exactly, so it lapses as soon as one of that solver's kernels is edited.
Renew a row only after comparing the two versions' SASS, and their results on a GPU where that differs.
"""

# The solver, its released version, and its current one.
EQUIVALENT_VERSIONS = {
    ("four_bit", "1-4b5edea40a6a", "1-2fa5c3e5c456"),
    ("four_bit", "1-9238bf518b02", "1-83fd363d0c95"),  # fused
    ("fp8", "1-4b5edea40a6a", "1-0b7e016618e4"),
    ("fp8", "1-9238bf518b02", "1-4547e4eac910"),  # fused
    ("experts", "1-76d22dc84157", "1-e85764fc9ac7"),
    ("tiled", "1-76e7ca36409f", "1-2e9f0bb26eff"),
    ("rewrite", "1-1-668bece42d37", "1-1-d4250724bcfe"),
    ("gemv", "1-dfa957b094fb", "1-b6dfdbd329a7"),
    ("nvfp4_gemv", "1-4b172649060e", "1-4c61d2d51fa9"),
    ("scan", "1-5c5c4ec67f9a", "1-f9dc70dd76de"),
    ("cublaslt", "1-99c3afd0102e", "1-8bb0fa11a11d"),  # with the launch that rounds x to FP8
}


def has_same_code(solver: str, stored: str, current: str) -> bool:
    return stored == current or (solver, stored, current) in EQUIVALENT_VERSIONS
