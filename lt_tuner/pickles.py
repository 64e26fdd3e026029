"""Serves the modules and the states that older pickles name. Newer ones name only `lt_tuner` itself."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

from lt_tuner.errors import UnsupportedError

State = dict[str, Any]


def _current(name: str, module: str = "lt_tuner") -> Any:
    return getattr(import_module(module), name)


def _upgrading(upgrade: Callable[[Any, State], None], name: str) -> type:
    """Returns a subclass whose instances become the current class when they are given their old state."""

    def restore(self: Any, state: State) -> None:
        object.__setattr__(self, "__class__", _current(name))
        upgrade(self, state)

    return type(name, (_current(name),), {"__setstate__": restore})


def _upgrade_layer(layer: Any, state: State) -> None:
    format, headers = getattr(type(layer), "format", "fp8"), state.pop("_headers", None)
    state.pop("_mode", None)
    extras = dict.fromkeys(layer.prefixes[min(layer.prefixes)].values(), headers)
    layer.__setstate__({"format": format, "quantize_x": format == "fp8", "_extras": extras, **state})


class LostScales:
    """Stands in for the `extra` of a weight that was pickled without one."""

    def __getitem__(self, rows: object) -> NoReturn:
        raise UnsupportedError("lt-tuner 0.1 pickled this weight without the scales that GGML's blocks need")


def _upgrade_weight(weight: Any, state: State) -> None:
    _current("QuantizedWeight").__init__(weight, weight.format, *state["_packed"], extra=LostScales())


def _named_tuple(name: str) -> type:
    """A named tuple is unpickled by `__new__` alone."""
    kind = _current(name, "lt_tuner.dispatcher")
    return type(name, (), {"__new__": lambda _, *fields: kind(*fields)})


def _in(module: str) -> Callable[[str], Any]:
    return partial(_current, module=f"lt_tuner.{module}")


_layer, _weight = partial(_upgrading, _upgrade_layer), partial(_upgrading, _upgrade_weight)

# Each module under lt_tuner: how the names that pickles take from it end, and what finds them now.
# cloudpickle and dill name the function of a bound `forward`.
_MOVED: dict[str, tuple[str | tuple[str, ...], Callable[[str], Any]]] = {
    "dispatcher.fused": (("FP8Weight", "NVFP4Weight"), _named_tuple),
    "dispatcher.modules": (("_new_routed", "_forward"), _in("nn.accelerate")),
    "formats.k_quant": ("KWeight", _weight),
    "formats.q4k_weight": ("KWeight", _weight),
    "integrations.accelerate": (("_new_routed", "_forward"), _in("nn.accelerate")),
    "integrations.experts_interface": ("RoutedConfig", _current),
    "integrations.layers": ((), _current),
    "integrations.layers.compressed_tensors": ("forward", lambda _: _current("_compressed_forward")),
    "integrations.layers.embedding": ("KQuantEmbedding", lambda _: _current("QuantizedEmbedding")),
    "integrations.layers.foreign": (("_fp8", "_nvfp4"), _in("nn.foreign")),
    "integrations.layers.fp8_experts": ("FP8Experts", lambda _: _layer("QuantizedExperts")),
    "integrations.layers.linear": ("Linear", _layer),
}


@cache
def _find(module: str, name: str) -> Any:
    endings, find = _MOVED[module.removeprefix("lt_tuner.")]
    if not name.endswith(endings):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return find(name)


class _Importer:
    """Adds the moved names to a module, which is otherwise empty if its file has gone."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("lt_tuner.") or name.removeprefix("lt_tuner.") not in _MOVED:
            return None
        found = PathFinder.find_spec(name, path)
        spec = found if found and found.origin else ModuleSpec(name, None, is_package=True)
        spec.loader_state, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ and (loader := module.__spec__.loader_state):
            loader.exec_module(module)
        vars(module)["__getattr__"] = partial(_find, module.__name__)


def serve_old_modules() -> None:
    sys.meta_path.insert(0, _Importer())
