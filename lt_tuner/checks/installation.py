"""Which records this installation can use: with its cuBLASLt, its kernels, and its card if it has one."""

from collections.abc import Sequence
from contextlib import suppress

from lt_tuner.cuda.device import require_gpu
from lt_tuner.cuda.library import cublaslt
from lt_tuner.errors import NoGpuError
from lt_tuner.ops import OPERATIONS
from lt_tuner.solvers.base import target_of
from lt_tuner.store.catalog import StoredRecord
from lt_tuner.store.record import Target, version_text


class Installation:
    def __init__(self, device: int = 0) -> None:
        self._cublaslt: int | None = None
        self._target: Target | None = None
        with suppress(NoGpuError):
            self._cublaslt = cublaslt().version
            self._target = target_of(require_gpu(device))

    def can_use(self, listed: StoredRecord) -> bool:
        """Whether the dispatcher would replay the record. With no GPU, the record's own card is assumed."""
        record = listed.record
        return (
            self._cublaslt is not None
            and listed.holds_under(self._cublaslt)
            and (self._target is None or self._target.hardware == listed.target.hardware)
            and OPERATIONS[record.problem.op].solver_of(record) is not None
        )

    def summary(self, listed: Sequence[StoredRecord]) -> str:
        count = f"can use {sum(map(self.can_use, listed)):,} of {len(listed):,} records"
        if self._cublaslt is None:
            return f"This installation has no cuBLASLt, and so {count}."
        if self._target is None:
            return (
                f"This installation (cuBLASLt {version_text(self._cublaslt)}) {count}, each on its own card."
            )
        return f"This installation ({self._target}) {count}."
