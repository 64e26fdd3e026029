"""Models and `state_dict`s that the release stored open whole, and give the outputs that they gave then."""

import io
import pickle
import pickletools
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from safetensors.torch import load_file

import lt_tuner
from lt_tuner import dispatcher
from tests.checkpoint_data import same_bits
from tests.helpers import python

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
def test_pickled_weights_norms_and_bound_forwards_open_whole():
    stored = unpickled("others.pt")
    x, (conv1d, expected) = stored["x"], stored["conv1d"]
    kinds = lt_tuner.Q4KWeight, lt_tuner.Q6KWeight, dispatcher.FP8Weight, dispatcher.NVFP4Weight
    torch.save(stored["weights"], file := io.BytesIO())
    weights = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for weight, kind, product in zip(weights, kinds, stored["products"], strict=True):
        assert (type(weight), weight.quantize_x) == (kind, False)
        torch.testing.assert_close(dispatcher.fused_linear(x, weight, norm=stored["norm"]), product)
    with pytest.raises(lt_tuner.UnsupportedError, match="without the scales"):
        weights[0].stored()
    assert conv1d.kept == conv1d.forward
    torch.testing.assert_close(conv1d(x), expected)
    assert (stored["config"].stock, stored["config"]._experts_implementation) == ("stock", "lt_tuner")


@pytest.mark.parametrize(
    ("module", "name", "now"),
    [
        ("dispatcher.modules", "_new_routed", "accelerate:_new_routed"),
        ("integrations.accelerate", "_router_forward", "accelerate:_router_forward"),
        ("integrations.layers.compressed_tensors", "forward", "compressed_tensors:_compressed_forward"),
        ("integrations.layers.foreign", "_compressed_tensors_fp8", "foreign:_compressed_tensors_fp8"),
    ],
)
def test_functions_that_pickles_name_are_found(module, name, now):
    found = pickle.loads(f"clt_tuner.{module}\n{name}\n.".encode())
    assert found is resolve_name(f"lt_tuner.nn.{now}")


def test_old_modules_are_served_before_anything_of_ours_is_imported_and_without_torch():
    script = """
import pickle, sys
import lt_tuner.integrations.layers.linear
assert "torch" not in sys.modules
print(type(pickle.load(open(sys.argv[1], "rb"))["experts"]).__name__)
"""
    done = python("-c", script, FOLDER / "quantised.pickle")
    assert done.stdout.split() == ["QuantizedExperts"], done.stderr


def test_new_pickles_of_layers_name_only_the_package():
    layers = unpickled("quantised.pt"), unpickled("accelerated.pt"), unpickled("others.pt")["config"]
    names = [text for op, text, _ in pickletools.genops(pickle.dumps(layers, 2)) if op.name == "GLOBAL"]
    assert {each.split()[0] for each in names if each.startswith("lt_tuner")} == {"lt_tuner"}


@torch.no_grad()
def test_a_pickled_accelerated_model_is_still_routed():
    model = unpickled("accelerated.pt")
    dispatcher.stats(reset=True)
    check_outputs({"accelerated": model})
    assert dispatcher.stats()["misses"] == 2
    assert type(lt_tuner.restore(model)[0]) is torch.nn.Linear
