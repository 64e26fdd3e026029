"""A model's layers as vLLM and SGLang hold them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from lt_tuner.problems.problem import round_up
from lt_tuner.workloads.findings import Findings
from lt_tuner.workloads.model.layers import Layer

_MERGED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_GROUP_OF = {member: group for group in _MERGED for member in group}
_CROSS_ATTENTION = ("encoder_attn", "cross_attn", "crossattention")
_VOCABULARY_MULTIPLE = 64


def as_engines_store(layers: Sequence[Layer], findings: Findings) -> Iterator[Layer]:
    for layer in layers:
        if layer.experts or layer.format:
            findings.skip(
                "layer", "of experts or quantised weights, for which engines have kernels of their own"
            )
        else:
            yield layer._replace(
                layout="nt", n=round_up(layer.n, _VOCABULARY_MULTIPLE) if layer.is_head else layer.n
            )


def merged_siblings(layers: Sequence[Layer]) -> list[Layer]:
    groups = defaultdict[object, list[Layer]](list)
    for place, layer in enumerate(layers):
        owner, _, member = layer.name.rpartition(".")
        reads_other_rows = member in ("q_proj", "query") and any(each in owner for each in _CROSS_ATTENTION)
        is_merged = member in _GROUP_OF and not reads_other_rows
        groups[(owner, _GROUP_OF[member], layer.k) if is_merged else place].append(layer)
    return [
        group[0]._replace(n=sum(each.n for each in group), has_bias=any(each.has_bias for each in group))
        for group in groups.values()
    ]
