"""Times the FP8 products beside DeepGEMM, torch's bf16 and a read: `python -m benchmarks.fp8`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product

import deep_gemm
import torch
import torch.nn.functional as F

from benchmarks import harness, limits
from benchmarks.harness import Rival
from benchmarks.kernels import no_records, tune_as_asked
from lt_tuner import Problem, dispatcher
from lt_tuner.problems import ProblemOptions, make_problem

# Two layers of DeepSeek-V3, and the four of Llama-3-8B.
SHAPES = [(4096, 7168), (7168, 2048), (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
MODES = ("128x128", "row")
FEW, ODD = (1, 4, 16), (17, 32, 33, 127, 1001)
TUNED = {"fp8_linear": (64, 256, 4096), "scaled_matmul": (16, 64, 256, 4096)}
E4M3 = torch.float8_e4m3fn

Times = dict[tuple[int, int, int], dict[str, float]]


def main() -> None:
    tune_as_asked(__doc__, problems())
    report({shape: times for n, k in SHAPES for shape, times in measure(n, k)})


def problems() -> list[Problem]:
    return [
        make_problem((m, n, k), ProblemOptions(op=op, scale_mode=mode, dtype=dtype))
        for op, dtype in (("fp8_linear", "bf16"), ("scaled_matmul", "fp8"))
        for (n, k), m, mode in product(SHAPES, TUNED[op], MODES)
    ]


def measure(n: int, k: int) -> Iterator[tuple[tuple[int, int, int], dict[str, float]]]:
    copies = harness.copies_past_l2(n * k)
    wide = [torch.randn(n, k, device="cuda", dtype=torch.bfloat16) for _ in range(copies)]
    weights = [(64 * each).to(E4M3) for each in wide]
    scales = {
        mode: [torch.rand(shape, device="cuda") / 64 for _ in range(copies)]
        for mode, shape in zip(MODES, [(n // 128, k // 128), (n, 1)], strict=True)
    }
    read = limits.read(weights)
    for m in sorted({*FEW, *ODD, *TUNED["scaled_matmul"]}):
        rivals = rivals_at(m, wide, weights, scales) | ({"read": read} if m in FEW else {})
        under = {name: no_records for name in rivals if "untuned" in name} | {"DeepGEMM, PDL": with_pdl}
        yield (m, n, k), harness.gpu_us(rivals, copies, rounds=11, captured_under=under)


def rivals_at(
    m: int, wide: list[torch.Tensor], weights: list[torch.Tensor], scales: dict[str, list[torch.Tensor]]
) -> dict[str, Rival]:
    (n, k), copies = weights[0].shape, len(weights)
    x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    a = (64 * x).to(E4M3)
    scale_a = {"128x128": torch.rand(k // 128, m, device="cuda").t(), "row": torch.rand(m, 1, device="cuda")}

    def linear(mode: str, launch: int, quantize_x: bool = True) -> torch.Tensor:
        at = launch % copies
        return dispatcher.fp8_linear(x, weights[at], scales[mode][at], quantize_x=quantize_x)

    def scaled(mode: str, launch: int) -> torch.Tensor:
        at = launch % copies
        return dispatcher.scaled_matmul(a, weights[at].t(), scale_a[mode], scales[mode][at].t())

    # Its scales are padded beforehand, so that it launches only the product.
    aligned = torch.rand(k // 128, -(-m // 4) * 4, device="cuda").t()[:m]
    out = torch.empty(m, n, device="cuda", dtype=torch.bfloat16)

    def peer(launch: int) -> None:
        b = weights[launch % copies], scales["128x128"][launch % copies]
        deep_gemm.fp8_gemm_nt((a, aligned), b, out, compiled_dims="nk")

    rivals: dict[str, Rival] = {"bf16": lambda launch: F.linear(x, wide[launch % copies])}
    rivals |= {} if m in ODD else {"DeepGEMM": peer, "DeepGEMM, PDL": peer}
    for mode, (op, call) in product(MODES, zip(TUNED, (linear, scaled), strict=True)):
        for state in ("untuned", *["tuned"] * (m in TUNED[op])):
            rivals[f"{op} {mode} {state}"] = partial(call, mode)
    for mode in MODES if m in TUNED["fp8_linear"] else ():
        rivals[f"w8a16_linear {mode} untuned"] = partial(linear, mode, quantize_x=False)
    return rivals


@contextmanager
def with_pdl() -> Iterator[None]:
    deep_gemm.set_pdl(True)
    yield
    deep_gemm.set_pdl(False)


def report(times: Times) -> None:
    names = sorted({name for each in times.values() for name in each})
    print(f"\n{harness.machine()}; times in microseconds\n")
    harness.print_table(
        ["MxNxK", *names],
        (["x".join(map(str, shape)), *map(each.get, names)] for shape, each in times.items()),
    )
    for mode in MODES:
        linear, scaled = f"fp8_linear {mode}", f"scaled_matmul {mode}"
        ratios = [
            (f"{linear} untuned", "read", FEW),
            *((peer, f"{linear} untuned", FEW) for peer in ("DeepGEMM", "DeepGEMM, PDL")),
            *((f"{linear} tuned", peer, None) for peer in ("DeepGEMM", "DeepGEMM, PDL")),
            *((peer, f"{scaled} tuned", None) for peer in ("DeepGEMM", "DeepGEMM, PDL")),
            *(("bf16", f"{ours} untuned", None) for ours in (linear, scaled, f"w8a16_linear {mode}")),
        ]
        print()
        for above, below, ms in ratios:
            rows = [each for (m, _, _), each in times.items() if m in (ms or [m])]
            found = [each[above] / each[below] for each in rows if above in each and below in each]
            harness.summarise(f"{above} / {below}{f', M in {ms}' if ms else ''}", found)


if __name__ == "__main__":
    main()
