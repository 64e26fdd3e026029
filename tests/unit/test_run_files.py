"""`lt-tuner run` loses no file of the user's, and its own troubles change nothing for the program."""

import json
import os
import resource
import socket
import subprocess
import sys

import pytest

from lt_tuner.problems.workload_entry import WorkloadEntry
from lt_tuner.programs.collector import Collector
from lt_tuner.programs.journal import Journal
from lt_tuner.programs.misses_file import MissesFile
from tests.helpers import ROOT, cli, problem
from tests.unit.records import record, run, store
from tests.unit.test_run import PRODUCT, on_cpu, saved

MISS = problem("3x24x64")
LINE = json.dumps(WorkloadEntry(MISS).as_json())
# Reports one miss as a routed process would, without the wait for torch.
REPORTS = f"""
import json, os, sys
from lt_tuner.problems import Problem
from lt_tuner.programs.journal import Address, Journal
journal = Journal(Address(*json.loads(os.environ["LT_TUNER_RUN"])["address"]), print)
journal.cell("no record", False, Problem(**{vars(MISS)})).value += 2
print("out")
"""


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.mark.parametrize(
    "content",
    [
        "print(1)\n",
        "[1, 2]",
        "{}",
        "\0\xff",
        "[" * 10**5,
        '[{"op": "matmul", "m": 1, "n": 2, "k": 3, "count": 4}]',
        '{"op": "add", "path": "/a"}\n{"op": "remove", "path": "/b"}\n',
        json.dumps([WorkloadEntry(MISS, gpu_us=3.0).as_json()]),
        f"{LINE}\nmy notes\n",
    ],
    ids=lambda content: ascii(content[:12]),
)
def test_any_other_file_is_refused_before_the_program_starts(tmp_path, capsys, content):
    (file := tmp_path / "mine").write_text(content)
    (link := tmp_path / "link").symlink_to(file)
    done = run(capsys, "run", "--misses", link, "--", "touch", tmp_path / "started")
    assert (done.status, "not a list of misses" in done.err) == (2, True)
    assert (file.read_text(), (tmp_path / "started").exists()) == (content, False)


@pytest.mark.parametrize(
    "content",
    ["", "[\n\n]\n", f"\ufeff[\r\n{LINE}\r\n]", f"{LINE}\n{LINE}\n{LINE[:50]}", f"[\n{LINE},\n{LINE[:50]}"],
    ids=["empty", "none", "saved on Windows", "of a killed run", "cut short"],
)
def test_earlier_misses_are_replaced(tmp_path, content):
    (file := tmp_path / "misses.json").write_text(content)
    assert MissesFile(file).save([WorkloadEntry(MISS, 5)]) == (file, [])
    assert saved(tmp_path) == {"3x24x64": 5}


def test_the_programs_own_output_is_no_place_for_misses(tmp_path):
    command = [sys.executable, "-m", "lt_tuner", "run", "--misses", file := tmp_path / "log", "--", "true"]
    with file.open("w") as log:
        assert subprocess.run(command, cwd=ROOT, stderr=log, timeout=180).returncode == 2
    assert "it is also the program's input or output" in file.read_text()


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_file_that_the_program_has_written_meanwhile_is_kept(tmp_path, earlier):
    misses = MissesFile(file := tmp_path / "misses.json")
    for _ in range(earlier):
        misses.add(MISS)
    file.write_text("results")
    misses.add(MISS)
    elsewhere, (trouble,) = misses.save([WorkloadEntry(MISS)])
    assert (file.read_text(), "not a list of misses" in trouble) == ("results", True)
    assert (LINE in elsewhere.read_text(), elsewhere.stat().st_mode & 0o777) == (True, 0o600)


def test_a_removed_temporary_file_is_made_again_and_is_private(tmp_path):
    misses = MissesFile(None)
    misses.add(MISS)
    next(tmp_path.glob("lt-tuner-*")).unlink()
    file, troubles = misses.save([WorkloadEntry(MISS)])
    assert (LINE in file.read_text(), file.stat().st_mode & 0o777, troubles) == (True, 0o600, [])


def limit_files(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(
    ("trouble", "named", "is_saved"),
    [
        (lambda: os.close(2), True, True),
        (lambda: os.dup2(os.open("/dev/full", os.O_WRONLY), 2), True, True),
        (limit_files(100), True, False),
        (limit_files(0), False, False),
    ],
    ids=["closed stderr", "full stderr", "full disk", "no temporary directory"],
)
def test_the_runs_own_troubles_change_neither_status_nor_output(tmp_path, trouble, named, is_saved):
    options = ["--misses", tmp_path / "misses.json"] * named
    command = [sys.executable, "-B", "-m", "lt_tuner", "run", *options, "--", sys.executable, "-Bc", REPORTS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, preexec_fn=trouble, timeout=180)
    assert (done.returncode, done.stdout) == (0, "out\n"), done.stderr
    if is_saved:
        assert saved(tmp_path) == {"3x24x64": 2}
    else:
        assert "the misses cannot be saved" in done.stderr
        assert not any(each.stat().st_size for each in tmp_path.iterdir())


@on_cpu
def test_misses_are_saved_whatever_the_program_does_to_its_surroundings(tmp_path):
    (folder := tmp_path / "temporary").mkdir()
    program = f"""{PRODUCT}
import os, resource, shutil, sys
shutil.rmtree({str(folder)!r})
os.chdir("/")
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
if os.geteuid() == 0:
    os.setgid(65534), os.setuid(65534)
product(3)
os.closerange(2, 1024)
if not os.fork():
    product(4), product(4)
    os._exit(0)
os.wait()
print(product(5)[0, 0].item())
sys.exit(7)
"""
    done = cli(
        "run", "--misses", folder / "misses.json", "--", sys.executable, "-c", program, TMPDIR=str(folder)
    )
    assert (done.returncode, done.stdout) == (7, "64.0\n"), done.stderr
    assert saved(folder) == {"3x24x64": 1, "4x24x64": 2, "5x24x64": 1}


def test_only_a_process_with_the_secret_is_heard_and_a_silent_one_holds_nobody_up():
    complaints = []
    with (
        Collector(lambda problem: None) as collector,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as idle,
    ):
        idle.connect(collector.server_address)
        for wrong in ({"greeting": "wrong"}, {"answer": "wrong"}):
            Journal(collector.address._replace(**wrong), complaints.append).cell(None, False, None).value += 1
        journal = Journal(collector.address, pytest.fail)
        journal.cell(None, False, None).value += 10
        assert (collector.totals().hits, len(complaints)) == (10, 2)
    assert journal.cell("no record", False, MISS).value == 0  # a daemon goes on after the run, in silence


@pytest.mark.parametrize("command", ["report -o", "export -o", "check --static --json-file"])
@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("", "config.json"),
        ("", "model.safetensors"),
        ("config.json", "hf_quant_config.json"),
        ("a.gguf", "a.gguf"),
    ],
)
def test_no_command_writes_over_the_model_that_it_reads(tmp_path, cache, capsys, command, model, name):
    store(cache, record("8x8x8"))
    for each in {name, "config.json"}:
        (tmp_path / each).write_text("{}")
    done = run(capsys, *command.split(), tmp_path / name, "--model", tmp_path / model)
    assert (done.status, "a part of --model" in done.err, (tmp_path / name).read_text()) == (2, True, "{}")
