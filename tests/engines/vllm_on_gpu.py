"""Runs vLLM's own engine, and saves its log-probabilities: FOLDER OUT [SETTINGS]."""

import json
import os
import sys

import torch

from lt_tuner import dispatcher
from tests.engines.checkpoints import PROMPT

# Padded and whole batches, on both sides of the sizes at which vLLM's kernels take over.
BATCHES = (1, 3, 8, 13, 32, 37, 70)


def main(folder, out, settings="{}"):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    settings = json.loads(settings)
    adapter = settings.pop("adapter", None)
    engine = LLM(
        folder,
        skip_tokenizer_init=True,
        max_model_len=128,
        max_num_seqs=72,
        max_num_batched_tokens=settings.pop("tokens", 512),
        max_logprobs=101,
        enable_prefix_caching=False,
        enable_lora=bool(adapter),
        kv_cache_memory_bytes=2**25,
        gpu_memory_utilization=0.01,
        compilation_config={"cudagraph_capture_sizes": [1, 4, 8, 16, 32, 40, 72]},
        **settings,
    )

    def log_probabilities(batch):
        prompts = [{"prompt_token_ids": PROMPT[at : at + 5].tolist()} for at in range(batch)]
        # Each sequence is held to one token, so that two engines see the same inputs.
        sampling = [
            SamplingParams(
                temperature=0, max_tokens=3, logprobs=101, allowed_token_ids=[at + 1], detokenize=False
            )
            for at in range(batch)
        ]
        lora = adapter and LoRARequest("adapter", 1, adapter)
        outputs = engine.generate(prompts, sampling, use_tqdm=False, lora_request=lora)
        return torch.tensor(
            [
                [[step[token].logprob for token in range(101)] for step in each.outputs[0].logprobs]
                for each in outputs
            ]
        )

    torch.save({**{batch: log_probabilities(batch) for batch in BATCHES}, "stats": dispatcher.stats()}, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
