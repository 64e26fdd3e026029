"""`lt-tuner audit`, and its reproducers."""

import json
from pathlib import Path

import pytest
import torch

from lt_tuner.adapters.pytorch import tf32
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.scripts import script
from lt_tuner.problems.ranges import parse_grid
from tests.helpers import problem, python
from tests.unit.test_session import CLI_ON_CPU


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def run_on_cpu(source):
    before = torch.get_float32_matmul_precision()
    with tf32(False):
        try:
            exec(source.replace('torch.set_default_device("cuda")', ""), {})
        finally:  # a TF32 script sets it, for the CPU too
            torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize(
    "text",
    [
        "1-3x8x16-64:16",
        "1:3 × 8 × 16:64:16",
        "1..3, 8, 16..64/16",
        "1 - 3 8 16-70 STEP 16",
        "1-3x2^3x16-2^6+16",
    ],
)
def test_ranges_and_steps_in_any_dimension(text):
    assert list(map(list, parse_grid(text))) == [[1, 2, 3], [8], [16, 32, 48, 64]]


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("8x8x64-32", "must rise"),
        ("8x8x8-64:0", "positive whole number"),
        ("8x8x8:64:8:2", "at most one step"),
        ("8x8-16", "needs three"),
        ("1-9999x1-9999x1-9999999999999999999", "the limit is 200,000"),
    ],
)
def test_bad_shapes_are_refused(command, shape, cause):
    done = command("audit", "--shape", shape)
    assert (done.status, done.out) == (2, "")
    assert cause in done.err


def test_a_sound_torch_passes_and_nothing_is_written(solvers, command, tmp_path):
    solvers(torch="sums_in_16_bits")
    done = command("audit", "--shape", "1-4x8-24:8x64", "--shape", "2x8x64")
    assert (done.status, done.out) == (0, "12 right. Test CPU, 1 SMs, cuBLASLt 13.1.0.\n")
    assert not list(tmp_path.iterdir())


def test_each_fault_is_found_by_testing_and_gets_a_reproducer(solvers, command, tmp_path):
    solvers(at={"3": {"torch": ("drops_end_of_k", 1)}, "9": {"torch": ("unwritten", 1)}})
    (tmp_path / "shapes.txt").write_text("8-9x8x64\n99999x99999x99999\n")
    done = command("audit", "--shape", "1-5:2x8x64", "--from", "shapes.txt", "--json")
    rows = json.loads(done.out)
    assert [row["verdict"] for row in rows] == ["right", "wrong", "right", "right", "wrong", "failed"]
    assert done.status == 1
    paths = [Path(row["reproducer"]) for row in rows if row["reproducer"]]
    assert paths == sorted(Path("lt-tuner-audit").iterdir())
    lines = paths[0].read_text().splitlines()
    assert (len(lines) < 25, [line for line in lines if "import" in line]) == (True, ["import torch"])
    assert "matmul_3x8x64_fp16_nn.py" in command("audit", "--shape", "3x8x64").out


def test_what_torch_cannot_do_is_no_pass(command):
    done = command("audit", "--shape", "16x16x16", "--dtype", "fp8")
    assert (done.status, "nothing was audited" in done.err) == (2, True)


def test_a_crash_is_a_fault_and_the_audit_goes_on(solvers, tmp_path):
    solvers(at={"2": {"torch": ("crashes", 1)}})
    done = python("-c", CLI_ON_CPU, "audit", "--shape", "2-3x8x64", "--json", cwd=tmp_path)
    assert (done.returncode, [row["verdict"] for row in json.loads(done.stdout)]) == (1, ["wrong", "right"])


@pytest.mark.parametrize(
    ("function", "options"),
    [
        *(("matmul", {"layout": layout, "dtype": "bf16"}) for layout in ("nn", "nt", "tn", "tt")),
        ("matmul", {"dtype": "tf32", "batch": 2, "epilogue": "relu"}),
        ("addmm", {"epilogue": "bias", "layout": "nt"}),
        ("baddbmm", {"epilogue": "bias", "batch": 3, "dtype": "fp32"}),
        ("_int_mm", {"dtype": "int8"}),
        ("_scaled_mm", {"dtype": "fp8", "epilogue": "bias"}),
    ],
)
def test_a_reproducer_passes_a_sound_torch_and_fails_one_that_drops_the_end_of_k(
    monkeypatch, capsys, function, options
):
    tested, sound = problem("32x16x2048", **options), getattr(torch, function)
    source = script("a title\nimport os", OPERATIONS[tested.op].script_lines(tested))
    assert "\nimport os" not in source
    run_on_cpu(source)
    assert capsys.readouterr().out == "right\n"

    def faulty(*arguments, **keywords):
        a, b = [each for each in arguments if each.dim() > 1][:2]
        assert [each.stride(-1) == 1 for each in (a, b)] == [letter == "n" for letter in tested.layout]
        a[..., -1] = 0
        return sound(*arguments, **keywords)

    monkeypatch.setattr(torch, function, faulty)
    with pytest.raises(SystemExit, match="WRONG"):
        run_on_cpu(source)


def test_a_scans_reproducer(monkeypatch):
    tested = problem("2x5000x3", op="cumsum", dim=1, dtype="bf16")
    run_on_cpu(source := script("", OPERATIONS["cumsum"].script_lines(tested)))
    monkeypatch.setattr(torch, "cumsum", lambda x, dim, dtype: x)
    with pytest.raises(SystemExit, match="WRONG"):
        run_on_cpu(source)
