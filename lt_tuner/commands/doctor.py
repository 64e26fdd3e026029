import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import lt_tuner
from lt_tuner.commands import options
from lt_tuner.errors import CacheError, NoGpuError, printable
from lt_tuner.reports.units import plural


def doctor(cache: options.Cache = None, device: options.Device = "0", as_json: options.Json = False) -> None:
    """Describe the torch, cuBLASLt, GPU and cache in use."""
    from lt_tuner.commands.tables import print_json, terminal_columns, wrapped

    facts = _gather(cache, device)
    if as_json:
        print_json(facts)
        return
    library, compiler, gpu = facts["cublaslt"], facts["nvrtc"], facts["gpu"]
    lines = [
        ("lt-tuner", f"{facts['lt_tuner']} on Python {facts['python']}"),
        ("torch", f"{facts['torch']}, CUDA {facts['cuda'] or 'not built in'}"),
        ("cuBLASLt", library.get("error") or "{version} at {path} ({chosen_by})".format(**library)),
        ("NVRTC", compiler.get("error") or "{version}, with compiled kernels in {cache}".format(**compiler)),
        ("GPU", gpu.get("error") or "{name}, compute capability {capability}, {sm_count} SMs".format(**gpu)),
        *(("fault", fault) for fault in facts["known_faults"]),
        *((label, _cache_line(facts[label])) for label in ("cache", "shipped")),
        *(("warning", warning) for warning in facts["warnings"]),
    ]
    for label, text in lines:
        print(*wrapped(f"{label:<9} {printable(text)}", terminal_columns(), hanging=10), sep="\n")


def _gather(cache: Path | None, device: str) -> dict[str, Any]:
    import torch

    from lt_tuner.api import device_index
    from lt_tuner.checks.installation import Installation
    from lt_tuner.cuda import faults, library, nvrtc
    from lt_tuner.cuda.device import card, require_gpu
    from lt_tuner.store.catalog import list_records
    from lt_tuner.store.locations import shipped_cache, user_cache
    from lt_tuner.store.record import version_text

    facts: dict[str, Any] = {
        "lt_tuner": lt_tuner.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }
    versions = []
    try:
        loaded = library.cublaslt()
        default = "torch's own" if torch.version.cuda else "from its wheel"
        chosen_by = library.OVERRIDE_VARIABLE if os.environ.get(library.OVERRIDE_VARIABLE) else default
        path = os.path.normpath(loaded.path)
        facts["cublaslt"] = {"version": version_text(loaded.version), "path": path, "chosen_by": chosen_by}
        versions.append(loaded.version)
        if torch.version.cuda:
            with suppress(NoGpuError):
                versions.append(library.torchs_cublaslt().version)  # which serves the misses
    except NoGpuError as error:
        facts["cublaslt"] = {"error": str(error)}
    try:
        facts["nvrtc"] = {"version": "{}.{}".format(*nvrtc.version()), "cache": str(nvrtc.cache_directory())}
    except NoGpuError as error:
        facts["nvrtc"] = {"error": str(error)}
    capability = None
    try:
        gpu = card(require_gpu(device_index(device)).index)
        capability = gpu.capability
        facts["gpu"] = {"name": gpu.name, "capability": "{}.{}".format(*capability), "sm_count": gpu.sm_count}
    except NoGpuError as error:
        facts["gpu"] = {"error": str(error)}
    facts["known_faults"] = [
        fault.text for fault in faults.KNOWN if any(fault.applies(each, capability) for each in versions)
    ]
    errors: list[CacheError] = []
    installation = Installation(device_index(device))
    for label, directory in (("cache", user_cache(cache)), ("shipped", shipped_cache())):
        if directory.exists() and not directory.is_dir():
            errors.append(CacheError(f"{directory} is not a directory, so it can hold no records"))
        listed = list(list_records(directory, errors.append))
        usable = sum(map(installation.can_use, listed))
        facts[label] = {"path": str(directory), "records": len(listed), "usable": usable}
    facts["warnings"] = list(map(str, errors))
    return facts


def _cache_line(cache: dict[str, Any]) -> str:
    usable = f", of which this installation can use {cache['usable']}" if cache["records"] else ""
    return f"{cache['path']}: {plural(cache['records'], 'record')}{usable}"
