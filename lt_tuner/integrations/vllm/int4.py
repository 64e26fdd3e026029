"""A vLLM kernel for AWQ, GPTQ and compressed-tensors int4. The weights are held in our layout alone."""

from typing import Any

import torch

from lt_tuner import dispatcher
from lt_tuner.adapters import pytorch, vllm
from lt_tuner.formats.int4.standard import GROUP_SIZES
from lt_tuner.formats.narrow import LANE
from lt_tuner.formats.spec import HALVES
from lt_tuner.formats.weight import QuantizedWeight
from lt_tuner.integrations.vllm.verdict import Engine, Left, Taken
from lt_tuner.problems.fusion import WIDTH_MULTIPLE

# Other loaders may bring weights that a kernel of vLLM's has packed.
_CHECKPOINT_LOADERS = (
    "auto dummy fastsafetensors hf instanttensor mistral npcache pt runai_streamer safetensors"
)


class Int4LinearKernel(vllm.MPLinearKernel):  # type: ignore[misc]
    """Holds a stack of one matrix, or of a gate's and an up's, which the GLU's kernel needs apart."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        config = vllm.get_current_vllm_config()
        self.may_fuse_glu = vllm.compiles_with_inductor(config) and config.lora_config is None

    @classmethod
    def get_min_capability(cls) -> int:
        return 90

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        reason = _objection(config)
        return reason is None, reason

    def process_weights_after_loading(self, layer: Any) -> None:
        stack = QuantizedWeight.stack(self._matrices(layer))
        self._transform_param(layer, self.w_q_name, lambda _: stack.codes)
        self._transform_param(layer, self.w_s_name, lambda _: stack.scales)
        for name in (self.w_zp_name, getattr(self, "w_gidx_name", None)):
            self._transform_param(layer, name, lambda old: old.new_empty(0))
        # A plan reads in place only what starts on 16 bytes.
        vllm.replace_parameter(layer, "weight_alpha", torch.as_tensor(stack.alpha)[:, None].repeat(1, 4))
        pytorch.PLAIN_TYPES.update(map(type, layer.parameters(recurse=False)))

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        codes, scales, alphas = (
            getattr(layer, self.w_q_name),
            getattr(layer, self.w_s_name),
            layer.weight_alpha,
        )
        results = []
        for at, own_bias in enumerate([None] * len(codes) if bias is None else bias.chunk(len(codes))):
            results.append(
                dispatcher.linear(x, QuantizedWeight("int4", codes[at], scales[at], alphas[at, 0]), own_bias)
            )
        return results[0] if len(results) == 1 else torch.cat(results, -1)

    def _matrices(self, layer: Any) -> list[QuantizedWeight]:
        words, scales = (_outputs_first(getattr(layer, name)) for name in (self.w_q_name, self.w_s_name))
        zeros = _outputs_first(getattr(layer, self.w_zp_name)) if self.config.zero_points else None
        g_idx = getattr(layer, self.w_gidx_name).data if _has_g_idx(self.config) else None
        is_glu = self.may_fuse_glu and isinstance(layer, vllm.MergedColumnParallelLinear)
        half = len(words) // 2
        count = (
            2
            if is_glu and list(layer.output_partition_sizes) == [half] * 2 and not half % WIDTH_MULTIPLE
            else 1
        )
        shape = words.new_tensor([len(words) // count, 8 * words.shape[1]])
        parts = (each.chunk(count) if each is not None else [None] * count for each in (words, scales, zeros))
        return [
            QuantizedWeight.from_stored("int4", own_words, own_scales, shape, own_zeros, g_idx)
            for own_words, own_scales, own_zeros in zip(*parts, strict=True)
        ]


def objection_to(engine: Engine) -> str | None:
    """Returns why all of an engine's int4 layers stay vLLM's, if they do."""
    if engine.objection:
        return engine.objection
    loader = engine.config.load_config.load_format
    return None if loader in _CHECKPOINT_LOADERS.split() else f"the {loader} loader may pack them itself"


def verdict_on(layer: Any, engine: Engine) -> Taken | Left | None:
    """Returns which side got the layer as it loaded, or None if it has no mixed-precision kernel."""
    kernel = getattr(getattr(layer, "scheme", layer.quant_method), "kernel", None)
    if isinstance(kernel, Int4LinearKernel):
        return Taken("int4 layer", None, getattr(layer, kernel.w_q_name).nbytes)
    if isinstance(kernel, vllm.MPLinearKernel):
        return Left(
            objection_to(engine) or _objection(kernel.config) or f"{type(kernel).__name__} was asked for"
        )
    return None


def _objection(config: Any) -> str | None:
    k, group = config.partition_weight_shape[0], config.group_size
    if config.weight_type != (vllm.scalar_types.uint4 if config.zero_points else vllm.scalar_types.uint4b8):
        return f"their weights are {config.weight_type}"
    if config.act_type not in HALVES or config.out_type not in (None, config.act_type):
        return f"their inputs are {config.act_type}"
    if k % LANE or not (
        group in (-1, config.full_weight_shape[0]) or (group in GROUP_SIZES and k % group == 0)
    ):
        return f"they have groups of {group} in rows of {k}"
    if _has_g_idx(config) and (k != config.full_weight_shape[0] or group not in GROUP_SIZES):
        return "desc_act scatters their groups over the shards"
    if _has_g_idx(config) and vllm.get_current_vllm_config().load_config.load_format == "dummy":
        return "dummy weights have no order for desc_act"
    return None


def _has_g_idx(config: Any) -> bool:
    return getattr(config, "has_g_idx", False)


def _outputs_first(parameter: Any) -> torch.Tensor:
    data: torch.Tensor = parameter.data
    return data.T.contiguous() if parameter.output_dim else data
