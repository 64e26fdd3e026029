"""Keeps transformers from making, loading or initialising the weights that are quantised."""

from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from lt_tuner.adapters.huggingface import QUANT_METHOD, untie
from lt_tuner.errors import InputError
from lt_tuner.nn.survey import weight_names


@register_quantization_config(QUANT_METHOD)
class QuantizationConfig(QuantizationConfigMixin):
    def __init__(self, layers: list[str] | None = None, **others: object) -> None:
        self.quant_method, self.layers = QUANT_METHOD, layers  # type: ignore[assignment]


@register_quantizer(QUANT_METHOD)
class Quantizer(HfQuantizer):
    quantization_config: QuantizationConfig

    def validate_environment(self, *arguments: object, **keywords: object) -> None:
        if self.pre_quantized:
            raise InputError("this checkpoint was saved with lt-tuner's layers: open it with lt_tuner.load")

    def _process_model_before_weight_loading(self, model: Any, **keywords: object) -> Any:
        layers = self.quantization_config.layers or []
        untie(model, {f"{name}.weight" for name in layers})
        for layer in map(model.get_submodule, layers):
            # No longer a parameter, it stays on the meta device for any code that looks at it.
            for name in weight_names(layer):
                setattr(layer, name, layer._parameters.pop(name).detach())
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False
