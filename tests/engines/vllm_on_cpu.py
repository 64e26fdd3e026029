"""Loads, shards and compiles a model with vLLM on a CPU, and saves its logits: FOLDER OUT [SETTINGS].

vLLM's wheel has no CPU kernels, so the platform, the worker and attention are stand-ins, and the plugin is
told that the CPU is a Hopper card.
"""

import json
import os
import sys
from collections import Counter
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

from tests.engines.checkpoints import PROMPT


class Cpu(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key, dist_backend = "CPU", "gloo"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_punica_wrapper(cls):
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"


@torch.library.custom_op("tests::attention", mutates_args=())
def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, size: int, scale: float) -> torch.Tensor:
    heads = (each.float().unflatten(1, (-1, size)).transpose(0, 1) for each in (q, k, v))
    result = F.scaled_dot_product_attention(*heads, is_causal=True, scale=scale, enable_gqa=True)
    return result.transpose(0, 1).flatten(1).to(q.dtype).contiguous()


attention.register_fake(lambda q, *_: q.new_empty(q.shape))


def stand_in_for_kernels():
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.quantization import auto_awq

    def build(self, num_heads, head_size, scale, *_, **__):
        torch.nn.Module.__init__(self)
        self.size, self.scale = head_size, scale

    Attention.__init__, Attention.process_weights_after_loading = build, lambda *_: None
    Attention.forward = lambda self, q, k, v: attention(q, k, v, self.size, self.scale)
    rows = next(
        each for each in linear._POSSIBLE_FP8_KERNELS[PlatformEnum.CUDA] if "ChannelWise" in each.__name__
    )
    rows.is_supported = classmethod(lambda *_: (True, None))
    linear._POSSIBLE_FP8_KERNELS[PlatformEnum.OOT] = [rows]
    FixFunctionalizationPass.__call__ = lambda *_: None  # which knows only the CUDA operators
    auto_awq.current_platform = SimpleNamespace(is_cpu=lambda: True, is_xpu=lambda: False)  # as on Hopper
    for name in ("empty_cache", "synchronize"):
        setattr(torch.accelerator, name, lambda *_: None)


def start_worker(folder, settings):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model
    from vllm.v1.worker.worker_base import WorkerBase

    from lt_tuner.integrations.vllm import register

    class Worker(WorkerBase):
        def load_model(self):
            self.model = get_model(vllm_config=self.vllm_config)

        def get_model(self):
            return self.model

    register()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    config = EngineArgs(
        folder,
        skip_tokenizer_init=True,
        max_model_len=128,
        max_num_batched_tokens=128,
        max_num_seqs=4,
        tensor_parallel_size=ranks,
        distributed_executor_backend="external_launcher" if ranks > 1 else "uni",
        compilation_config={
            "splitting_ops": ["tests::attention"],
            "cudagraph_mode": "NONE",
            "compile_sizes": [],
            "pass_config": {
                "fuse_rope_kvcache_cat_mla": False,
                "fuse_norm_quant": False,
                "fuse_act_quant": False,
            },
        },
        **settings,
    ).create_engine_config()
    with set_current_vllm_config(config):
        store = "env://" if ranks > 1 else f"file://{sys.argv[2]}.store"
        init_distributed_environment(ranks, rank, store, rank, "gloo")
        ensure_model_parallel_initialized(ranks, 1)
        worker = Worker(config, rank, rank, store)
        worker.device = torch.device("cpu")
        worker.load_model()
    return worker


def logits_and_calls(worker, tokens):
    from vllm.forward_context import set_forward_context

    from lt_tuner.dispatcher.core import DISPATCHER

    before = DISPATCHER.counts.misses()
    with torch.inference_mode(), set_forward_context(None, worker.vllm_config):
        hidden = worker.model(PROMPT[:tokens].clone(), torch.arange(tokens))
        logits = worker.model.compute_logits(hidden)
    calls = Counter()
    for kind, count in (DISPATCHER.counts.misses() - before).items():
        calls[f"{kind.problem.op} {kind.problem.fusion}".strip()] += count
    return logits, dict(calls)


def reload(worker, folder):
    from safetensors.torch import load_file
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import reload

    with set_current_vllm_config(worker.vllm_config):
        reload.initialize_layerwise_reload(worker.model)
        worker.model.load_weights(load_file(f"{folder}/model.safetensors").items())
        reload.finalize_layerwise_reload(worker.model, worker.model_config)


def main(folder, out, settings="{}"):
    vllm.platforms._current_platform = Cpu()
    stand_in_for_kernels()
    from lt_tuner.integrations.vllm import worker

    worker._is_nvidia = worker._is_hopper = lambda device: True
    settings = json.loads(settings)
    other = settings.pop("reload", None)
    engine = start_worker(folder, settings)
    results = {tokens: logits_and_calls(engine, tokens) for tokens in (len(PROMPT), 5)}
    if other:
        reload(engine, other)
        results["reloaded"] = logits_and_calls(engine, 5)
    results["bytes"] = sum(each.nbytes for each in engine.model.parameters())
    repr(engine.vllm_config.compilation_config)  # as vLLM logs it
    if not engine.rank:
        torch.save(results, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
