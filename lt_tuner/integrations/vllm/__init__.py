"""The vLLM plugin. vLLM calls `register` in each of its processes, before it builds a model."""

import logging
import os
from functools import wraps
from typing import Any

from lt_tuner.errors import InputError, first_line
from lt_tuner.problems.spelling import parse_switch

VARIABLE = "LT_TUNER_VLLM"
LOG = logging.getLogger("vllm.lt_tuner")  # under vLLM's own, whose handlers and level it gets


def register() -> None:
    try:
        if not parse_switch(VARIABLE, os.environ.get(VARIABLE) or "0"):
            return None
        from vllm.v1.worker.worker_base import WorkerBase
    except InputError as error:
        return LOG.warning("lt-tuner stands aside: %s", error)
    except ImportError as error:
        return _hooks_have_moved(error)
    stock = WorkerBase.__init__

    @wraps(stock)
    def start(worker: Any, *arguments: Any, **keywords: Any) -> None:
        stock(worker, *arguments, **keywords)
        try:
            from lt_tuner.integrations.vllm.worker import attach

            attach(worker)
        except (AttributeError, ImportError) as error:
            _hooks_have_moved(error)

    start.is_lt_tuners = True  # type: ignore[attr-defined]
    if not hasattr(stock, "is_lt_tuners"):
        WorkerBase.__init__ = start
    return None


def _hooks_have_moved(error: Exception) -> None:
    from vllm import __version__

    LOG.warning("lt-tuner stands aside, as vLLM %s has moved a hook: %s", __version__, first_line(error))
