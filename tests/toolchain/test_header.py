"""The binding's constants, structures and prototypes, against the header in each wheel."""

import ctypes
import re
import shutil
import subprocess
import sys
from enum import IntEnum
from pathlib import Path

import pytest

from lt_tuner.cuda import cublaslt_abi as abi
from lt_tuner.cuda import cublaslt_shapes
from lt_tuner.cuda.library import wheel_library

PREFIXES = {
    abi.Status: "CUBLAS_STATUS_",
    abi.DataType: "CUDA_",
    abi.Compute: "CUBLAS_",
    abi.PointerMode: "CUBLASLT_POINTER_MODE_",
    abi.Transpose: "CUBLAS_OP_",
    abi.Epilogue: "CUBLASLT_EPILOGUE_",
    abi.ScaleMode: "CUBLASLT_MATMUL_MATRIX_SCALE_",
    abi.Reduction: "CUBLASLT_REDUCTION_SCHEME_",
    abi.LayoutAttribute: "CUBLASLT_MATRIX_LAYOUT_",
    abi.MatmulAttribute: "CUBLASLT_MATMUL_DESC_",
    abi.PreferenceAttribute: "CUBLASLT_MATMUL_PREF_",
    abi.Capability: "CUBLASLT_ALGO_CAP_",
    abi.AlgoAttribute: "CUBLASLT_ALGO_CONFIG_",
}
STRUCTURES = {abi.Algo: "cublasLtMatmulAlgo_t", abi.HeuristicResult: "cublasLtMatmulHeuristicResult_t"}
SINCE_12_9 = ("OUTER_VEC_32F", "VEC128_32F", "BLK128x128_32F")

# The real ones need nvcc's headers, which torch does not bring. Of all this, cuBLASLt uses only the stream.
STAND_INS = {
    "driver_types.h": "#include <stddef.h>\ntypedef struct CUstream_st *cudaStream_t;\n",
    "cuComplex.h": "typedef struct cuComplex cuComplex;\ntypedef struct cuDoubleComplex cuDoubleComplex;\n",
    "cuda_fp16.h": "",
    "cuda_bf16.h": "",
}


def wheel_file(relative):
    return next(filter(Path.is_file, (Path(entry) / "nvidia" / relative for entry in sys.path)), None)


def members(group):
    if issubclass(group, IntEnum):
        return dict(group.__members__)
    return {name: value for name, value in vars(group).items() if isinstance(value, abi.Attribute)}


@pytest.fixture(scope="session")
def include(major):
    return wheel_library(major).parents[1] / "include"


@pytest.fixture(scope="session")
def header(include):
    return (include / "cublasLt.h").read_text()


@pytest.fixture(scope="session")
def evaluate(include, tmp_path_factory):
    """The values of C expressions, compiled over the header."""
    compiler = shutil.which("gcc") or pytest.skip("needs gcc")
    # The cuBLASLt 12 wheel has no such file, but the types are the same in either runtime.
    types = wheel_file(f"{include.parent.name}/include/library_types.h")
    types = types or wheel_file("cuda_runtime/include/library_types.h")
    types = types or wheel_file("cu13/include/library_types.h") or pytest.skip("needs a CUDA runtime wheel")
    folder = tmp_path_factory.mktemp("header")
    for path in (include / "cublasLt.h", include / "cublas_api.h", types):
        shutil.copy(path, folder)
    for name, text in STAND_INS.items():
        (folder / name).write_text(text)

    def run(expressions):
        prints = "".join(f'printf("%lld\\n", (long long)({each}));\n' for each in expressions)
        (folder / "main.c").write_text(f"#include <cublasLt.h>\nint main(void) {{\n{prints}}}\n")
        command = [compiler, "-I.", "-D__host__=", "-D__device__=", "main.c", "-o", "main"]
        built = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert built.returncode == 0, built.stderr
        values = subprocess.check_output([folder / "main"], text=True).split()
        return dict(zip(expressions, map(int, values), strict=True))

    return run


