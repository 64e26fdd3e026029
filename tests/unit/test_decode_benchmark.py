"""The steps of benchmarks/decode.py, which are replayed thousands of times on one cache."""

import pytest
import torch

from benchmarks.decode_cases import CACHED_TOKENS, Case, decoded, step_of
from lt_tuner import quantize
from lt_tuner.checks.bench import random_prompt, weight_bytes
from tests.models import tiny_model, wide_model


@pytest.mark.parametrize(("tokens", "cached"), [(1, CACHED_TOKENS), (200, 0)])
@torch.no_grad()
def test_every_replay_gives_the_logits_of_the_whole_sequence(tokens, cached):
    model = tiny_model("llama")
    step = step_of(model, Case("llama", 2, tokens))
    ids = torch.cat([random_prompt(model, 2, cached), random_prompt(model, 2, tokens)], 1)
    for _ in range(3):
        torch.testing.assert_close(step(), model(ids).logits[:, -1:])


@torch.no_grad()
def test_a_quantised_step_agrees_with_its_decoded_model_at_every_replay():
    model, case = quantize(wide_model("llama"), "q4k", layers="*_proj"), Case("llama", 2, 1, "q4k")
    step, expected = step_of(model, case), step_of(decoded(model, torch.float64), case)()
    for _ in range(2):
        torch.testing.assert_close(step(), expected.float())
    assert weight_bytes(model) < weight_bytes(wide_model("llama")) / 4
