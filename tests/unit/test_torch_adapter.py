"""torch's private names stay in their adapter, and still mean what it takes them for."""

import ast
import inspect
import re

import pytest
import torch
from torch._inductor import cudagraph_trees
from torch.autograd import forward_ad

from lt_tuner.adapters import pytorch
from lt_tuner.adapters.pytorch import dynamo, inductor
from lt_tuner.errors import NoGpuError
from tests.helpers import ROOT

PRIVATE = re.compile(r"(?!torch\.ops\.)(torch|transformers)\b[\w.]*\.(_[a-zA-Z]|experimental\b)")
ADAPTERS = {"torch": "adapters/pytorch/", "transformers": "adapters/huggingface"}


def private_names(source):
    """Those that are imported, or reached from an import."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {each.asname or each.name: prefix + each.name for each in node.names}
    chains = (ast.unparse(node).partition(".") for node in nodes if isinstance(node, ast.Attribute))
    reached = [f"{imported[root]}.{rest}" for root, _, rest in chains if root in imported]
    return {name for name in (*imported.values(), *reached) if PRIVATE.match(name)}


def test_private_names_are_found_however_they_are_reached():
    source = "import torch\nfrom torch.utils import _pytree\nfrom torch.autograd import forward_ad as ad\n"
    source += "ad._current_level, torch._int_mm, torch.ops.aten._int_mm, torch.__version__, other._name"
    expected = {"torch.utils._pytree", "torch.autograd.forward_ad._current_level", "torch._int_mm"}
    assert private_names(source) == expected


def test_only_the_adapters_use_private_names():
    strays = [
        f"{path.relative_to(ROOT)}: {name}"
        for path in (ROOT / "lt_tuner").rglob("*.py")
        for name in private_names(path.read_text())
        if ADAPTERS[name.partition(".")[0]] not in path.as_posix()
    ]
    assert strays == []


def test_the_names_that_no_import_checks_still_exist():
    assert inspect.isfunction(torch.cuda._lazy_call)  # for the start-up hook, which cannot import the adapter
    tables = {"_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_forward_pre_hooks"}
    assert tables <= vars(torch.nn.Module()).keys()
    assert pytorch.cuda_graph_trees() is cudagraph_trees
    assert callable(cudagraph_trees.reset_cudagraph_trees)
    assert "create_if_none_exists" in inspect.signature(cudagraph_trees.get_manager).parameters
    assert all(hasattr(inductor.config, f"{each}_custom_pre_pass") for each in ("joint", "post_grad"))
    assert inductor.config_patches("reduce-overhead", None)["triton.cudagraphs"]


def test_cuda_names_exist_or_say_that_the_build_has_none():
    if torch.backends.cuda.is_built():
        assert inspect.isbuiltin(pytorch.current_stream)
    else:
        with pytest.raises(NoGpuError, match="built without CUDA"):
            pytorch.current_stream(0)


def test_every_kind_of_observer_is_noticed():
    seen = []

    def look(x):
        seen.append(pytorch.is_observed())
        return x + 1

    x = torch.ones(2)
    look(x)
    torch.vmap(look)(x)
    with forward_ad.dual_level():
        look(x)
    with dynamo.FakeTensorMode():
        look(torch.ones(2))
    assert seen == [False, True, True, True]


def test_a_guard_notices_all_but_the_data():
    x = torch.ones(4, 4)
    matches = pytorch.guard([x])
    assert matches(x * 2)
    assert not any(map(matches, (x.half(), x.T, x[:2], x.to("meta"), x.clone().requires_grad_())))


def test_precision_settings_are_read():
    with pytorch.tf32(True):
        assert pytorch.fp32_precision() == "tf32"
    with pytorch.tf32(False):
        assert pytorch.fp32_precision() == "ieee"


def test_a_library_is_unregistered():
    library = torch.library.Library("lt_tuner_test", "DEF")
    library.define("same(Tensor x) -> Tensor")
    library.impl("same", torch.clone, "CPU")
    assert pytorch.schema_of(torch.ops.lt_tuner_test.same.default).name == "lt_tuner_test::same"
    assert pytorch.has_kernel("lt_tuner_test::same", "CPU")
    pytorch.unregister(library)
    assert not pytorch.has_kernel("lt_tuner_test::same", "CPU")
