"""Versions of a solver whose sources differ, and whose kernels do the same arithmetic.

Each row names the current version exactly, so it lapses as soon as one of that solver's kernels is edited.
Renew a row only after comparing the two versions' SASS, and their results on a GPU where that differs.
"""

# The solver, its released version, and its current one.
EQUIVALENT_VERSIONS = {
    ("four_bit", "1-4b5edea40a6a", "1-7dddd9813d6a"),
    ("four_bit", "1-9238bf518b02", "1-7424a12ccbae"),  # fused
    ("fp8", "1-4b5edea40a6a", "1-6d534b79f26f"),
    ("fp8", "1-9238bf518b02", "1-d636f192bf2b"),  # fused
    ("experts", "1-76d22dc84157", "1-9eb5c10e26dc"),
    ("tiled", "1-76e7ca36409f", "1-8b6c7c477048"),
    ("gemv", "1-dfa957b094fb", "1-7be48b91b252"),
    ("nvfp4_gemv", "1-4b172649060e", "1-27a6ec771501"),
    ("scan", "1-5c5c4ec67f9a", "1-9b29894d4126"),
    ("cublaslt", "1-99c3afd0102e", "1-9e2923fb03aa"),  # with the launch that rounds x to FP8
}


def has_same_code(solver: str, stored: str, current: str) -> bool:
    return stored == current or (solver, stored, current) in EQUIVALENT_VERSIONS
