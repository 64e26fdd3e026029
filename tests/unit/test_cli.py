"""The command line, on a machine with no GPU."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import lt_tuner
from lt_tuner.cuda.library import cublaslt
from lt_tuner.problems.rules import RULES
from lt_tuner.store import cache_file
from tests.helpers import ROOT, cli, problem, python
from tests.unit.records import run

SAMPLE = ROOT / "tests/data/format-1.json"
WRONG, GEMV, FP8 = KEYS = list(json.loads(SAMPLE.read_text())["records"])
COMMANDS = ["bench", "run", "search", "shapes", "show", "report", "export", "check", "audit", "doctor"]


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("TERM", "dumb")
    for name in ("LT_TUNER_CUBLASLT", "FORCE_COLOR", "TTY_COMPATIBLE", "GITHUB_ACTIONS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def filled(cache):
    cache.mkdir()
    return Path(shutil.copy(SAMPLE, cache / cache_file.read(SAMPLE).target.file_name))


@pytest.fixture
def output(capsys):
    def of(*arguments):
        done = run(capsys, *arguments)
        assert (done.status, done.err) == (0, "")
        return done.out

    return of


@pytest.fixture
def shown(output):
    def keys(*arguments):
        return [each["key"] for each in json.loads(output("show", "--no-shipped", "--json", *arguments))]

    return keys


@pytest.mark.parametrize(
    "command",
    ["search --help", "show --json", "shapes --shape 1x1x1"],
)
def test_help_and_show_json_do_not_import_torch(command):
    done = python("-X", "importtime", "-m", "lt_tuner", *command.split())
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in imported
    assert "torch" not in imported


def test_the_first_help_describes_every_command_in_full(output, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert re.findall(r"^  (\w+)  +[A-Z].*\w\.$", output("--help"), re.MULTILINE) == COMMANDS
    assert output("--version") == f"lt-tuner {lt_tuner.__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_80_columns_and_shows_no_python_types(output, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    text = output(command, "-h")
    assert max(map(len, text.splitlines())) <= 80
    assert not re.findall(r"<(?:bool|str|int|float|list|path)|TEXT", text)


def test_help_groups_options_and_shows_switches_without_a_value(output):
    own, model = output("search", "--help").split("With --model:")
    assert re.search(r"--force  +Search again", own)
    assert re.search(r"--merged  +Merge", model)
    assert set(RULES) <= set(re.findall(r"\w+", model))


def test_show_prints_one_line_for_each_record_and_details_below_it(output, filled):
    text = output("show", "--no-shipped")
    assert f"{filled}\nExample GPU, 132 SMs, cuBLASLt 13.1.0" in text
    rows = {key: line for key in KEYS for line in text.splitlines() if key in line}
    assert list(rows) == KEYS
    assert "WRONG" in rows[WRONG]
    assert rows[FP8].split()[-5:] == ["12.5", "10.0", "1.25x", "algo", "66"]
    assert "--details" in text
    plan = "    plan: algo 66, tile 128x128, cluster 1x1, split-K 4"
    assert f"{rows[FP8]}\n{plan}\n" in output("show", "--no-shipped", "--details")


@pytest.mark.parametrize("command", ["show", "show --details", "check --static --fail-on none", "shapes"])
def test_tables_fit_100_columns_in_a_pipe_and_wrap_to_a_terminal_with_nothing_lost(
    output, monkeypatch, command
):
    shipped = ROOT / "cache"
    source = ["--from", next(shipped.glob("*.json"))] if command == "shapes" else ["--cache", shipped]
    piped = output(*command.split(), *source)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    on_terminal = output(*command.split(), *source)
    for text, columns in ((piped, 100), (on_terminal, 80)):
        rows = [line for line in text.splitlines() if line.lstrip().startswith((*RULES, "plan", "-"))]
        assert len(rows) > 80
        assert max(map(len, rows)) <= columns
    assert sorted(re.findall(r"[^\s-]+", piped)) == sorted(re.findall(r"[^\s-]+", on_terminal))


def test_show_json_gives_whole_records_with_the_users_first(output, filled):
    listed = json.loads(output("show", "--json"))
    file = cache_file.read(filled)
    assert listed[:3] == [
        {
            "key": key,
            "file": str(filled),
            "target": file.target.model_dump(),
            "record": file.record(key).model_dump(mode="json"),
        }
        for key in KEYS
    ]
    assert {Path(each["file"]).parent for each in listed[3:]} <= {ROOT / "cache"}


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ("--shape 16×256×11528 --shape 64,512,1024", [WRONG, FP8]),
        ("--dtype bfloat16 --epilogue relu+bias", [GEMV]),
        ("--op scaled_mm --fast-accum --batch 2", [FP8]),
        ("--shape 16x256x11528 --dtype bf16", []),
        ("--layout tt", [GEMV]),  # a single row is the same memory either way
    ],
)
def test_show_narrows_the_list(shown, filled, options, keys):
    assert shown(*options.split()) == keys


def test_show_takes_linear_and_files_as_search_does(shown, cache, filled, tmp_path):
    file = cache_file.read(filled)
    cache_file.save(cache, file.target, file.record(WRONG).model_copy(update={"problem": problem("2x2x2")}))
    assert shown("--op", "linear") == [WRONG, GEMV]
    (tmp_path / "shapes.csv").write_text("m,n,k,layout\n16,256,11528,nt\n2,2,2,tt\n")
    assert shown("--from", tmp_path / "shapes.csv") == [WRONG]


def test_show_finds_the_interval_that_serves_an_m(shown, cache, filled):
    file = cache_file.read(filled)
    interval = problem("17-32x8x8")
    cache_file.save(cache, file.target, file.record(WRONG).model_copy(update={"problem": interval}))
    assert shown("--shape", "20x8x8") == [interval.key]
    assert shown("--shape", "1-16x8x8") == []


def test_shapes_prints_a_table_or_json_that_every_command_reads_back(output, shown, tmp_path):
    table, saved = tmp_path / "shapes.csv", tmp_path / "shapes.json"
    table.write_text("m,n,k,count\n1,64,64,2\n1-512,4096,4096,1\n1,64,64,3\n")
    rows = [line.split() for line in output("shapes", table, "--dtype", "bf16").splitlines()[2:]]
    assert [(row[1], row[4]) for row in rows] == [("1-512x4096x4096", "1"), ("1x64x64", "5")]
    saved.write_text(output("shapes", table, "--json"))
    wanted = {"op": "matmul", "m": 1, "n": 64, "k": 64, "dtype": "fp16", "layout": "nn", "count": 5}
    assert wanted.items() <= json.loads(saved.read_text())[1].items()
    assert output("shapes", "--from", saved, "--json") == saved.read_text()
    assert shown("--from", saved) == []


def test_show_on_an_empty_cache_says_so_and_creates_nothing(output, shown, cache):
    assert f"No matching records in {cache}" in output("show", "--no-shipped")
    assert shown() == []
    assert not cache.exists()


def test_show_warns_of_a_damaged_file_and_lists_the_rest(cache, filled, tmp_path, capsys, monkeypatch):
    (cache / "cut.json").write_text('{"format": 1')
    monkeypatch.setenv("LT_TUNER_CACHE", str(tmp_path / "other"))
    done = run(capsys, "show", "--no-shipped", "--json", "--cache", cache)
    assert done.status == 0
    assert [each["key"] for each in json.loads(done.out)] == KEYS
    assert done.err.startswith(f"warning: {cache / 'cut.json'} is cut short")


def test_doctor_says_what_is_in_use(output, cache, filled):
    (cache / "empty.json").touch()
    lines = dict(line.split(maxsplit=1) for line in output("doctor").splitlines())
    assert lines["torch"].startswith(torch.__version__)
    assert "libcublasLt" in lines["cuBLASLt"]
    assert lines["GPU"].startswith("no NVIDIA GPU")
    assert (
        lines["cache"]
        == f"{cache}: 3 records, of which this installation can use {3 * (cublaslt().version // 100 == 1301)}"
    )
    assert lines["NVRTC"].endswith(os.environ["LT_TUNER_KERNEL_CACHE"])
    assert lines["shipped"].startswith(f"{ROOT / 'cache'}: ")
    assert lines["warning"] == f"{cache / 'empty.json'} is empty"


def test_doctor_json_reports_every_fault_at_once(cache):
    cache.touch()
    facts = json.loads(cli("doctor", "--json", LT_TUNER_CUBLASLT=str(cache / "absent.so")).stdout)
    assert facts["lt_tuner"] == lt_tuner.__version__
    assert "is not a usable libcublasLt" in facts["cublaslt"]["error"]
    assert "no NVIDIA GPU" in facts["gpu"]["error"]
    assert facts["cache"] == {"path": str(cache), "records": 0, "usable": 0}
    assert facts["warnings"] == [f"{cache} is not a directory, so it can hold no records"]


def test_search_with_no_gpu_says_so_in_two_lines_and_exits_3(cache):
    done = cli("search", "--shape", "4096x5120x4096")
    assert (done.returncode, done.stdout) == (3, "")
    cause, hint = done.stderr.splitlines()
    assert "no NVIDIA GPU" in cause
    assert "lt-tuner show" in hint
    assert not cache.exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("search", "nothing to tune"),
        ("search --shape 4x4", "needs three"),
        ("search --shape 4x4x4 --dtype fp17", "unknown dtype 'fp17'"),
        ("search --shape 4x4x4 --budget nan", "positive number of seconds"),
        ("search --shape 4x4x4 --budget soon", "--budget"),
        ("search --shape 4x4x4 --device cpu", "must be a GPU"),
        ("search --from absent.csv", "cannot read absent.csv"),
        ("show --shape 0x4x4", "positive whole number"),
        ("show --layout zz", "unknown layout"),
        ("show --cache absent", "not a directory"),
        ("search --shape 8-1x4x4", "must rise"),
        ("search --shape 4x4x4 --total-budget 0", "total budget must be"),
        ("search --shape 4x4x4 --tokens 8", "go with a model"),
        ("search --shape 1-4x4x4 --batch-invariant --match-torch", "no plan can both"),
        ("shapes", "nothing to read"),
        ("shapes --model absent --tokens few", "count of tokens"),
        ("tune", "No such command"),
    ],
)
def test_bad_input_exits_2_with_its_cause(capsys, monkeypatch, tmp_path, command, message):
    monkeypatch.chdir(tmp_path)
    done = run(capsys, *command.split())
    assert (done.status, done.out) == (2, "")
    assert message in done.err
