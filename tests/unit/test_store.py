"""Cache files: many writers, damage, edits, other targets, and the order of look-up."""

import json
import os
import signal
import subprocess
import sys
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import reduce
from itertools import count
from operator import getitem
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lt_tuner import CacheError, LtTunerWarning, files
from lt_tuner.ops.call import Miss
from lt_tuner.store import cache_file, locations
from lt_tuner.store.catalog import Catalog, list_records
from lt_tuner.store.record import Target
from tests.helpers import ROOT, exact_linear, integers, problem, python
from tests.unit.cpu_solvers import TARGET, CpuSolver

# Its figures are invented. Never regenerate it: it stands for the files that users already have.
FORMAT_1 = ROOT / "tests/data/format-1.json"
FORMAT_1_KEYS = [
    "matmul 16x256x11528 fp16 nt",
    "matmul 1x4096x4096 bf16 nt out=fp32 bias_relu",
    "scaled_matmul 64x512x1024 fp8_e5m2 nt b=fp8_e4m3 out=bf16 batch=2 scale=tensor fast_accum",
]
LINEAR = problem("8x24x64", dtype="bf16", layout="nt")
OTHER = problem("4x4x4")

# Prints each key once it is saved. At its `last` record the kernel stops the file from growing part-way.
WRITER = """
import resource, signal, sys
from dataclasses import replace
from pathlib import Path
from lt_tuner.store import cache_file

sample, directory, m, last, on_limit = sys.argv[1:]
file = cache_file.read(Path(sample))
record = file.record(min(file.entries))
for n in range(1, 21):
    if n == int(last):
        signal.signal(signal.SIGXFSZ, getattr(signal, on_limit))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
    problem = replace(record.problem, m=int(m), n=n)
    cache_file.save(Path(directory), file.target, record.model_copy(update={"problem": problem}))
    print(problem.key, flush=True)
"""

DAMAGE = {
    "is empty": lambda good: b"",
    "is cut short": lambda good: good[: len(good) // 2],
    "is not UTF-8": lambda good: good.replace(b"Test", b"T\xe9st"),
    "is not JSON": lambda good: b"[" * 100_000,
    "is not an lt-tuner cache file": lambda good: b"[1, 2]",
    "has a malformed target": lambda good: good.replace(b'"sm_count"', b'"sms"'),
}
NOT_OURS = {
    "has format 2.*upgrade": lambda good: good.replace(b'"format": 1', b'"format": 2'),
    "holds records for Other CPU": lambda good: good.replace(b"Test CPU", b"Other CPU"),
}


def record_for(problem, does="right"):
    update = {"problem": problem, "solver": CpuSolver.name, "solver_version": "1"}
    sample = cache_file.read(FORMAT_1).record(FORMAT_1_KEYS[2])
    return sample.model_copy(update={**update, "config": {"does": does, "us": 1}})


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix != ".lock"}


def edit(path, change):
    document = json.loads(path.read_text())
    change(document["records"])
    path.write_text(json.dumps(document))


