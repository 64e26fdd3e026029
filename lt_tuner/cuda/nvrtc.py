"""Compiles the .cu files, and keeps the results on disk."""

import hashlib
import os
import re
import threading
from collections import Counter
from concurrent import futures  # whose pools cannot be imported after the main thread has returned
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from platformdirs import user_cache_path

from lt_tuner.errors import CudaError, NoGpuError, UnsupportedError, first_line
from lt_tuner.files import replace_file

CACHE_VARIABLE = "LT_TUNER_KERNEL_CACHE"
OLDEST = (8, 0)

_DIGEST_BYTES = 32
_MOST_THREADS = 8


class Variant(NamedTuple):
    """A file, whose one kernel has the file's name, and the macros that it is compiled with.

    A macro is a whole number, a type, or the name of a header for the file to `#include`.
    """

    path: Path
    defines: tuple[tuple[str, int | str], ...]

    @classmethod
    @lru_cache(1024, typed=True)
    def of(cls, name: str, /, **defines: int | str) -> "Variant":
        for macro, value in defines.items():
            if not (
                isinstance(value, int) or value in source_files() or re.fullmatch(r"\w+", value, re.ASCII)
            ):
                raise UnsupportedError(f"the kernel constant {macro} is neither a whole number nor a type")
        plain = {macro: int(value) if isinstance(value, int) else value for macro, value in defines.items()}
        return cls(source_files()[f"{name}.cu"], tuple(sorted(plain.items())))

    def with_defines(self, **defines: int | str) -> "Variant":
        return self.of(self.path.stem, **{**dict(self.defines), **defines})

    @property
    def paths(self) -> list[Path]:
        """The kernel's file and the headers that its macros name."""
        files = source_files()
        return [self.path, *(files[str(value)] for _, value in self.defines if value in files)]


def check_capability(capability: tuple[int, int]) -> None:
    if capability < OLDEST:
        raise UnsupportedError("lt-tuner's kernels need compute capability 8.0 or later")


def architecture(capability: tuple[int, int]) -> str:
    """Returns the card's architecture or, if NVRTC is too old for it, the nearest whose code it loads."""
    check_capability(capability)
    own, family = 10 * capability[0] + capability[1], 10 * capability[0]
    if own in (known := supported_architectures()):
        return f"sm_{own}{'a' if own in (90, 100) else ''}"
    if family in known:
        return f"sm_{family}"
    # PTX, which the driver compiles. 9.0's has instructions that no later card has, and older code lacks
    # the clusters, the waits for an overlapped launch and the FP8 rounding that such a card's plans rely on.
    if older := [each for each in known if 90 < each < own and each % 10 == 0]:
        return f"compute_{max(older)}"
    raise UnsupportedError(
        "NVRTC {}.{} is too old for a card of compute capability {}.{}".format(*version(), *capability)
    )


@cache
def supported_architectures() -> list[int]:
    version()  # which says so if there is no NVRTC
    return list(_call("nvrtcGetSupportedArchs"))


@cache
def source_files() -> dict[str, Path]:
    """Every source file, by the name that includes it: its own, after its folder's if others share it."""
    paths = list(Path(__file__).resolve().parents[1].rglob("*.cu*"))
    counts = Counter(path.name for path in paths)
    return {f"{path.parent.name}/{path.name}" if counts[path.name] > 1 else path.name: path for path in paths}


@cache
def sources(path: Path) -> dict[str, str]:
    """Returns the text of a file and of all that it includes, by name."""
    text = path.read_text(encoding="utf-8")
    found = {name: text for name, each in source_files().items() if each == path}
    for name in re.findall(r'^#include "(.+)"', text, re.MULTILINE):
        found |= sources(source_files()[name])
    return found


def fingerprint(*paths: Path) -> str:
    texts = sorted({item for path in paths for item in sources(path).items()})
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:12]


_pending: dict[tuple[Variant, str], futures.Future[bytes]] = {}
_lock = threading.Lock()


def compile_ahead(variant: Variant, arch: str) -> None:
    """Starts compiling in the background a variant that `cubin` will soon be asked for."""
    with _lock:
        if (variant, arch) not in _pending:
            _pending[variant, arch] = _pool().submit(_from_disk_or_compiler, variant, arch)


def cubin(variant: Variant, arch: str) -> bytes:
    future = _pending.get((variant, arch))
    if future is None or future.cancel():  # it need not wait its turn
        return _from_disk_or_compiler(variant, arch)
    return future.result()


@cache
def _pool() -> futures.Executor:
    return futures.ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))


def cache_directory() -> Path:
    chosen = os.environ.get(CACHE_VARIABLE)
    return Path(chosen).expanduser() if chosen else user_cache_path("lt-tuner") / "kernels"


def _from_disk_or_compiler(variant: Variant, arch: str) -> bytes:
    identity = repr((fingerprint(*variant.paths), variant.defines, arch, version())).encode()
    path = cache_directory() / f"{variant.path.stem}-{hashlib.sha256(identity).hexdigest()[:32]}.bin"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == hashlib.sha256(identity + stored[_DIGEST_BYTES:]).digest():
            return stored[_DIGEST_BYTES:]
    binary, _ = compile_source(variant, arch)
    with suppress(OSError):  # a cache that cannot be written only costs time
        replace_file(path, hashlib.sha256(identity + binary).digest() + binary)
    return binary


def compile_source(variant: Variant, arch: str) -> tuple[bytes, str]:
    """Returns the machine code and the compiler's log."""
    headers = {name.encode(): text.encode() for path in variant.paths for name, text in sources(path).items()}
    name = variant.path.name.encode()
    source = headers.pop(name)
    macros = (
        f'-D{macro}="{value}"' if value in source_files() else f"-D{macro}={value}"
        for macro, value in variant.defines
    )
    # Without -default-device, a generic lambda counts as host code.
    flags = [flag.encode() for flag in ("-std=c++17", "-default-device", f"-arch={arch}", *macros)]
    program = _call("nvrtcCreateProgram", source, name, len(headers), list(headers.values()), list(headers))
    try:
        (status,) = _api().nvrtcCompileProgram(program, len(flags), flags)
        log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CudaError(f"NVRTC cannot compile {variant.path.name} for {arch}: {log or status.name}")
        return _read(program, "CUBIN" if arch.startswith("sm_") else "PTX"), log
    finally:
        _call("nvrtcDestroyProgram", program)


@cache
def version() -> tuple[int, int]:
    try:
        _, major, minor = _api().nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise NoGpuError(f"NVRTC cannot be loaded: {first_line(error)}") from None
    return major, minor


def _api() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _call(name: str, *arguments: object) -> Any:
    status, *results = getattr(_api(), name)(*arguments)
    if status:
        raise CudaError(f"{name}: {status.name}")
    return results[0] if results else None


def _read(program: object, what: str) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)
