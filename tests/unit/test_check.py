"""`lt-tuner check`, over the CPU solvers."""

import json
from xml.etree import ElementTree

import pytest

from lt_tuner.commands.check import parse_threshold
from lt_tuner.store import cache_file
from lt_tuner.store.record import Calibration
from lt_tuner.tuning.worker.calibration import expected_us
from tests.helpers import cli, problem, python
from tests.unit.cpu_solvers import TARGET
from tests.unit.test_session import CLI_ON_CPU

SMALL = problem("8x8x64")
NEWER = {"cublaslt": 130200}


@pytest.fixture
def record(solvers, tune):
    solvers(("right", 50))
    return tune(SMALL)


@pytest.fixture
def check(command):
    """Returns the exit status and the rows."""

    def run(*arguments):
        done = command("check", "--json", *arguments)
        return done.status, json.loads(done.out)

    return run


def verdicts(result):
    return result[0], [row["verdict"] for row in result[1]]


def now(does, us, rival=("right", 100)):
    return {"at": {"8": {"50": (does, us), "torch": rival}}}


@pytest.mark.parametrize(
    ("world", "verdict", "detail"),
    [
        ({}, "ok", ""),
        ({"noise": 0.02}, "ok", ""),
        (now("right", 53), "ok", ""),
        (now("right", 57.5), "slower", "15% slower than recorded"),
        ({"slowdown": 1.2}, "slower", "20% slower than recorded"),
        ({"slowdown": 1.25, "clock": 800}, "ok", ""),
        ({"clock": 1250}, "slower", "25% slower than recorded"),
        (now("right", 50, ("right", 55)), "ok", ""),
        (now("right", 50, ("right", 40)), "slower", "25% slower than torch"),
        (now("one_bit", 50), "wrong", "1 of 64 outputs are off on exact data"),
        (now("sums_in_16_bits", 50), "wrong", "less precise"),
        (now("overruns_output", 50), "wrong", "out of bounds"),
        (now("fails_to_launch", 50), "wrong", "no such kernel"),
        (now("right", 50, ("drops_end_of_k", 100)), "wrong", "torch, to which some calls fall back"),
        ({"version": "2"}, "stale", "the cpu solver has changed"),
        ({"target": NEWER}, "stale", "tuned with cuBLASLt 13.1.0"),
        ({"target": NEWER, "slowdown": 1.3}, "slower", "13.1.0; on this one, 30% slower"),
        ({"target": NEWER, "gone": [50]}, "stale", "cannot be rebuilt"),
        ({"target": {"card": "Other"}}, "uncovered", "no record for the Other"),
    ],
)
@pytest.mark.parametrize("problems", [(), ("--shape", "8x8x64")], ids=["whole", "named"])
def test_each_verdict_and_the_cache_is_left_alone(
    record, solvers, check, cache, world, verdict, detail, problems
):
    (cache / TARGET.file_name).with_suffix(".lock").unlink(missing_ok=True)
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in cache.iterdir()}
    solvers(**world)
    status, (row,) = check(*problems)
    assert (status, row["key"], row["verdict"]) == (int(verdict != "ok"), SMALL.key, verdict)
    assert detail in row["detail"]
    assert before == {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in cache.iterdir()}


def test_it_samples_more_before_it_gives_up_and_that_fails_only_if_asked(record, solvers, check):
    assert check()[1][0]["attempts"] == 1
    solvers(slowdown=1.1, noise=0.08)
    status, (row,) = check()
    assert (status, row["verdict"], row["attempts"]) == (0, "inconclusive", 5)
    assert check("--fail-on", "Inconclusive")[0] == 1


def test_threshold_and_fail_on(record, solvers, check, command):
    solvers(slowdown=1.15)
    assert verdicts(check("--threshold", "20%")) == (0, ["ok"])
    assert (
        verdicts(check("--fail-on", "wrong, stale"))
        == verdicts(check("--fail-on", "none"))
        == (0, ["slower"])
    )
    assert check("--fail-on", "wrong", "--fail-on", "slower")[0] == 1
    assert [parse_threshold(each) for each in ("0.15", "15", "15 %", "0,15", "1.5%")] == [0.15] * 4 + [0.015]
    for option, value in [
        ("--fail-on", "slow"),
        *(("--threshold", each) for each in ("1.1", "0", "-5", "nan")),
    ]:
        done = command("check", option, value)
        assert (done.status, done.out) == (2, "")
        assert repr(value) in done.err


