"""The rules of the layout that import contracts cannot state without naming every folder."""

import re

from tests.helpers import ROOT


def folders(package):
    return {path.parent.name for path in (ROOT / "lt_tuner" / package).glob("*/__init__.py")}


def test_no_formats_folder_imports_another():
    names = folders("formats")
    assert len(names) > 1
    for path in (ROOT / "lt_tuner" / "formats").glob("*/*.py"):
        imported = set(re.findall(r"lt_tuner\.formats(?:\.| import )(\w+)", path.read_text()))
        assert imported & names <= {path.parent.name}, path


def test_every_operation_is_in_the_contract_of_independence():
    assert set(re.findall(r'"lt_tuner\.ops\.(\w+)",', (ROOT / "pyproject.toml").read_text())) == folders(
        "ops"
    )
