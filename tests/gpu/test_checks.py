"""check, audit and upgrades, through the command line."""

import json
from pathlib import Path

import pytest

from lt_tuner.adapters.pytorch import tf32
from lt_tuner.cuda.faults import END_OF_K
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.scripts import script
from lt_tuner.solvers.base import target_of
from lt_tuner.store import cache_file
from tests.gpu.pinning import GPU, configs, needs_hopper, pin
from tests.helpers import cli, problem, python

# Other tests may share the card, so times are only told apart by their order of magnitude.
LENIENT = ("--threshold", "10000%")


def rows(done):
    assert done.stdout, done.stderr
    return {row["key"]: row for row in json.loads(done.stdout)}


def has_the_known_fault():
    return target_of(GPU).cublaslt in END_OF_K.versions


@needs_hopper
def test_check_tells_sound_records_of_every_kind_from_a_slower_and_a_wrong_one(tune, cache):
    sound = [
        problem("40x136x264", layout="nt", epilogue="bias"),
        problem("33-40x128x256", layout="nt"),
        problem("32x64x128", scale_mode="row"),
        problem("4x512x1024", op="q4k_linear"),
        problem("3x5000", op="cumsum"),
    ]
    records = [tune(each) for each in sound]
    cache_file.save(cache, target_of(GPU), *records)
    slower = tune(problem("40x128x264", layout="nt"))
    cache_file.save(cache, target_of(GPU), slower.model_copy(update={"time_us": slower.time_us / 1e5}))
    expected = {**{record.problem.key: "ok" for record in records}, slower.problem.key: "slower"}
    if has_the_known_fault():
        pin(cache, wrong := tune(problem("16x256x11528", layout="nt")))
        expected[wrong.problem.key] = "wrong"
    done = cli("check", "--json", *LENIENT)
    assert ({key: row["verdict"] for key, row in rows(done).items()}, done.returncode) == (expected, 1)
    assert all(rows(done)[record.problem.key]["time_us"] for record in records)
    calibration = records[0].calibration
    assert 1 < calibration.clock_mhz < 3000
    assert 0 < calibration.read_gb_s < 6000
    assert 0 < calibration.tflop_s < 1100


@needs_hopper
def test_audit_finds_the_dropped_end_of_k_and_its_reproducer_shows_it(tmp_path):
    if not has_the_known_fault():
        pytest.skip("this cuBLASLt has no such fault")
    done = cli("audit", "--shape", "16x256x11456-11584:8", "--layout", "nt", "--out", tmp_path, "--json")
    found = rows(done)
    assert (done.returncode, len(found), found["matmul 16x256x11520 fp16 nt"]["verdict"]) == (1, 17, "right")
    reproducer = Path(found["matmul 16x256x11528 fp16 nt"]["reproducer"])
    shown = python("-I", reproducer)
    assert (shown.returncode, shown.stderr.splitlines()[-1][:6]) == (1, "WRONG:")


@needs_hopper
@pytest.mark.parametrize(
    "options",
    [
        *({"dtype": dtype, "layout": "nt"} for dtype in ("bf16", "tf32", "int8")),
        *({"out_dtype": "fp32", "batch": batch} for batch in (1, 2)),
        *({"scale_mode": mode} for mode in ("tensor", "row", "1x128", "128x128")),
        {"dtype": "fp8_e5m2", "fast_accum": True, "epilogue": "bias"},
        {"op": "cumsum", "dim": 1, "dtype": "int32"},
    ],
    ids=str,
)
def test_a_reproducer_passes_where_torch_is_right(options, capsys):
    tested = problem("64x256x512", **options)
    source = script("", OPERATIONS[tested.op].script_lines(tested))
    with tf32(False), GPU:
        exec(source.replace('torch.set_default_device("cuda")', ""), {})
    assert capsys.readouterr().out == "right\n"


@needs_hopper
def test_an_older_librarys_winners_are_rebuilt_from_their_fields(tune, cache):
    def without_bytes(config):
        if "parts" in config:
            return {**config, "parts": list(map(without_bytes, config["parts"]))}
        return {**config, "bytes": "00" * 64}

    older = target_of(GPU).model_copy(update={"cublaslt": 120800})
    for shape, solver in (("72x136x264", "cublaslt"), ("72x1001x264", "rewrite")):
        record = tune(problem(shape, layout="nt"))
        config, operation = next(configs(record.problem, solver)), OPERATIONS["matmul"]
        plan = {"solver": solver, "solver_version": operation.solvers[solver].version}
        path = cache_file.save(
            cache, older, record.model_copy(update={**plan, "config": without_bytes(config)})
        )
    content = path.read_bytes()
    done = cli("search", "--upgrade", cache, "--budget", "0.3", "--json")
    assert [row["change"].split()[0] in ("same", "new") for row in rows(done).values()] == [True, True]
    assert (path.read_bytes(), len(cache_file.read(cache / target_of(GPU).file_name).entries)) == (content, 2)