def test_a_record_with_no_calibration_is_corrected_by_torch(record, solvers, check, cache):
    cache_file.save(cache, TARGET, record.model_copy(update={"calibration": None}))
    solvers(slowdown=1.5)
    assert verdicts(check()) == (0, ["ok"])
    solvers(**now("right", 60))
    assert verdicts(check()) == (1, ["slower"])


def test_the_share_that_memory_takes_follows_the_memory(record):
    then = Calibration(rested=0.8, clock_mhz=2000, read_gb_s=1000, tflop_s=None)
    record = record.model_copy(update={"calibration": then, "bytes_moved": 30 * 10**6})
    assert expected_us(record, 2000, 1000) == 40
    assert (expected_us(record, 1000, 1000), expected_us(record, 2000, 500)) == (50, 70)


def test_a_forced_search_renews_a_time_that_has_drifted(record, solvers, command, check):
    solvers(("right", 50), slowdown=1.3)
    command("search", "--shape", "8x8x64", "--force")
    assert verdicts(check()) == (0, ["ok"])


def test_a_range_is_verified_at_every_m_and_its_gaps_are_named(solvers, command, check):
    solvers(("right", 50))
    command("search", "--shape", "1-8x8x64")
    assert verdicts(check("--shape", "1-8x8x64", "--shape", "6x8x64")) == (0, ["ok", "ok"])
    assert check("--shape", "4-12x8x64")[1][0]["detail"] == "no record for the Test CPU at M = 9-12"
    solvers(at={"6": {"50": ("drops_end_of_k", 50)}})
    status, (row,) = check("--shape", "1-12x8x64")
    assert (status, row["verdict"]) == (1, "wrong")
    assert row["detail"].startswith("5-8x8x64: ")
    assert row["detail"].endswith("at M = 6")
    assert verdicts(check("--shape", "1-12x8x64", "--fail-on", "uncovered")) == (1, ["uncovered"])


def test_only_a_batch_invariant_range_covers_a_problem_that_asks_for_one(solvers, command, check, tmp_path):
    (shapes := tmp_path / "shapes.csv").write_text("shape,batch_invariant\n1-8x8x64,yes")
    solvers(("right", 50))
    command("search", "--shape", "1-8x8x64")
    status, (row,) = check("--from", shapes)
    assert (status, row["detail"]) == (1, "no batch-invariant record for the Test CPU")
    command("search", "--shape", "1-4x8x64", "--batch-invariant")
    assert check("--from", shapes)[1][0]["detail"].endswith("at M = 5-8")
    command("search", "--from", shapes)
    assert verdicts(check("--from", shapes)) == (0, ["ok"])


def test_a_promise_of_torchs_bits_is_checked(solvers, tune, check):
    solvers(("as_torch", 50), torch="as_torch")
    tune(problem("8x8x64", dtype="fp32"), match_torch=True)
    assert verdicts(check()) == (0, ["ok"])
    solvers(torch="other_order")
    assert verdicts(check()) == (1, ["stale"])


def test_a_plan_that_kills_its_worker_is_wrong_and_the_rest_are_checked(record, solvers, tune):
    tune(problem("9x8x64"))
    solvers(**now("crashes", 50))
    done = python("-c", CLI_ON_CPU, "check", "--json")
    assert verdicts((done.returncode, json.loads(done.stdout))) == (1, ["wrong", "ok"])


def test_static_finds_edits_damage_gaps_and_stale_kernels(record, solvers, tune, check, command, cache):
    tune(problem("9x8x64", dtype="bf16"))
    solvers(**now("one_bit", 500))
    done = command("check", "--static")
    assert (done.status, "Speed was not measured" in done.out) == (0, True)
    assert verdicts(check("--static", "--dtype", "bf16")) == (0, ["ok"])
    assert verdicts(check("--static", "--shape", "8x8x64", "--shape", "9x8x64")) == (1, ["ok", "uncovered"])
    solvers(version="2")
    assert verdicts(check("--static", "--fail-on", "wrong")) == (0, ["stale", "stale"])
    solvers()
    path = cache / TARGET.file_name
    path.write_text(path.read_text().replace('"us": 50', '"us": 51', 1))
    assert verdicts(check("--static")) == (1, ["wrong", "ok"])
    assert verdicts(check("--static", "--shape", "8x8x64")) == (1, ["wrong"])
    assert (
        "is never read"
        in check("--static", "--cache", path.rename(cache / "mine.json").parent)[1][0]["detail"]
    )
    (cache / "mine.json").rename(path).write_text("<<<<<<< HEAD")
    assert verdicts(check("--static")) == (1, ["wrong"])


