"""`lt-tuner report`, and the README's chart."""

import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from benchmarks.plot import write_gains
from lt_tuner.store import cache_file
from lt_tuner.store.record import IntervalEvidence, Reason, Rival
from tests.helpers import problem, python
from tests.unit.records import A100, H200, UNAVAILABLE, WRONG, effort, rates, record, run, store


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self._pieces = [], [], []
        self.feed(html)
        self.text = " ".join("".join(self._pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes
        self._pieces.append(" " * (tag != "b"))

    def handle_data(self, data):
        if self.lasttag not in ("style", "script"):
            self._pieces.append(data)


@pytest.fixture
def report(capsys, tmp_path):
    def write(*arguments):
        done = run(capsys, "report", "-o", tmp_path / "page.html", *arguments)
        assert done.status == 0, done.err
        write.err = done.err
        return Page((tmp_path / "page.html").read_text(encoding="utf-8"))

    return write


def test_stored_calls_weight_each_saving_but_make_no_total(cache, report):
    store(cache, record("8x64x64", 10, 20, calls=3), record("8x128x64", 10, 80, calls=0.5))
    text = report().text
    assert "Typical gain 2.00× over torch, the median of 2 problems" in text
    assert ("2.00× 30.0 µs" in text, "8.00× 35.0 µs" in text, "GPU time saved" in text) == (True, True, False)
    assert "Call counts are those that the search stored" in text


@pytest.mark.parametrize(
    ("rows", "headline"),
    [
        ("shape,count\n1x64x64,1\n2x64x64,99", "Gain on this workload 1.09×"),  # 1,090 over 1,000 µs
        ("shape,count\n1x64x64,1\n3x64x64,8", "Gain on this workload 2.00×"),  # torch is wrong on the second
        ("shape,gpu_us\n1x64x64,100\n4x64x64,100", "Gain on this workload 1.82×"),  # the second is untuned
        ("shape,count\n3x64x64,8", "Gain over torch no baseline"),
        ("1x64x64\n2x64x64", "Typical gain 1.00×"),  # a list of shapes has no counts
    ],
)
def test_a_workloads_gain_is_that_of_its_total_time(cache, report, tmp_path, rows, headline):
    store(cache, record("1x64x64", 10, 100), record("2x64x64", 10, 10), record("3x64x64", 10, torch=WRONG))
    (tmp_path / "run.csv").write_text(rows)
    assert headline in report("--from", tmp_path / "run.csv").text


def test_a_workload_replaces_the_counts_and_counts_each_call_once(cache, report, tmp_path):
    store(cache, record("1-8x64x64", 10, 11, calls=99), record("4x64x64", 10, 20), record("9x64x64"))
    (tmp_path / "run.csv").write_text("m,n,k,count\n4,64,64,5\n5,64,64,2\n")
    text = report("--from", tmp_path / "run.csv").text
    assert "GPU time saved 52.0 µs" in text
    assert "Call counts are from run.csv" in text
    assert "9x64x64" not in text


def test_wrong_shapes_come_first_and_have_no_gain(cache, report):
    lacking = record(problem("1x256x256", op="q4k_linear"), torch=UNAVAILABLE)
    store(cache, record("8x64x64"), record("16x256x11528", torch=WRONG, heuristic=WRONG), lacking)
    text = report().text
    assert "Typical gain 2.00× over torch, on 1 problem" in text
    assert "Wrong in torch 1 of 2 problems" in text
    assert text.index("torch is WRONG on 1 problem") < text.index(WRONG.detail) < text.index("8x64x64")
    assert f"Heuristic WRONG ({WRONG.detail})" in text
    assert f"cannot run it ({UNAVAILABLE.detail})" in text


def test_one_enormous_gain_does_not_hide_the_rest(cache, report):
    store(cache, record("1x64x64", 10, 100_000), record("2x64x64", 10, 12), record("3x64x64", 10, 11))
    text = report().text
    assert "Typical gain 1.20×" in text
    assert "Faster than torch 3 of 3 problems" in text


@pytest.mark.parametrize(
    ("calibration", "share", "floor"),
    [
        (None, "not measured", None),
        (rates(None, None), "not measured", None),
        (rates(4000, 500), "40%", "4.00 µs, set by arithmetic"),
        (rates(1000, 500), "60%", "6.00 µs, set by memory"),
        (rates(4000, None), "≥ 15%", "at least 1.50 µs, set by memory"),
        (rates(4000, 190), "105%", "10.5 µs, set by arithmetic"),
    ],
)
def test_the_floor_is_the_longer_of_the_measured_limits(cache, report, calibration, share, floor):
    store(cache, record("1000x1000x1000", calibration=calibration))
    text = report().text
    assert f"2.00× 10.0 µs {share} 1.50×" in text  # gain, saved, of limit, spread
    assert re.findall("Floor (.*?) Search", text) == [floor] * bool(floor)


def test_every_reason_is_explained_and_a_search_is_counted_once(cache, report):
    reasons = [value for name, value in vars(Reason).items() if name.isupper()]
    shared = {
        "effort": effort(rejected=dict.fromkeys(reasons, 3)),
        "interval": IntervalEvidence(searched_at=8, timed=2, lowest_gain=1.1, invariance_cost=None),
    }
    store(cache, record("5-6x64x64", **shared), record("7-8x64x64", **shared))
    text = report().text
    assert f"{3 * len(reasons)} of the 100 that were tried" in text
    assert all(re.search(f"3 {reason} [A-Z][a-z]+ [a-z]", text) for reason in reasons)
    assert "Figures are for M = 6, and candidates for M = 8" in text


def test_cards_are_kept_apart(cache, report):
    store(cache, record("64x1024x1024", 50, 100))
    store(cache, record("128x1024x1024", 10, 30), target=A100)
    page = report()
    assert page.tags.count("article") == 2
    assert re.findall(r"Typical gain (\S+)", page.text) == ["3.00×", "2.00×"]
    assert "What would be faster" not in page.text
    assert "A100" not in report("--card", "h200").text


FP32, TF32 = (problem("2048x2048x2048", dtype=dtype) for dtype in ("fp32", "tf32"))
HEAD = problem("2048x50257x768", layout="nt")


@pytest.mark.parametrize(
    ("subject", "others", "advice"),
    [
        (record("100x512x512", 30), [record("128x512x512", 15)], "Pad M to 128 measured"),
        (record("100x512x512", 30), [record("128x512x512", 27)], None),
        (record("100x512x512", 30), [record("128x512x256", 15)], None),
        (record("100x512x512", 30), [record(problem("128x512x512", dtype="bf16"), 15)], None),
        (record("8x64x64", 3), [record("16x64x64", 2)], None),
        (
            record("8x512x512", 30),
            [record(problem("8x512x512", layout="nt"), 15)],
            "Store the operands as nt measured",
        ),
        (record(HEAD, 1600, calibration=rates()), [], "Pad N to 50264, or better to 50304 estimate"),
        (record(HEAD, 340, 1600, solver="rewrite"), [], "Pad N to 50264, or better to 50304 estimate"),
        (record(HEAD, 1600), [record(replace(HEAD, n=50304), 250)], "Pad N to 50304 measured"),
        (record(HEAD, 1600), [], None),
        (record(HEAD.at(8), 40, 100, solver="gemv", calibration=rates()), [], None),
        (record(HEAD.at(1), 21, 22, calibration=rates()), [], None),
        (record(FP32, 400), [record(TF32, 60)], "Allow tf32 measured"),
        (record(FP32, 400), [record(TF32.at(1024), 30)], "Allow tf32 estimate"),
        (record(FP32, 400), [], "Allow tf32 estimate"),
        (record(FP32, 400), [record(TF32, 390)], None),
        (record(FP32.at(1), 40), [], None),
    ],
)
def test_advice_needs_evidence_of_a_large_gain(cache, report, subject, others, advice):
    store(cache, subject, *others)
    wanted = subject.problem
    text = report("--shape", wanted.shape, "--dtype", wanted.dtype, "--layout", wanted.layout).text
    assert (f"What would be faster {wanted} {advice}" in text) if advice else ("would be faster" not in text)


def test_text_from_a_cache_stays_text_and_nothing_is_fetched(cache, report):
    markup = '"></title></script><img src=x>{{ 7 * 7 }}'
    rival = Rival(verdict="wrong", detail=markup)
    spiked = record(
        replace(problem("8x64x64"), layout=markup, dtype_b=markup, scale_layout=markup),
        **dict.fromkeys(["solver", "summary"], markup),
        torch=rival,
        heuristic=rival,
        gates=[markup],
        effort=effort(rejected={markup: 1}, torch_version=markup),
    )
    store(cache, spiked, target=H200.model_copy(update={"card": markup}))
    store(cache, record("8x64x64"))
    page = report()
    assert f"Heuristic WRONG ({markup})" in page.text
    assert ("img" in page.tags, page.tags.count("script")) == (False, 1)
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))


