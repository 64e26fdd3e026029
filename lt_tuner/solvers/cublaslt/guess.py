"""A rough model of a tiled product's time. It only orders the search: every choice is measured."""

from lt_tuner.problems.problem import BITS, Problem, ceil_div

# Of one Hopper SM. Other cards differ by a factor, which leaves the order much the same.
_FLOP_PER_US = {"fp32": 0.4e6, "fp16x3": 0.4e6, "tf32": 3e6, "fp16": 6e6, "bf16": 6e6}
_NARROW_FLOP_PER_US = 12e6
_SM_BYTES_PER_US = 120e3
_MEMORY_BYTES_PER_US = 3e6
_LAUNCH_US = 3.0
_REDUCTION_US = 1.5


def guess_us(problem: Problem, sm_count: int, tile: tuple[int, int], split_k: int) -> float:
    rows, columns = tile  # along N and along M
    m, n, k, batch = problem.m, problem.n, problem.k, problem.batch
    size = BITS[problem.dtype] / 8
    blocks = ceil_div(n, rows) * ceil_div(m, columns) * batch * split_k
    depth = ceil_div(k, split_k)
    arithmetic = 2 * rows * columns * depth / _FLOP_PER_US.get(problem.dtype, _NARROW_FLOP_PER_US)
    loads = (rows + columns) * depth * size / _SM_BYTES_PER_US
    stores = rows * columns * 6 / _SM_BYTES_PER_US
    waves = ceil_div(blocks, sm_count) * (_soft_max(arithmetic, loads) + stores)
    memory = batch * (m + n) * k * size / _MEMORY_BYTES_PER_US
    reduction = _REDUCTION_US + 6 * split_k * batch * m * n / _MEMORY_BYTES_PER_US if split_k > 1 else 0
    return _LAUNCH_US + _soft_max(waves, memory) + reduction


def _soft_max(first: float, second: float) -> float:
    """The total of two costs that overlap, but not perfectly."""
    return float((first**4 + second**4) ** 0.25)
