"""The binding against each real library, as far as it goes without a GPU."""

import ctypes
import gc
import json
import pickle
from ctypes import byref, c_int32, c_size_t, sizeof

import pytest

from lt_tuner import CacheError
from lt_tuner.cuda import cublaslt_abi as abi
from lt_tuner.cuda.cublaslt import CublasLt, Resource, status_error
from lt_tuner.errors import CudaError
from lt_tuner.solvers.cublaslt.algorithm import ATTRIBUTES, Fields, from_config, to_config
from lt_tuner.solvers.cublaslt.descriptors import Descriptors
from tests.helpers import ROOT, problem, python
from tests.toolchain.read_back import Layout, read, read_layout

KINDS = {
    "MatrixLayout": (
        abi.LayoutAttribute,
        lambda lt: Resource(lt, "MatrixLayout", abi.DataType.R_16F, 8, 8, 8),
    ),
    "MatmulDesc": (
        abi.MatmulAttribute,
        lambda lt: Resource(lt, "MatmulDesc", abi.Compute.COMPUTE_32F, abi.DataType.R_32F),
    ),
    "MatmulPreference": (abi.PreferenceAttribute, lambda lt: Resource(lt, "MatmulPreference")),
}
FIELDS = Fields(66, 20, split_k=3, reduction=2, swizzle=1, custom=5, stages=35, inner_shape=4, cluster=7)


def attributes(group):
    return [value for value in vars(group).values() if isinstance(value, abi.Attribute)]


def width(library, kind, owner, attribute):
    size, getter = c_size_t(), ctypes.CDLL(library.path)[f"cublasLt{kind}GetAttribute"]
    assert getter(owner, attribute.number, None, c_size_t(0), byref(size)) == 0
    return size.value


@pytest.fixture
def config(library):
    # Only AlgoInit sets the number, and it needs a handle. The number is the first word.
    algo = abi.Algo((FIELDS.id,))
    for attribute, value in zip(ATTRIBUTES[1:], FIELDS[1:], strict=True):
        library.set_algo_field(algo, attribute, value)
    return json.loads(json.dumps(to_config(algo, FIELDS)))


@pytest.mark.parametrize("kind", KINDS)
def test_attributes_have_the_librarys_widths_and_keep_their_own_values(library, kind):
    group, create = KINDS[kind]
    resource = create(library)
    # Each value is its own, and fills its type.
    values = {each: 2 ** (8 * sizeof(each.ctype) - 2) + each.number for each in attributes(group)}
    for attribute, value in values.items():
        assert width(library, kind, ctypes.c_void_p(resource.address), attribute) == sizeof(attribute.ctype)
        resource.set(attribute, value)
    assert {attribute: read(library, kind, resource.address, attribute) for attribute in values} == values


def test_algorithm_fields_have_the_librarys_widths_and_order(library):
    assert [each.number for each in ATTRIBUTES] == list(range(len(Fields._fields)))
    for attribute in ATTRIBUTES:
        assert width(library, "MatmulAlgoConfig", byref(abi.Algo()), attribute) == sizeof(attribute.ctype)


def test_a_layout_takes_sizes_beyond_32_bits(library):
    layout = Resource(library, "MatrixLayout", abi.DataType.R_16BF, 2**33, 2**34, 2**35)
    held = read_layout(library, layout.address, Layout.TYPE, Layout.ROWS, Layout.COLS, Layout.LD)
    assert held == [14, 2**33, 2**34, 2**35]


def test_a_failure_names_the_function_and_the_status(library):
    operation = KINDS["MatmulDesc"][1](library)
    too_wide = abi.MatmulAttribute.FAST_ACCUM._replace(ctype=c_int32)
    with pytest.raises(CudaError, match=r"^cublasLtMatmulDescSetAttribute: CUBLAS_STATUS_INVALID_VALUE$"):
        operation.set(too_wide, 1)


def test_a_failure_can_be_sent_from_a_worker():
    received = pickle.loads(pickle.dumps(status_error("f", abi.Status.ALLOC_FAILED)))
    assert (type(received), str(received)) == (CudaError, "f: CUBLAS_STATUS_ALLOC_FAILED")


def test_statuses_are_named_as_the_library_names_them(library):
    name_of = ctypes.CDLL(library.path).cublasLtGetStatusName
    name_of.restype = ctypes.c_char_p
    for status in abi.Status:
        assert str(status_error("f", status.value)) == f"f: {name_of(status.value).decode()}"
    assert str(status_error("f", 99)) == "f: CUBLAS_STATUS_99"


def test_a_handle_with_no_gpu_is_a_named_error(library):
    script = """
import ctypes, sys
from lt_tuner.cuda.cublaslt import CublasLt, Resource
Resource(CublasLt(ctypes.CDLL(sys.argv[1])))
"""
    done = python("-c", script, library.path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "CudaError: cublasLtCreate: CUBLAS_STATUS_" in done.stderr.splitlines()[-1]


def test_each_resource_is_destroyed_once_with_its_last_reference(library):
    calls = []

    class Watched(CublasLt):
        def call(self, name, *arguments):
            super().call(name, *arguments)
            if name.endswith("Create"):
                calls.append(("Create", name.removesuffix("Create"), arguments[0]._obj.value))
            elif name.endswith("Destroy"):
                calls.append(("Destroy", name.removesuffix("Destroy"), arguments[0]))

    def seen(verb):
        return sorted(call[1:] for call in calls if call[0] == verb)

    watched = Watched(ctypes.CDLL(library.path))
    held = [Descriptors(watched, problem("16x32x64", epilogue="bias")), Resource(watched, "MatmulPreference")]
    gc.collect()
    assert (len(seen("Create")), seen("Destroy")) == (5, [])
    held.clear()
    assert seen("Destroy") == seen("Create")


def test_an_algorithm_survives_json_byte_for_byte(library, config):
    config["bytes"] = config["bytes"][:-2] + "a5"  # beyond the public fields
    algo, fields = from_config(library, config)
    assert (bytes(algo).hex(), fields) == (config["bytes"], FIELDS)
    assert str(fields) == "algo 66, tile 128x128, cluster 4x2, split-K 3"


def test_a_format_1_config_is_accepted(library):
    records = json.loads((ROOT / "tests/data/format-1.json").read_text())["records"]
    _, fields = from_config(library, records["matmul 16x256x11528 fp16 nt"]["config"])
    assert fields == Fields(66, 15, stages=35, cluster=3)


def test_fields_and_bytes_must_agree(library, config):
    for name in Fields._fields:
        with pytest.raises(CacheError, match="disagree"):
            from_config(library, {**config, name: config[name] + 1})
    with pytest.raises(CacheError, match="disagree"):
        from_config(library, {**config, "bytes": "43" + config["bytes"][2:]})


@pytest.mark.parametrize("value", [None, "20", 20.0, True, [20]])
def test_a_field_must_be_a_whole_number(library, config, value):
    with pytest.raises(CacheError, match="whole numbers"):
        from_config(library, {**config, "tile": value})


@pytest.mark.parametrize(
    "value", [None, 0, "", "00" * 63, "00" * 65, "zz" * 64, "00" * 64 + "\n"], ids=lambda v: repr(v)[-6:]
)
def test_the_bytes_must_be_64_in_hexadecimal(library, config, value):
    with pytest.raises(CacheError, match="64 bytes in hexadecimal"):
        from_config(library, {**config, "bytes": value})