@pytest.mark.parametrize(
    "edit", [{"gain": -1}, {"flop": 10**400}, {"calls": 1e308}, {"effort": effort(deciles_us=[0, 1])}]
)
def test_impossible_figures_are_passed_over(cache, report, edit):
    store(cache, record("8x64x64"), record("9x64x64", **edit))
    assert "9x64x64" not in report().text
    assert "9x64x64 fp16 nn' has figures that no search gives" in report.err


def test_five_hundred_records_are_all_there_without_a_script(cache, report):
    records = [record(f"{m}x64x64", effort=effort(deciles_us=[1] * (m % 12))) for m in range(1, 501)]
    cache_file.save(cache, H200, *records)
    page = report()
    assert page.attributes.count(("class", "row")) == 500
    assert [name for name, _ in page.attributes].count("hidden") == 2  # the script's own controls


def test_no_match_is_an_error_that_offers_the_shipped_records(cache, capsys, tmp_path, monkeypatch, report):
    monkeypatch.chdir(tmp_path)
    store(tmp_path / "shipped", record("8x64x64"))
    for module in ("commands.selection", "reports.entries"):
        monkeypatch.setattr(f"lt_tuner.{module}.shipped_cache", lambda: tmp_path / "shipped")
    done = run(capsys, "report")
    assert (done.status, "--shipped" in done.err, list(tmp_path.glob("*.html"))) == (2, True, [])
    assert "1 record came with lt-tuner." in report("--shipped").text
    store(cache, record("8x64x64", 10, 70))
    assert "Typical gain 7.00×" in report("--shipped").text


