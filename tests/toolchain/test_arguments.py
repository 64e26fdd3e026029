"""The bytes that a launch hands to the driver, which a function stands in for."""

import ctypes
import struct
import sys
from types import SimpleNamespace

import pytest
import torch

from lt_tuner.cuda import tensor_map
from lt_tuner.cuda.argument_layout import POINTER, layout_of
from lt_tuner.cuda.device import card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.errors import CudaError, UnsupportedError
from lt_tuner.ops import OPERATIONS
from lt_tuner.solvers.base import Bindings
from tests.kernel_cases import HOPPER, KERNEL_CASES, WIDE_CASES, some_configs

GEMV = Variant.of("gemv_rows", SIBLINGS=2)
CONSTANTS = {
    "schedule": None,
    "norm_numbers": {"offset": 1, "eps": 0.5},
    "m": 2**40,
    "n": [7, -8],
    "x_stride": 9,
    "weights_stride": 10,
    "activation": 2,
}


def launcher(kernel, names, seen):
    """Each launch adds its config and its words, by name, to `seen`."""
    layout = layout_of(kernel.variant)

    def enqueue(config, function, parameters, extra):
        raw = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, 8 * len(layout.names))
        words = dict(zip(layout.names, struct.unpack("".join(layout.codes), raw), strict=True))
        seen.append(SimpleNamespace(config=config, stream=int(config.hStream), words=words, layout=layout))
        return (0,)

    return kernel.bound_to(enqueue, None, True, names)


def test_a_launch_passes_its_shape_its_stream_and_each_argument_by_name():
    seen = []
    kernel = Kernel(GEMV, 2**31 - 8, 64, CONSTANTS, 1024, 8)
    launch = launcher(kernel, [None, "routing.ids", "weights", "out", None, "bias[1]"], seen)
    launch(2**45, 99, 1, 2, 3, 2**47, 99, 5)
    launch(0, 99, 11, 12, 13, 14, 99, 0)
    config = seen[0].config
    shape = config.gridDimX, config.blockDimX, config.sharedMemBytes, config.attrs[1].value.clusterDim.x
    assert (shape, [each.stream for each in seen]) == ((2**31 - 8, 64, 1024, 8), [2**45, 0])
    # out, x, weights, bias, norm, residual and routing; then the constants.
    constants = [2**40, 7, -8, 9, 10, 2, 0.5, 1.0, 0, 0, 0, 0, 0]
    assert [list(each.words.values()) for each in seen] == [
        [2**47, 0, 2, 3, 0, 5, 0, 0, 1, 0, *constants],
        [14, 0, 12, 13, 0, 0, 0, 0, 11, 0, *constants],
    ]


def test_a_single_address_arrives():
    seen = []
    launcher(Kernel(Variant.of("clear"), 1, 32, {"count": 3}), [None, "words"], seen)(0, 99, 2**40)
    assert seen[0].words == {"words": 2**40, "count": 3}


@pytest.mark.parametrize(
    ("change", "names", "message"),
    [
        ({"rows": 1}, ["out"], "has no argument rows"),
        ({"n": [1, 2, 3]}, ["out"], r"has no argument n\[2\]"),
        ({"norm_numbers": {"eps": 0, "gain": 1}}, ["out"], "has no argument norm_numbers.gain"),
        ({}, ["out", "scales"], "has no argument scales"),
        ({"n": [1]}, ["out"], r"0 values for its argument n\[1\]"),
        ({"schedule": {"k": 1}}, ["out"], "0 values for its argument schedule.blocks_a_batch"),
        ({}, ["weights", "weights[1]"], r"2 values for its argument weights\[1\]"),
        ({}, ["m"], "2 values for its argument m"),
        ({"n": 1}, ["out"], "n of the kernel gemv_rows is not one number"),
        ({"out": 256}, ["x"], "the constant out before an address"),
    ],
)
def test_a_wrong_name_is_an_error_before_any_launch(change, names, message):
    with pytest.raises(CudaError, match=message):
        launcher(Kernel(GEMV, 1, 32, CONSTANTS | change), names, [])


@pytest.mark.parametrize("field", ["u32 count;", "float* to, value;", "i64 rows[2][2];", "i64 count = 1;"])
def test_a_field_that_is_not_plain_words_is_refused(tmp_path, monkeypatch, field):
    source = {"odd.cu": f"struct Arguments {{\n    char* out;\n    {field}\n}};"}
    monkeypatch.setattr("lt_tuner.cuda.nvrtc.sources", lambda path: source)
    with pytest.raises(CudaError, match="8-byte words"):
        layout_of(Variant(tmp_path / "odd.cu", ()))


def test_too_many_blocks_are_refused():
    with pytest.raises(UnsupportedError, match="more than CUDA allows"):
        Kernel(GEMV, 2**31, 32, CONSTANTS)


def test_every_plan_hands_each_of_its_operands_to_a_kernel(monkeypatch):
    seen = []
    monkeypatch.setattr(Kernel, "launcher", lambda kernel, device, *names: launcher(kernel, names, seen))
    monkeypatch.setattr(tensor_map, "tensor_map", lambda *_: (0,) * tensor_map.WORDS)
    for module in [each for name, each in sys.modules.items() if name.startswith("lt_tuner.")]:
        if vars(module).get("card") is card:
            monkeypatch.setattr(module, "card", lambda index: HOPPER)
    for name, tuned in KERNEL_CASES + WIDE_CASES:
        operation = OPERATIONS[tuned.op]
        workspace, *addresses = (at + 1 << 40 for at in range(2 + len(operation.operand_specs(tuned))))
        for config in some_configs(name, tuned, HOPPER, 1):
            seen.clear()
            operation.solvers[name].plan(tuned, torch.device("cuda", 0), config, Bindings()).launch(
                0, workspace, *addresses
            )
            given = {
                word
                for each in seen
                for word, code in zip(each.words.values(), each.layout.codes, strict=True)
                if code == POINTER
            }
            assert given >= set(addresses), (tuned, config)
