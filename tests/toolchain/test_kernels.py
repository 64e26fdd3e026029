"""NVRTC and its disk cache. None of it needs a GPU."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lt_tuner.cuda import nvrtc
from lt_tuner.cuda.argument_layout import layout_of
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.errors import CudaError, UnsupportedError
from lt_tuner.formats.table import FORMATS
from lt_tuner.kernels import gather
from lt_tuner.kernels.arguments import Arguments
from lt_tuner.kernels.fp8_cublaslt import fp8_operands
from lt_tuner.kernels.planes import launch as planes
from lt_tuner.kernels.skinny.gemv import gemv_kernel
from lt_tuner.kernels.tiled import wide
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.experts import router
from lt_tuner.ops.matmul.rewrites.recipes import Copy, Rows, copy_kernel
from lt_tuner.solvers.base import Bindings
from lt_tuner.solvers.kernel import KernelSolver
from lt_tuner.tuning.worker.probe import streaming_kernel
from tests.helpers import ROOT, python
from tests.kernel_cases import (
    AMPERE,
    BLACKWELL,
    FEW_ROWS,
    FP8_OPERANDS,
    GEMV,
    HOPPER,
    KERNEL_CASES,
    PLANES,
    problem,
    some_configs,
)
from tests.toolchain.sass import listing, overwritten_operands

CLEAR = Variant.of("clear")


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv(nvrtc.CACHE_VARIABLE, str(tmp_path / "kernels"))
    return tmp_path / "kernels"


WORD_TYPES = """
template <class T> constexpr char CODE = __is_enum(T) ? 'q' : '?';
template <class T> constexpr char CODE<T*> = 'P';
template <> constexpr char CODE<i64> = 'q';
template <> constexpr char CODE<u64> = 'Q';
template <> constexpr char CODE<double> = 'd';
template <class T> constexpr char CODE<T&> = CODE<T>;
"""


def layout_assertions(variant):
    """C++ that compiles only if each word lies where the host puts it, and has the type that it packs."""
    layout = layout_of(variant)
    words = (
        f"static_assert(__INTADDR__(&((Arguments*)0)->{name}) == {8 * at});"
        f"static_assert(CODE<decltype(((Arguments*)0)->{name})> == '{code}');"
        for at, (name, code) in enumerate(zip(layout.names, layout.codes, strict=True))
    )
    return "\n".join([WORD_TYPES, *words, f"static_assert(sizeof(Arguments) == {8 * len(layout.names)});"])


@pytest.mark.parametrize(("card", "arch"), [(AMPERE, "sm_80"), (HOPPER, "sm_90a"), (BLACKWELL, "sm_100a")])
def test_every_kernel_compiles_with_no_warning_and_has_the_arguments_that_the_host_reads(card, arch):
    assert nvrtc.architecture(card.capability) == arch
    row = Rows(1, 4, 4)
    kernels = [
        Kernel(CLEAR, 1, 32, {"count": 1}),
        *(copy_kernel([Copy(row, row)], size) for size in (1, 2, 4)),
    ]
    kernels += [streaming_kernel(2**20, copies) for copies in (False, True)]
    kernels += [fp8_operands.kernel(tuned, Bindings()) for tuned in FP8_OPERANDS]
    gemv = OPERATIONS["matmul"].solvers["gemv"]
    kernels += [gemv_kernel(each, gemv.guess(each, card), Bindings(), a=2**20) for each in GEMV[::4]]
    sorted_columns = problem("3x8x256", op="int4_linear", scale_mode="g128_desc_act")
    kernels.append(gather.kernel(Arguments(sorted_columns, Bindings()), card))
    tail = router.Tail("softmax", torch.bfloat16, 8, True, 0.0, 1.0, torch.float32)
    kernels.append(router.kernel(3, 100, torch.bfloat16, True, tail))
    # Compiling is slow, so each card takes a third of the cases.
    for name, tuned in KERNEL_CASES[card.capability[0] % 3 :: 3]:
        solver = OPERATIONS[tuned.op].solvers[name]
        configs = some_configs(name, tuned, card, 1)[1:]
        kernels += [each for config in configs for each in solver.kernels(tuned, card, config)]
    expected = set((ROOT / "lt_tuner").rglob("*.cu"))
    if card is HOPPER:
        for name, cases in (("planes", PLANES[:3] + PLANES[-3:-1]), ("split_k", FEW_ROWS[:2])):
            solver = OPERATIONS["matmul"].solvers[name]
            kernels += [one for each in cases for one in solver.kernels(each, card, solver.guess(each, card))]
    else:
        expected -= {nvrtc.source_files()[f"{name}.cu"] for name in (wide.FILE, *planes.FILES)}
    assert {kernel.variant.path for kernel in kernels} == expected

    assertions = {kernel.variant: layout_assertions(kernel.variant) for kernel in kernels}
    texts, own = nvrtc.sources, threading.local()

    def with_assertions(path):
        found = texts(path)
        return {**found, path.name: found[path.name] + own.assertions} if path.suffix == ".cu" else found

    def check(variant):
        own.assertions = assertions[variant]
        binary, log = nvrtc.compile_source(variant, arch)
        assert (binary[:4], log) == (b"\x7fELF", "")

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setattr(nvrtc, "sources", with_assertions)
        list(pool.map(check, assertions))


def test_no_copy_with_a_cache_hint_gets_the_descriptor_that_ptxas_miscompiles(monkeypatch):
    """The bad instruction names an odd uniform register. A warp-uniform stage invites it."""
    tuned = problem("4x256x4096", op="fused_q4k_linear", fusion="128+128")
    solver = OPERATIONS[tuned.op].solvers["four_bit"]
    config = solver.guess(tuned, HOPPER) | {"rows": 80, "warps": 2, "unroll": 1, "late": 0}
    variant = solver.kernel(tuned, HOPPER, config).variant

    def miscompiled(*changes):
        texts = sound
        for old, new in (("stages[warp]", "stages[__shfl_sync(WHOLE_WARP, warp, 0)]"), *changes):
            assert any(old in text for text in texts.values())
            texts = {name: text.replace(old, new) for name, text in texts.items()}
        monkeypatch.setattr(nvrtc, "sources", lambda path: texts)
        return re.findall(r"LDGSTS.*desc\[UR\d*[13579]\]", listing(variant))

    sound = {name: text for path in variant.paths for name, text in nvrtc.sources(path).items()}
    assert not miscompiled()
    if not miscompiled(("? opaque_address(", "? shared_address(")):
        pytest.skip("this NVRTC does not have the bug")


@pytest.mark.parametrize(("op", "name"), [("fused_linear", "queued"), ("fused_int4_linear", "decoding")])
def test_the_wide_kernel_writes_to_no_register_that_a_wgmma_is_reading(op, name):
    tuned = problem("32x4096x4096", op=op, dtype="bf16", fusion="residual")
    config = {"kernel": f"{name}_wide", "tokens": 32, "groups": 2, "tiles": 1, "split": 2}
    variant = OPERATIONS[op].solvers[name].kernel(tuned, HOPPER, config).variant
    text = listing(variant)
    assert "HGMMA" in text
    assert overwritten_operands(text) == []
    assert overwritten_operands(re.sub("WARPGROUP.DEPBAR.*", "", text))


def test_an_older_card_is_refused():
    with pytest.raises(UnsupportedError, match=r"compute capability 8\.0"):
        nvrtc.architecture((7, 5))


def test_a_failure_to_compile_says_why():
    with pytest.raises(CudaError, match=re.compile("scan_walk.cu for sm_80.*undefined", re.DOTALL)):
        nvrtc.compile_source(Variant.of("scan_walk"), "sm_80")


@pytest.mark.parametrize("value", ["4; asm(trap)", "a b", "", "4\n#include <x>"])
def test_text_never_becomes_a_macro(value):
    with pytest.raises(UnsupportedError, match="WARPS"):
        Variant.of("clear", WARPS=value)


def test_the_disk_cache_is_reused_and_a_damaged_file_is_replaced(disk, monkeypatch):
    binary = nvrtc.cubin(CLEAR, "sm_80")
    (stored,) = disk.iterdir()
    sound = stored.read_bytes()
    for damage in (b"", sound[:-1], sound[:100] + b"\xff" * 8 + sound[108:]):
        stored.write_bytes(damage)
        assert nvrtc.cubin(CLEAR, "sm_80") == binary
        assert stored.read_bytes() == sound
    assert nvrtc.cubin(CLEAR, "sm_90a") != binary
    monkeypatch.setattr(nvrtc, "compile_source", None)
    assert nvrtc.cubin(CLEAR, "sm_80") == binary


def test_a_cache_that_cannot_be_written_only_costs_time(disk):
    disk.write_text("not a directory")
    assert nvrtc.cubin(CLEAR, "sm_80").startswith(b"\x7fELF")


def test_processes_that_race_all_get_whole_files(disk):
    script = """