@pytest.mark.parametrize("command", ["report", "export --format tunableop --output lt-tuner-report.html"])
def test_torch_is_not_imported(cache, tmp_path, command):
    store(cache, record("8x64x64"))
    done = python("-X", "importtime", "-m", "lt_tuner", *command.split(), cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "typer" in imported, "torch" in imported) == (0, True, False)
    assert (tmp_path / "lt-tuner-report.html").stat().st_size


def test_the_chart_is_the_same_for_any_order_and_its_bars_are_to_scale(tmp_path):
    rows = [("a <b>", 4.0, "gemv"), ("c", 2.0, "scan & co"), ("d", 0.5, "cublaslt"), ("e", 4.0, "torch")]
    write_gains(tmp_path / "one.svg", "Gains", rows)
    write_gains(tmp_path / "two.svg", "Gains", rows[::-1])
    assert (tmp_path / "one.svg").read_bytes() == (tmp_path / "two.svg").read_bytes()
    chart = ElementTree.parse(tmp_path / "one.svg").getroot()
    assert {"a <b>", "scan & co", "geometric mean 2.00×"} <= set(chart.itertext())
    four, _, two, half = (float(bar.get("width")) for bar in chart if bar.get("rx") == "1")
    assert (four, half) == pytest.approx((2 * two, two), abs=0.3)
    with pytest.raises(ValueError, match="positive gain"):
        write_gains(tmp_path / "none.svg", "Gains", [("a", 0.0, "torch")])


def test_records_that_were_timed_back_to_back_are_pointed_out(cache, report):
    store(cache, record("8x64x64", after_kernel=True))
    assert "back to back" not in report().text
    store(cache, record("9x64x64"))
    assert "1 record timed back to back" in report().text
