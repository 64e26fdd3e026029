"""The sample files, and a way to read any content as `--from` does."""

import gzip
import json
import warnings

import pytest

from lt_tuner import LtTunerWarning
from lt_tuner.problems import ProblemOptions
from lt_tuner.workloads.files import read_file
from tests.helpers import ROOT

DATA = ROOT / "tests/data"
LOG = (DATA / "gpt2.cublaslt.log").read_text()
UNTUNED = (DATA / "gpt2.tunableop_untuned0.csv").read_text()
TRACE = gzip.decompress((DATA / "gpt2.trace.json.gz").read_bytes()).decode()
SAMPLES = {"log": LOG, "untuned": UNTUNED, "trace": TRACE}
GPT2_LAYERS = ["2304x768", "768x768", "3072x768", "768x3072"]
GPT2 = [
    key
    for m in (37, 1)
    for key in (*(f"matmul {m}x{nk} bf16 nn bias" for nk in GPT2_LAYERS), f"matmul {m}x50257x768 bf16 nt")
]


@pytest.fixture(name="read")
def read_fixture(tmp_path):
    warnings.simplefilter("error", LtTunerWarning)

    def entries(content, **options):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_file(path, ProblemOptions(**options))

    return entries


def keys(demands):
    return [each.problem.key for each in demands]