import hashlib
from lt_tuner.cuda import nvrtc
binaries = [nvrtc.cubin(nvrtc.Variant.of("clear", UNUSED=number), "sm_80") for number in range(6)]
print(hashlib.sha256(b"".join(binaries)).hexdigest())
"""
    with ThreadPoolExecutor(6) as pool:
        runs = list(pool.map(lambda _: python("-c", script), range(6)))
    assert len({(done.returncode, done.stdout, done.stderr) for done in runs}) == 1
    assert runs[0].returncode == 0
    assert [path.suffix for path in disk.iterdir()] == [".bin"] * 6


@pytest.mark.parametrize(
    ("edited", "changed"),
    [
        ("scan.cuh", {"scan"}),
        ("q6k/decoder.cuh", {"four_bit", "mixed", "experts"}),
        ("fp8/decoder.cuh", {"fp8", "experts"}),
    ],
)
def test_an_edit_changes_the_versions_of_the_solvers_that_compile_it(tmp_path, monkeypatch, edited, changed):
    solvers = [each for op in OPERATIONS.values() for each in op.solvers.values()]
    solvers = [each for each in solvers if isinstance(each, KernelSolver)]
    before = [each.version for each in solvers]
    (copy := tmp_path / "edited.cuh").write_text(nvrtc.source_files()[edited].read_text() + "\n")
    files = nvrtc.source_files() | {edited: copy}
    monkeypatch.setattr(nvrtc, "source_files", lambda: files)
    monkeypatch.setattr(nvrtc, "sources", nvrtc.sources.__wrapped__)
    after = [type(each).version.func(each) for each in solvers]
    assert {each.name for each, old, new in zip(solvers, before, after, strict=True) if old != new} == changed


def test_the_disk_cache_tells_an_edited_decoder_from_the_old(disk, monkeypatch):
    variant, sources = Variant.of("clear", DECODER="q4k/decoder.cuh"), nvrtc.sources
    nvrtc.cubin(variant, "sm_80")
    monkeypatch.setattr(
        nvrtc, "sources", lambda path: {"q4k/decoder.cuh": ""} if "q4k" in path.parts else sources(path)
    )
    nvrtc.cubin(variant, "sm_80")
    assert len(list(disk.iterdir())) == 2


def test_every_source_has_its_own_name_and_no_main_loop_includes_a_decoder():
    files, kernels = nvrtc.source_files(), ROOT / "lt_tuner/kernels"
    assert set(files.values()) == set((ROOT / "lt_tuner").rglob("*.cu*"))
    assert {f"{name}/decoder.cuh" for name in FORMATS} <= files.keys()
    included = {name for path in kernels.rglob("*.cu*") for name in nvrtc.sources(path)}
    assert {name for name in included if kernels not in files[name].parents} == {"scale_grid.cuh"}


@pytest.mark.parametrize(
    ("capability", "arch"),
    [
        ((8, 9), "sm_89"),
        ((10, 3), "sm_100"),
        ((12, 1), "sm_120"),
        ((11, 0), "compute_100"),
        ((13, 0), "compute_120"),
    ],
)
def test_a_card_that_nvrtc_does_not_know_gets_the_nearest_code_that_loads(monkeypatch, capability, arch):
    assert 90 in nvrtc.supported_architectures()
    monkeypatch.setattr(nvrtc, "supported_architectures", lambda: [80, 86, 89, 90, 100, 101, 120])  # 12.8's
    assert nvrtc.architecture(capability) == arch
    binary, _ = nvrtc.compile_source(CLEAR, arch)
    assert (
        binary.startswith(b"\x7fELF")
        if arch.startswith("sm_")
        else binary.endswith(b"\0") and b".entry" in binary
    )
