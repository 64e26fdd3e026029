"""NVRTC, its disk cache, and a launch's arguments. None of it needs a GPU."""

import ctypes
import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from lt_tuner.cuda import nvrtc
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.errors import CudaError, UnsupportedError
from lt_tuner.kernels.arguments import Arguments
from lt_tuner.kernels.fp8_cublaslt import fp8_operands
from lt_tuner.kernels.skinny.gemv import gemv_kernel
from lt_tuner.kernels.tiled.launch import stage_kernel
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.matmul.rewrites.recipes import Copy, Rows, copy_kernel
from lt_tuner.solvers.base import Bindings
from lt_tuner.tuning.worker.probe import streaming_kernel
from tests.helpers import ROOT, python
from tests.kernel_cases import (
    AMPERE,
    BLACKWELL,
    FP8_OPERANDS,
    GEMV,
    HOPPER,
    KERNEL_CASES,
    problem,
    some_configs,
)

CLEAR = Variant.of("clear")


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv(nvrtc.CACHE_VARIABLE, str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.mark.parametrize(("card", "arch"), [(AMPERE, "sm_80"), (HOPPER, "sm_90a"), (BLACKWELL, "sm_100a")])
def test_every_kernel_compiles_with_no_warning_and_takes_the_bytes_that_it_is_given(card, arch):
    assert nvrtc.architecture(card.capability) == arch
    row = Rows(1, 4, 4)
    kernels = [Kernel(CLEAR, 1, 32, 1, (1,)), *(copy_kernel([Copy(row, row)], size) for size in (1, 2, 4))]
    kernels += [streaming_kernel(2**20, copies) for copies in (False, True)]
    kernels += [fp8_operands.kernel(tuned, Bindings()) for tuned in FP8_OPERANDS]
    gemv = OPERATIONS["matmul"].solvers["gemv"]
    kernels += [gemv_kernel(each, gemv.guess(each, card), Bindings(), a=2**20) for each in GEMV[::4]]
    # The tile kernel is slow to compile, so each card takes a third of its cases.
    slow = [each for each in KERNEL_CASES if each[0] in ("experts", "tiled")]
    left_out = set(slow) - set(slow[card.capability[0] % 3 :: 3])
    for name, tuned in (each for each in KERNEL_CASES if each not in left_out):
        solver = OPERATIONS[tuned.op].solvers[name]
        configs = some_configs(name, tuned, card, 1)[1:]
        kernels += [each for config in configs for each in solver.kernels(tuned, card, config)]
        if name in ("four_bit", "fp8") and not tuned.fusion:
            kernels.append(stage_kernel(Arguments(tuned, Bindings()), configs[-1]))
    assert {kernel.variant.path for kernel in kernels} == set((ROOT / "lt_tuner").rglob("*.cu"))

    def check(kernel):
        size = 8 * (kernel.pointers + len(kernel.constants))
        binary, log = nvrtc.compile_source(kernel.variant, arch, f"-DARGUMENT_BYTES={size}")
        assert (binary[:4], log) == (b"\x7fELF", "")

    texts = nvrtc.sources

    def with_assertion(path):
        return {
            **texts(path),
            path.name: texts(path)[path.name] + "static_assert(sizeof(Arguments) == ARGUMENT_BYTES);",
        }

    for kernel in kernels:
        texts(kernel.variant.path)
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setattr(nvrtc, "sources", with_assertion)
        list(pool.map(check, kernels))


def test_no_copy_with_a_cache_hint_gets_the_descriptor_that_ptxas_miscompiles(tmp_path, monkeypatch):
    """The bad instruction names an odd uniform register. A warp-uniform stage invites it."""
    nvdisasm = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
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
        (cubin := tmp_path / "kernel.cubin").write_bytes(nvrtc.compile_source(variant, "sm_90a")[0])
        listing = subprocess.run([nvdisasm, cubin], capture_output=True, text=True, check=True).stdout
        return re.findall(r"LDGSTS.*desc\[UR\d*[13579]\]", listing)

    sound = nvrtc.sources(variant.path)
    assert not miscompiled()
    if not miscompiled(("? opaque_address(", "? shared_address(")):
        pytest.skip("this NVRTC does not have the bug")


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


def test_a_change_to_an_included_file_changes_the_fingerprint(tmp_path, monkeypatch):
    for path in nvrtc.source_files().values():
        (tmp_path / path.name).write_text(path.read_text() + "\n" * (path.name == "scan.cuh"))
    names = ("scan_flat.cu", "gemv_mma.cu")
    before = [nvrtc.fingerprint(nvrtc.source_files()[name]) for name in names]
    monkeypatch.setattr(nvrtc, "source_files", lambda: {path.name: path for path in tmp_path.glob("*.cu*")})
    assert [nvrtc.fingerprint(tmp_path / name) == old for name, old in zip(names, before, strict=True)] == [
        False,
        True,
    ]


def test_sources_have_unique_names_and_shared_headers_include_only_each_other():
    assert len(nvrtc.source_files()) == len(list((ROOT / "lt_tuner").rglob("*.cu*")))
    shared = list((ROOT / "lt_tuner/kernels").glob("*.cuh"))
    assert {name for path in shared for name in nvrtc.sources(path)} == {path.name for path in shared}


def test_a_launch_passes_its_shape_stream_and_64_bit_arguments():
    seen = []

    def enqueue(config, function, parameters, extra):
        arguments = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, 40)
        shape = config.gridDimX, config.blockDimX, config.sharedMemBytes, config.attrs[1].value.clusterDim.x
        seen.append((shape, int(config.hStream), struct.unpack("3Qqd", arguments)))
        return (0,)

    launch = Kernel(CLEAR, 2**31 - 8, 64, 3, (2**40, 0.5), 1024, 8).bound_to(enqueue, None, overlaps=True)
    launch(2**45, 2**47, 2, 3)
    launch(0, 4, 5)
    shape = (2**31 - 8, 64, 1024, 8)
    assert seen == [(shape, 2**45, (2**47, 2, 3, 2**40, 0.5)), (shape, 0, (4, 5, 0, 2**40, 0.5))]


def test_too_many_blocks_are_refused():
    with pytest.raises(UnsupportedError, match="more than CUDA allows"):
        Kernel(CLEAR, 2**31, 32, 1, ())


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