def test_a_detail_is_printed_below_its_row_or_once_if_many_rows_share_it(record, command):
    missing = [each for m in range(1, 5) for each in ("--shape", f"{m}x8x64")]
    detail = "no record for the Test CPU"
    assert f"uncovered\n    {detail}\n" in command("check", "--static", *missing[:2]).out
    text = command("check", "--static", *missing).out
    assert (text.count("uncovered [1]"), text.count(detail), f"[1] {detail}" in text) == (4, 1, True)


def test_other_json_beside_the_records_is_no_fault(record, check, cache):
    (cache / "shapes.json").write_text('[{"m": 8, "n": 8, "k": 64}]')
    (cache / "settings.json").write_text('{"format": 7}')
    for _ in range(2):
        result = check("--from", cache / "shapes.json", "--json-file", cache / "check.json")
        assert verdicts(result) == (0, ["ok"])


def test_static_takes_each_cards_latest_library(record, check, cache):
    other = record.model_copy(update={"problem": problem("9x8x64")})
    cache_file.save(cache, TARGET, other)
    cache_file.save(cache, TARGET.model_copy(update=NEWER), record)
    cache_file.save(cache, TARGET.model_copy(update={"card": "Big Card"}), other)
    assert [(row["card"], row["key"], row["verdict"]) for row in check("--static")[1]] == [
        ("Big Card", other.problem.key, "ok"),
        ("Test CPU", SMALL.key, "ok"),
        ("Test CPU", other.problem.key, "stale"),
    ]
    assert verdicts(check("--static", "--shape", "8x8x64")) == (0, ["ok"])
    assert verdicts(check("--static", "--shape", "8x8x64", "--card", "big card")) == (1, ["uncovered"])


def test_nothing_to_check_and_no_gpu_are_never_a_pass(command, solvers, tune, cache):
    done = command("check", "--static")
    assert (done.status, cache.exists(), "nothing to check" in done.err) == (2, False, True)
    solvers(("right", 50))
    tune(SMALL)
    done = cli("check", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout, "--static" in done.stderr) == (3, "", True)


def test_one_run_writes_every_format_and_text_stays_text(record, solvers, command, cache, tmp_path):
    (cache / "a|<b>\x01_1sm_cublaslt-1.json").write_text("")
    solvers(slowdown=1.5)
    paths = {name: tmp_path / "new" / name for name in ("json-file", "junit", "markdown")}
    options = [each for name, path in paths.items() for each in (f"--{name}", path)]
    done = command("check", "--shape", "8x8x64", "--shape", "7x8x64", "--fail-on", "wrong,slower", *options)
    row = next(line for line in done.out.splitlines() if line.startswith(SMALL.key))
    assert row.split()[4:9] == ["slower", "50.0", "75.0", "+50.0%", "150.0"]
    assert "FAILED: 1 wrong, 1 slower, 1 uncovered" in done.out
    assert [row["fails"] for row in json.loads(paths["json-file"].read_text())] == [True, True, False]
    (suite,) = ElementTree.parse(paths["junit"]).getroot()
    assert [suite.get(name) for name in ("tests", "failures", "skipped")] == ["3", "2", "1"]
    assert [case[0].get("type") for case in suite] == ["wrong", "slower", "uncovered"]
    assert r"| a\|\<b\> \_1sm_cublaslt-1.json | wrong |" in paths["markdown"].read_text()
    assert command("check", "--json-file", cache / TARGET.file_name).status == 2


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        ("--json-file link.csv", "also given to --from"),
        ("--junit new --markdown ./new", "two outputs"),
        ("--junit new --markdown shapes.csv/new", "is a file"),
    ],
)
def test_a_bad_output_is_refused_before_any_work(record, command, tmp_path, monkeypatch, outputs, cause):
    monkeypatch.chdir(tmp_path)
    (shapes := tmp_path / "shapes.csv").write_text("8x8x64")
    (tmp_path / "link.csv").symlink_to(shapes)
    done = command("check", "--from", shapes, *outputs.split())
    assert (done.status, done.out, cause in done.err) == (2, "", True)
    assert (shapes.read_text(), (tmp_path / "new").exists()) == ("8x8x64", False)


def test_two_outputs_may_share_a_device(record, command):
    assert command("check", "--static", "--junit", "/dev/null", "--markdown", "/dev/null").status == 0


def test_a_record_is_timed_as_it_was_made(record, solvers, check, cache):
    solvers(overlap={"50": 30})
    assert verdicts(check()) == (1, ["slower"])
    cache_file.save(cache, TARGET, record.model_copy(update={"after_kernel": False}))
    assert verdicts(check()) == (0, ["ok"])
