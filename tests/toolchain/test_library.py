"""Which libcublasLt is chosen."""

import os

import pytest
import torch

from lt_tuner import NoGpuError
from lt_tuner.cuda.library import OVERRIDE_VARIABLE, cublaslt, torchs_cublaslt, wheel_library
from tests.helpers import python


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr("lt_tuner.cuda.library.torchs_cublaslt", torchs_cublaslt.__wrapped__)

    def run(setting):
        monkeypatch.setenv(OVERRIDE_VARIABLE, str(setting))
        return cublaslt.__wrapped__()  # past the cache, which other tests rely on

    return run


def test_torchs_own_is_chosen_whichever_else_is_loaded(library):
    own = int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None
    if own is None or wheel_library(own) is None:
        pytest.skip("this torch takes no cuBLASLt from a wheel")
    script = """
import ctypes, sys, torch
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
from lt_tuner.cuda.library import cublaslt
print(cublaslt().version // 10000, cublaslt().path)
"""
    done = python("-c", script, library.path, **{OVERRIDE_VARIABLE: ""})
    assert done.returncode == 0, done.stderr
    major, path = done.stdout.strip().split(maxsplit=1)
    assert int(major) == own
    assert os.path.samefile(path, wheel_library(own))


def test_the_setting_takes_a_major_version_or_a_path(choose, major, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mine.so").symlink_to(wheel_library(major))
    for setting in (major, wheel_library(major), "~/mine.so"):
        chosen = choose(setting)
        assert chosen.version // 10000 == major
        assert os.path.samefile(chosen.path, wheel_library(major))


@pytest.mark.parametrize("setting", ["11", "{}/absent.so", "{}/text.so", "{}", "libm.so.6"])
def test_a_bad_setting_is_named_and_never_passed_over(choose, tmp_path, setting):
    (tmp_path / "text.so").write_text("not a library")
    with pytest.raises(NoGpuError, match="is not a usable libcublasLt") as caught:
        choose(setting.format(tmp_path))
    assert str(caught.value).startswith(f"{OVERRIDE_VARIABLE}={setting.format(tmp_path)} ")


def test_a_torch_without_cuda_gets_the_newest_wheel(choose, major, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert choose("").version // 10000 == (13 if wheel_library(13) else major)


def test_a_torch_of_another_cuda_gets_no_library_but_its_own(choose, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    with pytest.raises(NoGpuError, match=f"has not loaded libcublasLt 12 or 13.*{OVERRIDE_VARIABLE}"):
        choose("")