def replay(dispatcher):
    """The count of wrong outputs, the calls' outcome and the warnings, over two loads of the cache."""
    x, weight = integers(8, 64, dtype=torch.bfloat16), integers(24, 64, dtype=torch.bfloat16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            dispatcher.reload()
            wrong = int((dispatcher.linear(x, weight) != exact_linear(x, weight)).sum())
    stats = dispatcher.stats(reset=True)
    (outcome,) = stats["reasons"] or ["hit"]
    return wrong, outcome, [str(each.message) for each in caught if each.category is LtTunerWarning]


@pytest.fixture
def stored(cache):
    """A file whose plan gets one output wrong, so that a replay shows."""
    return cache_file.save(cache, TARGET, record_for(LINEAR, "one_bit"))


@contextmanager
def read_only(directory):
    """Root ignores permissions, so it becomes an ordinary user for a while."""
    user = os.geteuid()
    for path in (*directory.iterdir(), directory):
        path.chmod(0o555)
    try:
        os.seteuid(user or 65534)
    except OSError:
        pytest.skip("this root cannot become an ordinary user")
    try:
        yield
    finally:
        os.seteuid(user)
        directory.chmod(0o755)


def test_a_format_1_file_opens_whole():
    file = cache_file.read(FORMAT_1, Target(card="Example GPU", sm_count=132, cublaslt=130100))
    assert file.target.file_name == "example-gpu_132sm_cublaslt-130100.json"
    assert list(file.entries) == FORMAT_1_KEYS

    def within(old, new):
        """Later versions may add fields."""
        return all(within(old[name], new[name]) for name in old) if isinstance(old, dict) else old == new

    for key, entry in json.loads(FORMAT_1.read_text())["records"].items():
        assert within(entry, file.record(key).model_dump(mode="json"))


def test_eight_writers_lose_no_finished_record_when_one_is_killed_mid_write(cache):
    writers = [
        subprocess.Popen(
            [sys.executable, "-c", WRITER, FORMAT_1, cache, str(m), "10" if m == 1 else "0", "SIG_DFL"],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            text=True,
        )
        for m in range(1, 9)
    ]
    finished = [key for writer in writers for key in writer.communicate()[0].splitlines()]
    assert [writer.returncode for writer in writers] == [-signal.SIGXFSZ] + [0] * 7
    assert len(finished) == 7 * 20 + 9
    assert [each.record.problem.key for each in list_records(cache, pytest.fail)] == sorted(finished)


@pytest.mark.parametrize("on_limit", ["SIG_DFL", "SIG_IGN"], ids=["killed", "disk full"])
def test_a_write_that_stops_half_way_leaves_the_old_file_and_no_obstacle(cache, on_limit):
    target = cache_file.read(FORMAT_1).target
    path = cache_file.save(cache, target, record_for(LINEAR))
    before = path.read_bytes()
    done = python("-c", WRITER, FORMAT_1, cache, 1, 1, on_limit)
    if on_limit == "SIG_DFL":
        assert path.with_suffix(".tmp").stat().st_size == 500
    else:
        assert "CacheError: cannot write to the cache" in done.stderr
    assert path.read_bytes() == before
    cache_file.save(cache, target, record_for(OTHER))
    assert list(contents(cache)) == [path.name]
    assert set(cache_file.read(path).entries) == {LINEAR.key, OTHER.key}


@pytest.mark.parametrize("fault", DAMAGE | NOT_OURS)
def test_on_an_unusable_file_the_dispatcher_warns_once_and_falls_back(cpu_dispatcher, cache, stored, fault):
    assert replay(cpu_dispatcher) == (1, "hit", [])
    stored.write_bytes((DAMAGE | NOT_OURS)[fault](stored.read_bytes()))
    before = contents(cache)
    with pytest.raises(CacheError, match=fault) as caught:
        cache_file.read(stored, TARGET)
    wrong, outcome, (warning,) = replay(cpu_dispatcher)
    assert (wrong, outcome) == (0, Miss.NO_RECORD)
    assert str(caught.value) in warning
    assert str(stored) in warning
    assert contents(cache) == before


@pytest.mark.parametrize("fault", DAMAGE)
def test_a_write_sets_each_damaged_file_aside(cache, stored, fault):
    damaged = DAMAGE[fault](stored.read_bytes())
    for number in (1, 2):
        stored.write_bytes(damaged)
        cache_file.check_writable(cache, TARGET)
        with pytest.warns(LtTunerWarning, match=f"{fault}.*kept as .*damaged-{number}"):
            cache_file.save(cache, TARGET, record_for(OTHER))
    assert [path.read_bytes() for path in cache.glob("*.damaged-*")] == [damaged, damaged]
    assert [each.record.problem for each in list_records(cache, pytest.fail)] == [OTHER]


@pytest.mark.parametrize("fault", NOT_OURS)
def test_a_write_refuses_a_sound_file_that_is_not_its_own(cache, stored, fault):
    stored.write_bytes(NOT_OURS[fault](stored.read_bytes()))
    before = contents(cache)
    with pytest.raises(CacheError, match=fault):
        cache_file.check_writable(cache, TARGET)
    with pytest.raises(CacheError, match=fault):
        cache_file.save(cache, TARGET, record_for(OTHER))
    assert contents(cache) == before


def test_a_read_only_directory_is_read_and_a_write_to_it_is_refused(cache, stored, monkeypatch):
    before, record = contents(cache), record_for(OTHER)
    monkeypatch.chdir(cache)  # the folders above it are closed to other users
    with read_only(cache):
        assert Catalog([Path()], TARGET, pytest.fail).holds(LINEAR)
        with pytest.raises(CacheError, match=r"cannot write to the cache.*Permission denied"):
            cache_file.check_writable(Path(), TARGET)
        with pytest.raises(CacheError, match=r"cannot write to the cache.*Permission denied"):
            cache_file.save(Path(), TARGET, record)
    assert contents(cache) == before


def test_the_dispatcher_writes_nothing(cpu_dispatcher, cache, stored):
    stored.with_suffix(".lock").unlink(missing_ok=True)
    os.utime(cache, ns=(0, 0))
    assert replay(cpu_dispatcher) == (1, "hit", [])
    assert cache.stat().st_mtime_ns == 0


def test_a_file_in_place_of_the_directory_warns_once_and_is_kept(cpu_dispatcher, cache):
    cache.write_text("mine")
    wrong, outcome, (warning,) = replay(cpu_dispatcher)
    assert (wrong, outcome) == (0, Miss.NO_RECORD)
    assert "cannot be read" in warning
    with pytest.raises(CacheError, match="it is not a directory"):
        cache_file.save(cache, TARGET, record_for(LINEAR))
    assert cache.read_text() == "mine"


def test_a_file_over_the_limit_is_neither_read_nor_replaced(cache, stored):
    os.truncate(stored, cache_file.MAX_FILE_BYTES + 1)
    with pytest.raises(CacheError, match="larger than the limit of 256 MiB"):
        cache_file.save(cache, TARGET, record_for(OTHER))
    assert stored.stat().st_size == cache_file.MAX_FILE_BYTES + 1


@pytest.mark.parametrize("change", [{"card": "Test CPU 2"}, {"sm_count": 2}], ids=str)
def test_another_targets_records_are_never_replayed_nor_deleted(cpu_dispatcher, cache, change):
    theirs = cache_file.save(cache, TARGET.model_copy(update=change), record_for(LINEAR, "one_bit"))
    before = theirs.read_bytes()
    assert replay(cpu_dispatcher) == (0, Miss.NO_RECORD, [])
    ours = cache_file.save(cache, TARGET, record_for(LINEAR))
    assert theirs.read_bytes() == before

    edit(ours, lambda records: records.update(json.loads(before)["records"]))
    assert replay(cpu_dispatcher)[:2] == (0, Miss.REFUSED)


@pytest.mark.parametrize(
    "change",
    [
        lambda entry: entry["config"].update(does="unwritten"),
        lambda entry: entry["config"].update(us="1; }"),
        lambda entry: entry["problem"].update(k=128),
        lambda entry: entry["torch"].update(verdict="less_precise"),
        lambda entry: entry.update(solver="torch"),
        lambda entry: entry.update(solver_version="2"),
        lambda entry: entry.update(time_us="fast"),
        lambda entry: entry.pop("checksum"),
        lambda entry: entry.clear(),
    ],
    ids=["config", "text", "problem", "verdict", "solver", "version", "time", "no checksum", "emptied"],
)
def test_an_edited_record_is_refused_and_spoils_no_other(cpu_dispatcher, cache, stored, change):
    edit(stored, lambda records: change(records[LINEAR.key]))
    edited = cache_file.read(stored).entries[LINEAR.key]
    cache_file.save(cache, TARGET, record_for(OTHER))
    wrong, outcome, (warning,) = replay(cpu_dispatcher)
    assert (wrong, outcome) == (0, Miss.REFUSED)
    assert f"record '{LINEAR.key}'" in warning
    file = cache_file.read(stored)
    assert file.record(OTHER.key).problem == OTHER
    assert file.entries[LINEAR.key] == edited


def test_a_record_copied_to_another_shape_is_refused(cpu_dispatcher, cache):
    path = cache_file.save(cache, TARGET, record_for(OTHER, "one_bit"))
    edit(path, lambda records: records.update({LINEAR.key: records[OTHER.key]}))
    assert replay(cpu_dispatcher)[:2] == (0, Miss.REFUSED)


def test_an_edit_to_any_of_an_algorithms_bytes_is_refused():
    file, key = cache_file.read(FORMAT_1), FORMAT_1_KEYS[0]
    config = file.entries[key]["config"]
    original = bytes.fromhex(config["bytes"])
    for position in range(64):
        config["bytes"] = bytes(byte ^ (at == position) for at, byte in enumerate(original)).hex()
        with pytest.raises(CacheError, match="changed after it was verified"):
            file.record(key)


def test_a_config_that_the_solver_refuses_falls_back_despite_its_checksum(cpu_dispatcher, cache):
    cache_file.save(cache, TARGET, record_for(LINEAR, "nonsense"))
    wrong, outcome, (warning,) = replay(cpu_dispatcher)
    assert (wrong, outcome) == (0, Miss.REFUSED)
    assert "cannot be replayed: no such behaviour" in warning


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_still_replays(cpu_dispatcher, stored, encoding):
    stored.write_text(stored.read_text(), encoding=encoding, newline="\r\n")
    assert replay(cpu_dispatcher) == (1, "hit", [])


def test_each_option_gives_the_same_shape_its_own_record(cache):
    variants = [
        *({"dtype": dtype} for dtype in ("fp16", "bf16", "fp32", "tf32", "int8", "e4m3", "e5m2", "fp4")),
        *({"layout": layout} for layout in ("nt", "tn", "tt")),
        *({"epilogue": epilogue} for epilogue in ("bias", "relu", "gelu", "bias_relu", "bias_gelu")),
        *({"scale_mode": mode} for mode in ("row", "1x128", "128x128", "mxfp8")),
        {"dtype": "e4m3", "fast_accum": True},
        {"dtype": "e4m3", "dtype_b": "e5m2"},
        {"out_dtype": "fp32"},
        {"batch": 2},
    ]
    problems = [problem("128x128x128", **options) for options in variants]
    for number, each in enumerate(problems):
        cache_file.save(cache, TARGET, record_for(each, str(number)))
    catalog = Catalog([cache], TARGET, pytest.fail)
    for number, each in enumerate(problems):
        (record,) = catalog.records(each.key)
        assert (record.problem, record.config["does"]) == (each, str(number))


def test_files_are_sorted_and_their_bytes_do_not_depend_on_history(tmp_path):
    records = [record_for(problem((m, 8, 8))) for m in (30, 4, 100)]
    for record in records:
        one = cache_file.save(tmp_path / "one", TARGET, record)
    for record in [record_for(records[0].problem, "one_bit"), *reversed(records), records[1]]:
        other = cache_file.save(tmp_path / "other", TARGET, record)
    assert one.read_bytes() == other.read_bytes()
    assert one.read_bytes().endswith(b"\n}\n")
    orders = []
    json.loads(one.read_text(), object_pairs_hook=lambda pairs: orders.append([name for name, _ in pairs]))
    assert orders == list(map(sorted, orders))


def test_a_write_keeps_the_files_permissions(cache, stored):
    stored.chmod(0o664)
    cache_file.save(cache, TARGET, record_for(OTHER))
    assert stored.stat().st_mode & 0o777 == 0o664


def test_a_writer_waits_as_long_as_others_make_progress(cache, stored, monkeypatch):
    monkeypatch.setattr(cache_file, "_LOCK_TIMEOUT_S", 0)
    with ExitStack() as holder:
        holder.enter_context(files.locked(stored, 0))
        with pytest.raises(CacheError, match="has held the lock"):
            cache_file.save(cache, TARGET, record_for(OTHER))
        turns = iter(range(20))

        def another_writers_turn(seconds):
            os.utime(stored, ns=(0, turn := next(turns)))
            if turn == 19:
                holder.close()

        monkeypatch.setattr(cache_file, "_LOCK_TIMEOUT_S", 5)
        monkeypatch.setattr(
            files, "time", SimpleNamespace(sleep=another_writers_turn, monotonic=count().__next__)
        )
        cache_file.save(cache, TARGET, record_for(OTHER))
    assert OTHER.key in cache_file.read(stored).entries


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")
@pytest.mark.parametrize("lock_mode", [None, 0o644], ids=["new lock", "an older release's lock"])
def test_a_second_user_writes_to_a_shared_directory(cache, stored, monkeypatch, lock_mode):
    record = record_for(OTHER)
    monkeypatch.chdir(cache)
    stored.with_suffix(".tmp").write_text("what a killed writer left")
    if lock_mode:
        stored.with_suffix(".lock").chmod(lock_mode)
    for mode in (0o1777, 0o777):
        cache.chmod(mode)
        os.seteuid(65534)
        try:
            with pytest.raises(CacheError, match="sticky bit") if mode > 0o777 else nullcontext():
                cache_file.check_writable(Path(), TARGET)
                cache_file.save(Path(), TARGET, record)
        finally:
            os.seteuid(0)
    assert set(cache_file.read(stored).entries) == {LINEAR.key, OTHER.key}


def test_a_save_writes_through_a_symbolic_link(stored, tmp_path):
    (link := tmp_path / stored.name).symlink_to(stored)
    cache_file.save(tmp_path, TARGET, record_for(OTHER))
    assert link.is_symlink()
    assert set(cache_file.read(stored).entries) == {LINEAR.key, OTHER.key}


def texts_in(value, path=()):
    """The path to each string in a JSON value, and to each key, which ends in None."""
    if isinstance(value, str):
        yield path
    for name, each in (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    ):
        yield from texts_in(each, (*path, name))
        if path[-1:] in [("records",), ("rejected",), ("solvers",), ("config",)]:
            yield (*path, name, None)


@pytest.mark.parametrize("text", ["\x1b[2J\x07\x9b\r", "\ud800"], ids=["control", "surrogate"])
def test_no_text_in_a_file_acts_on_the_terminal(cpu_dispatcher, command, cache, stored, text):
    good = stored.read_text()
    for *path, last in texts_in(json.loads(good)):
        document = json.loads(good)
        if last is None:
            owner = reduce(getitem, path[:-1], document)
            owner[path[-1] + text] = owner.pop(path[-1])
        else:
            reduce(getitem, path, document)[last] += text
        stored.write_text(json.dumps(document))
        said = replay(cpu_dispatcher)[2]
        for arguments in ("show --no-shipped", "check --static", "export --format md", "export"):
            said += command(*arguments.split())[1:]
        assert all(line.isprintable() for each in said for line in each.replace("\r\n", "\n").split("\n")), (
            path
        )


def test_shipped_records_come_after_the_users(cpu_dispatcher, cache, tmp_path, monkeypatch):
    shipped = tmp_path / "shipped"
    monkeypatch.setattr(locations, "shipped_cache", lambda: shipped)
    cache_file.save(shipped, TARGET, record_for(LINEAR, "one_bit"))
    assert replay(cpu_dispatcher) == (1, "hit", [])
    own = cache_file.save(cache, TARGET, record_for(LINEAR))
    assert replay(cpu_dispatcher) == (0, "hit", [])
    edit(own, lambda records: records[LINEAR.key].pop("checksum"))
    assert replay(cpu_dispatcher)[:2] == (1, "hit")


def test_the_cache_is_the_argument_then_the_variable_then_the_users_directory(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert locations.user_cache("~/given") == tmp_path / "given"
    assert locations.lookup_order() == [cache, ROOT / "cache"]
    monkeypatch.delenv(locations.CACHE_VARIABLE)
    assert locations.user_cache().name == "lt-tuner"
    assert locations.user_cache().is_relative_to(tmp_path)


def test_every_shipped_file_is_sound_and_named_for_its_target():
    listed = list(list_records(locations.shipped_cache(), lambda error: pytest.fail(str(error))))
    assert [each.path.name for each in listed] == [each.target.file_name for each in listed]
