"""transformers' private names. Importing this module does not import transformers."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from inspect import signature, unwrap
from typing import Any

_EXPERTS, _FP8 = "transformers.integrations.moe", "transformers.integrations.finegrained_fp8"

QUANT_METHOD = "lt_tuner"  # our name among its quantisers, and so in the configs that we save
GET_KERNEL = "transformers.integrations.hub_kernels.get_kernel"
# The modules and names of its own quantised linear layers.
FP8_LINEAR = _FP8, "FP8Linear"
COMPRESSED_FP8_LINEAR = "transformers.integrations.compressed_tensors", "CompressedTensorsFP8Linear"
NVFP4_LINEAR = "transformers.integrations.nvfp4", "NVFP4Linear"


def imported_class(module: str, name: str) -> Any:
    """Returns None unless the module has been imported, before which no model can use the class."""
    return getattr(sys.modules.get(module), name, None)


def conv1d() -> Any:
    return imported_class("transformers.pytorch_utils", "Conv1D")


def is_experts(layer: object) -> bool:
    """Whether the layer's `forward` is the one that asks `ExpertsInterface` for an implementation."""
    names = getattr(getattr(type(layer), "forward", None), "__globals__", {})
    return _EXPERTS in sys.modules and names is vars(sys.modules[_EXPERTS])


def experts_interface() -> Any:
    return import_module(_EXPERTS).ExpertsInterface


class ExpertsConfig:
    """Stands in for a layer's config, which other models may share, to choose its implementation."""

    def __init__(self, stock: Any, name: str, forward: Callable[..., Any]) -> None:
        experts_interface().register(name, forward)
        if fp8 := sys.modules.get(_FP8):
            fp8.FP8ExpertsInterface.register(name, forward)
        self.stock, self._experts_implementation = stock, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def stock_forward(self, layer: Any, is_fp8: bool) -> Any:
        """Returns the implementation that the layer's own config chooses."""
        module = sys.modules[_FP8 if is_fp8 else _EXPERTS]
        functions = module.ALL_FP8_EXPERTS_FUNCTIONS if is_fp8 else module.ALL_EXPERTS_FUNCTIONS
        name = self.stock._experts_implementation
        return functions[name] if name in functions else unwrap(type(layer).forward)


def has_default_glu(experts: Any, is_fp8: bool) -> bool:
    # FP8Experts has one method for every formula, so only running it tells.
    is_default = is_fp8 or type(experts)._apply_gate.__name__ == "_default_apply_gate"
    return is_default and "_apply_gate" not in vars(experts)


def apply_glu(experts: Any, gate_up: Any) -> Any:
    """Runs the step between the two products, as every implementation but the eager one does."""
    return experts._apply_gate(gate_up)


def fp32_patterns(model: Any) -> list[str]:
    """Returns the wildcards of the parameters that stay in fp32 in a model of some other type."""
    names = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"
    return [pattern for name in names for pattern in vars(model).get(name) or ()]


def dtype_plan(model: Any, dtype: Any) -> Any:
    """Maps wildcards of parameters to the types that they have in a model of that type."""
    return model._get_dtype_plan(dtype)


def tied_weights(model: Any) -> Mapping[str, str]:
    """Maps each tied weight to its source. Any other module than a transformers model has none."""
    return vars(model).get("all_tied_weights_keys") or {}


def untie(model: Any, weights: set[str]) -> None:
    ties = tied_weights(model)
    if (kept := dict(each for each in ties.items() if weights.isdisjoint(each))) != ties:
        model.all_tied_weights_keys, model._tied_weights_keys = kept, dict(kept)


def ignored_keys(model: Any) -> list[str]:
    """Returns the regular expressions of the checkpoint's tensors that the model's class passes over."""
    return list(model._keys_to_ignore_on_load_unexpected or ())


def from_config(kind: Any, config: Any) -> Any:
    return kind._from_config(config, attn_implementation="eager")


def cached_file(name: str, file: str, revision: str | None) -> str | None:
    """Returns the path of a folder's or a repository's file, or None if there is no such file."""
    from transformers.utils import hub

    return hub.cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def cache_argument(model: Any) -> str:
    """Returns the name of `forward`'s cache, which transformers has changed."""
    return "cache" if "cache" in signature(model.forward).parameters else "past_key_values"


def attention_implementation(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)._attn_implementation


def prefill(model: Any, input_ids: Any, generation_config: Any, model_kwargs: dict[str, Any]) -> Any:
    """Runs `generate`'s first forward pass, on the tokens that are not in the cache yet."""
    return model._prefill(input_ids, generation_config, model_kwargs)


def pad_token(generation_config: Any) -> Any:
    """Returns the token that `generate` has chosen to follow the end of a row, as a tensor."""
    return generation_config._pad_token_tensor


def has_usual_steps(model: Any) -> bool:
    """Whether `generate` would decode as for most models, with one position that grows by one."""
    from transformers import GenerationMixin

    names = "_sample", "_prepare_position_ids_for_generation", "_update_model_kwargs_for_generation"
    return all(getattr(type(model), name) is getattr(GenerationMixin, name) for name in names)


class Conversions:
    """The renamings, merges and splits that `from_pretrained` applies to a checkpoint's tensors."""

    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

        mapping, self._rename = get_model_conversion_mapping(model), rename_source_key
        self.tensors, self._prefix = model.state_dict(), model.base_model_prefix
        self._renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
        self._converters = [each for each in mapping if isinstance(each, WeightConverter)]

    def renamed(self, key: str, convert: bool = True) -> tuple[str, str | None]:
        """Returns the model's name for a tensor, and the pattern of any converter that changes it."""
        return self._rename(key, self._renamings, self._converters * convert, self._prefix, self.tensors)

    def part_of_stack(self, pattern: str | None) -> int | None:
        """Returns a pattern's place among the matrices of one expert, if its converter only stacks them."""
        converter = next((each for each in self._converters if pattern in each.source_patterns), None)
        if not (pattern and converter):
            return None
        steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
        stacking = [("MergeModulelist", 0), ("Concatenate", 1)][: len(converter.source_patterns)]
        return converter.source_patterns.index(pattern) if steps == stacking else None
