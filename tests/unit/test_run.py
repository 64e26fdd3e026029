"""`lt-tuner run`, on real processes. With no NVIDIA driver it notes the CPU's products."""

import os
import signal
import subprocess
import sys
import time
from textwrap import dedent

import pytest

from lt_tuner.problems import ProblemOptions
from lt_tuner.programs import routed_run
from lt_tuner.workloads import Workload
from tests.helpers import ROOT, cli

on_cpu = pytest.mark.skipif(routed_run.has_driver(), reason="here a run notes only a GPU's products")
PRODUCT = "import torch\ndef product(m): return torch.ones(m, 64) @ torch.ones(64, 24)\n"
WAITS = """
    import signal, sys, time
    seen = []
    signal.signal(signal.SIGINT, lambda *_: seen.append("int"))
    signal.signal(signal.SIGTERM, lambda *_: seen.append("term"))
    print("ready", flush=True)
    while not seen:
        time.sleep(0.01)
    time.sleep(1)
    print(*seen)
    sys.exit(7)
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def write(*parts):
        (file := tmp_path / "program.py").write_text("".join(map(dedent, parts)))
        return ["--misses", tmp_path / "misses.json", "--", sys.executable, file]

    return write


def saved(directory):
    entries = Workload(files=[directory / "misses.json"]).entries(ProblemOptions())
    return {each.problem.shape: each.count for each in entries}


def start(arguments, **keywords):
    """In a process group of its own, once the program has printed a line."""
    command = [sys.executable, "-m", "lt_tuner", "run", *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    heed_ctrl_c = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    run = subprocess.Popen(
        command, cwd=ROOT, text=True, start_new_session=True, **pipes, **heed_ctrl_c | keywords
    )
    assert run.stdout.readline() == "ready\n"
    return run


@on_cpu
def test_workers_keep_their_shapes_and_counts_however_they_start_and_end(program, tmp_path):
    workers = """
        import multiprocessing, os, signal
        def work(m, end):
            for _ in range(m):
                product(m)
            if end == "exit":
                os._exit(0)
            if end == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
        if __name__ == "__main__":
            product(2)
            for m, end in enumerate(["kill", "", "exit", "kill"], 3):
                method = "spawn" if m == 3 else "fork"
                worker = multiprocessing.get_context(method).Process(target=work, args=(m, end))
                worker.start()
                worker.join()
            print(product(2).sum().item())
    """
    result = cli("run", *program(PRODUCT, workers))
    assert (result.returncode, result.stdout) == (0, "3072.0\n"), result.stderr
    assert saved(tmp_path) == {f"{m}x24x64": m for m in range(2, 7)}
    assert "0 hits and 20 misses, in 5 processes" in result.stderr
    assert f"lt-tuner search --from {tmp_path / 'misses.json'}" in result.stderr


@on_cpu
def test_a_miss_is_on_disk_when_the_whole_run_is_killed(program, tmp_path):
    with start(program(PRODUCT, "product(3), product(5)\nprint('ready', flush=True)\ninput()")) as run:
        os.killpg(run.pid, signal.SIGKILL)
    assert saved(tmp_path) == {"3x24x64": 1, "5x24x64": 1}


@on_cpu
def test_a_program_that_uses_lt_tuner_itself_and_resets_its_stats(program, tmp_path):
    own = """
        import lt_tuner
        with lt_tuner.route_torch():
            import torch
            layer = torch.nn.Linear(64, 24).requires_grad_(False)
            for m in range(1, 41):
                layer(torch.ones(m, 64))
        print(lt_tuner.dispatcher.stats(reset=True)["misses"])
        layer(torch.ones(1000, 64))
    """
    result = cli("run", *program(own))
    assert result.stdout == "40\n", result.stderr
    assert saved(tmp_path) == {"1-40x24x64": 40, "1000x24x64": 1}


@on_cpu
@pytest.mark.parametrize(("ending", "status"), [("", 3), ("raise SystemExit(9)", 9)])
def test_tuning_with_no_gpu_loses_neither_the_misses_nor_a_failing_status(program, tmp_path, ending, status):
    result = cli("run", "--tune", *program(PRODUCT, "product(3)\n", ending))
    assert (result.returncode, saved(tmp_path)) == (status, {"3x24x64": 1})
    assert "no NVIDIA GPU" in result.stderr
    assert "Traceback" not in result.stderr


@on_cpu
def test_tune_searches_what_missed(command, solvers, program, cache):
    solvers(("right", 50))
    assert command("run", "--tune", *program(PRODUCT, "product(3)\n"))[0] == 0
    assert "matmul 3x24x64 fp32 nn" in next(cache.glob("*.json")).read_text()


def test_a_program_without_torch_runs_as_it_would_alone(program, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import builtins\nbuiltins.OWN = 'own'\n")
    plain = """
        import sitecustomize, sys
        print(OWN, sitecustomize.__file__, sys.argv[1:], sys.path)
        print([name for name in sys.modules if name.startswith(("torch", "lt_tuner"))])
        print("to stderr", file=sys.stderr)
        sys.exit(5)
    """
    _, _, _, *command = *program(plain), "--tune", "a b", "--"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), str(ROOT)])}
    alone = subprocess.run(command, capture_output=True, text=True, env=environment)
    for dashes in (["--"], []):
        result = cli("run", *dashes, *command, PYTHONPATH=environment["PYTHONPATH"])
        assert (result.returncode, result.stdout) == (5, alone.stdout)
        assert result.stderr.startswith("to stderr\nlt-tuner: no Python process used torch")
    assert alone.stdout.startswith("own")
    assert not list(tmp_path.glob("lt-tuner-*"))


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize(("number", "name"), [(signal.SIGINT, "int"), (signal.SIGTERM, "term")])
def test_a_signal_reaches_the_program_once(program, send, number, name):
    with start(program(WAITS)) as run:
        send(run.pid, number)
        out, errors = run.communicate(timeout=60)
    assert (run.returncode, out) == (7, f"{name}\n")
    assert errors.startswith("lt-tuner: ")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_dies_of_the_signal_that_the_program_died_of(program, number):
    with start(program("import time\nprint('ready', flush=True)\ntime.sleep(60)")) as run:
        os.killpg(run.pid, number)
        _, errors = run.communicate(timeout=60)
    assert (run.returncode, errors.count("Traceback")) == (-number, number == signal.SIGINT)


def test_standard_input_and_nohup_reach_the_program(program):
    echo = program("print('ready', flush=True)\nprint(input())")
    with start(echo, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)) as run:
        os.killpg(run.pid, signal.SIGHUP)
        time.sleep(0.3)
        assert run.communicate("typed\n", timeout=60)[0] == "typed\n"
    assert run.returncode == 0


@on_cpu
def test_an_engines_captured_misses_come_first_and_the_plugin_is_on(program, tmp_path):
    engine = """
        import os
        from lt_tuner.dispatcher.core import DISPATCHER
        product(2)
        for each in DISPATCHER.counts.untuned():
            DISPATCHER.counts.on_captured(each.problem)
        product(8192)
        print(os.environ["LT_TUNER_VLLM"])
    """
    result = cli("run", *program(PRODUCT, engine))
    assert result.stdout == "1\n"
    assert 0 < result.stderr.index(" 2x24x64") < result.stderr.index(" 8192x24x64")
    assert saved(tmp_path) == {"2x24x64": 1, "8192x24x64": 1}


@on_cpu
def test_torch_is_not_routed_where_vllm_promises_batch_invariance(program, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert "0 hits and 0 misses" in cli("run", *program(PRODUCT, "product(2)")).stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--", "no-such-program"], 127, "no program that can be run"),
        (["--budget", "1", "--", "true"], 2, "go with --tune"),
        (["--tune", "--total-budget", "0", "--", "true"], 2, "positive number of seconds"),
        (["--misses", "-", "--", "true"], 2, "ordinary file"),
        (["--", "true", "--enable-deterministic-inference"], 2, "the engine's own products"),
    ],
)
def test_bad_arguments_are_refused_before_the_program_starts(arguments, status, message):
    result = cli("run", *arguments)
    assert result.returncode == status
    assert message in result.stderr
