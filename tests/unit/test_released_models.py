"""Models and `state_dict`s that the release stored open whole, and give the outputs that they gave then."""

import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lt_tuner
from lt_tuner import dispatcher
from tests.checkpoint_data import same_bits

FOLDER = Path(__file__).parents[1] / "data" / "released"
CALLS = torch.load(FOLDER / "calls.pt")


def unpickled(name):
    file = FOLDER / name
    return torch.load(file, weights_only=False) if file.suffix == ".pt" else pickle.loads(file.read_bytes())


def check_outputs(layers):
    for name, layer in layers.items():
        inputs, expected = CALLS[name]
        torch.testing.assert_close(layer(*inputs), expected, rtol=1e-4, atol=1e-4)


def flat(state):
    return {key: each.flatten() for key, each in state.items() if each.numel()}


@pytest.mark.parametrize("file", ["quantised.pt", "quantised.pickle"])
def test_a_pickled_quantised_model_opens_whole(file):
    model = unpickled(file)
    assert {*model, "accelerated"} == set(CALLS)
    check_outputs(model)
    assert same_bits(flat(model.state_dict()), flat(load_file(FOLDER / "quantised.safetensors")))
    assert model["head"] is model["embedding"].table
    assert model["fp8"].quantize_x is model["experts"].quantize_x is True


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_of_every_format_is_loaded(assign):
    model = unpickled("quantised.pt")
    for tensor in model.buffers():
        tensor.view(-1).view(torch.uint8).zero_()
    model.load_state_dict(load_file(FOLDER / "quantised.safetensors"), assign=assign)
    check_outputs(model)


@pytest.mark.parametrize("name", ["q4k", "q6k", "nvfp4", "fp8", "fp8_tensor", "fp8_blocks"])
def test_a_layer_is_made_from_its_state_dict(name):
    kind = getattr(lt_tuner, f"{name.partition('_')[0].upper()}Linear")
    state = load_file(FOLDER / "quantised.safetensors")
    own = {key.removeprefix(f"{name}."): each for key, each in state.items() if key.startswith(f"{name}.")}
    check_outputs({name: kind(**own)})


@torch.no_grad()
def test_a_pickled_accelerated_model_is_still_routed():
    model = unpickled("accelerated.pt")
    dispatcher.stats(reset=True)
    check_outputs({"accelerated": model})
    assert dispatcher.stats()["misses"] == 2
    assert type(lt_tuner.restore(model)[0]) is torch.nn.Linear