def test_these_tests_cover_every_class_of_the_binding():
    classes = {each for name, each in vars(abi).items() if isinstance(each, type) and name[0] != "_"}
    assert {each for each in classes if each.__module__ == abi.__name__} == {
        *PREFIXES,
        *STRUCTURES,
        abi.Attribute,
    }


def test_the_header_is_the_librarys_own(evaluate, library, major):
    version = "CUBLAS_VER_MAJOR * 10000 + CUBLAS_VER_MINOR * 100 + CUBLAS_VER_PATCH"
    assert evaluate([version, "CUBLAS_VER_MAJOR"]) == {version: library.version, "CUBLAS_VER_MAJOR": major}


def test_constants(evaluate, library):
    ours = {
        prefix + name: getattr(value, "number", value)
        for group, prefix in PREFIXES.items()
        for name, value in members(group).items()
        if library.version >= 120900 or name not in SINCE_12_9
    }
    assert ours == evaluate(ours)


def test_every_status_has_a_name(include):
    names = re.findall(r"CUBLAS_STATUS_(\w+) = \d+", (include / "cublas_api.h").read_text())
    assert set(names) == set(abi.Status.__members__)


def test_structure_sizes_and_offsets(evaluate):
    ours = {}
    for structure, name in STRUCTURES.items():
        ours[f"sizeof({name})"] = ctypes.sizeof(structure)
        ours[f"_Alignof({name})"] = ctypes.alignment(structure)
        for field, _ in structure._fields_:
            ours[f"offsetof({name}, {field})"] = getattr(structure, field).offset
            ours[f"sizeof((({name} *)0)->{field})"] = getattr(structure, field).size
    assert ours == evaluate(ours)


@pytest.mark.parametrize("group", [each for each in PREFIXES if not issubclass(each, IntEnum)])
def test_attribute_types(header, group):
    """Only the comment above each attribute gives its type."""
    for name, attribute in members(group).items():
        comment = header[: re.search(rf"^\s*{PREFIXES[group]}{name} =", header, re.M).start()]
        types = re.findall(r"\b(u?int\d+)_t\b|void ?\*", comment.rpartition("/**")[2])
        assert attribute.ctype is getattr(ctypes, f"c_{types[-1] or 'void_p'}"), name


def test_prototypes(header, evaluate):
    code = re.sub(r"/\*.*?\*/|//[^\n]*", "", header, flags=re.S)
    ours = []
    for name, argtypes in abi.PROTOTYPES.items():
        declaration = re.search(rf"cublasStatus_t\s+CUBLASWINAPI\s+{name}\(([^)]*)\)", code)
        assert declaration, name
        for parameter, ctype in zip(declaration[1].split(","), argtypes, strict=True):
            declared = " ".join(re.sub(r"\w+(\[\])?\s*$", lambda end: "*" * bool(end[1]), parameter).split())
            is_typed_pointer = issubclass(ctype, ctypes._Pointer)
            # To gcc, a pointer is of class 5.
            is_pointer = is_typed_pointer or ctype is ctypes.c_void_p
            ours.append((name, f"__builtin_classify_type(({declared})0) == 5", is_pointer))
            ours.append((name, f"sizeof({declared})", ctypes.sizeof(ctype)))
            if is_typed_pointer:
                ours.append((name, f"sizeof(*({declared})0)", ctypes.sizeof(ctype._type_)))
    values = evaluate([expression for _, expression, _ in ours])
    assert ours == [(name, expression, values[expression]) for name, expression, _ in ours]


@pytest.mark.parametrize(
    ("table", "name", "count"),
    [
        (cublaslt_shapes.tiles, "CUBLASLT_MATMUL_TILE_{}x{}", 634),
        (cublaslt_shapes.clusters, "CUBLASLT_CLUSTER_SHAPE_{}x{}x1", 50),
    ],
    ids=["tiles", "clusters"],
)
def test_shape_tables(evaluate, table, name, count):
    ours = {name.format(*shape): number for number, shape in table().items()}
    assert len(ours) == count
    assert ours == evaluate(ours)
