"""Small checkpoints that vLLM loads. Each writer returns the same model with its weights decoded."""

import json
from functools import partial
from unittest import mock

import torch
from safetensors.torch import save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.checkpoint_data import write_safetensors
from tests.integer_data import write_integers
from tests.models import wide_model

PROMPT = torch.randint(101, (80,), generator=torch.Generator().manual_seed(0))
_ROUNDED_ROWS = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}
_ROW_SCALES = {
    "targets": ["Linear"],
    "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
    "input_activations": _ROUNDED_ROWS,
}


def _plain(family, dtype, folder, **changes):
    model = wide_model(family, **changes)
    for each in model.parameters():
        each.add_(torch.randn_like(each) / (4 if each.dim() == 1 else 20))
    model.to(dtype).save_pretrained(folder)
    return model.float()


def _integers(packing, folder, **scheme):
    def without_empty_biases(tensors):
        for key in [key for key, each in tensors.items() if key.endswith("bias") and not each.any()]:
            del tensors[key]

    # As GPTQ gives layers that share an input, and as vLLM assumes of them.
    order = partial(torch.randperm, device="cpu")
    with mock.patch("torch.randperm", lambda k: order(k, generator=torch.Generator().manual_seed(k))):
        return write_integers(
            folder, packing, {"size": 0.1, **scheme}, change=without_empty_biases, num_hidden_layers=2
        )


WRITERS = {
    "bf16": partial(_plain, "llama", torch.bfloat16),
    "fp16": partial(_plain, "qwen2", torch.float16, tie_word_embeddings=False),
    "gemma": partial(_plain, "gemma", torch.bfloat16),
    "mixture": partial(_plain, "qwen2_moe", torch.bfloat16, moe_intermediate_size=128),
    "fp8-rows": partial(
        write_safetensors,
        maker="compressed-tensors FP8",
        format="float-quantized",
        config_groups={"group_0": _ROW_SCALES},
    ),
    "fp8-blocks": partial(write_safetensors, maker="transformers", activation_scheme="dynamic"),
    "awq": partial(_integers, "awq", sym=False),
    "gptq": partial(_integers, "gptq", group_size=32),
    "desc_act": partial(_integers, "gptq", desc_act=True),
    "w4a16": partial(_integers, "compressed-tensors", sym=False, group_size=64),
}


def write_adapter(folder):
    """A LoRA adapter for any of the dense checkpoints."""
    folder.mkdir()
    sizes = {"self_attn.q_proj": (256, 256), "mlp.up_proj": (512, 256), "mlp.down_proj": (256, 512)}
    tensors = {
        f"base_model.model.model.layers.{layer}.{name}.lora_{side}.weight": torch.randn(shape) / 4
        for layer in range(2)
        for name, (n, k) in sizes.items()
        for side, shape in (("A", (8, k)), ("B", (n, 8)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [name.split(".")[1] for name in sizes]
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 2, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def error_of(logits, expected):
    """The relative error of logits or log-probabilities, whose rows may each have any offset."""
    found, expected = (each.float() - each.float().mean(-1, keepdim=True) for each in (logits, expected))
    return float((found - expected).norm() / expected.norm())


def write(name, folder):
    """Writes a checkpoint, and returns the logits that it must give for PROMPT."""
    folder.mkdir(exist_ok=True)
    model = WRITERS[name](folder)
    config = json.loads((path := folder / "config.json").read_text())
    config["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]]
    path.write_text(json.dumps(config))
    return model(PROMPT[None]).logits[0]
