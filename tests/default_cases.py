"""Problems for the untuned defaults of any operation in the registry, and the calls that users make."""

import random
from contextlib import suppress
from functools import cache
from itertools import pairwise, product

import torch

from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.errors import InputError, UnsupportedError
from lt_tuner.ops import OPERATIONS
from lt_tuner.problems.problem import BITS, EPILOGUES, SCALE_MODES
from lt_tuner.solvers.base import Plan
from tests.helpers import problem

USUAL, MANY_ROWS = (12, 272, 1024), (40, 272, 1024)
ATTENTIONS = ("3/1 norm rope mask", "2/2 rope interleaved bias soft_cap sinks", "7/1 read_only mask per_head")
OPTIONS = {
    "dtype": tuple(BITS),
    "out_dtype": ("fp32",),
    "scale_mode": SCALE_MODES,
    "scale_layout": ("tiled",),
    "layout": ("nn", "nt", "tn", "tt"),
    "epilogue": tuple(EPILOGUES),
    "fusion": (
        "norm",
        "residual",
        "norm silu",
        "gelu residual",
        "addend",
        "siblings",
        "norm g128_desc_act+q8_0 silu",
        "q4_k+q5_0+g64 swiglu_oai",
        *ATTENTIONS,
    ),
    "batch": (3,),
    "experts": (1, 2, 9),
    "top_k": (1, 2),
}
# For the operations that have no problem without options.
STARTS = (
    {},
    {"fusion": "residual"},
    {"experts": 5},
    {"experts": 5, "top_k": 3},
    {"fusion": "4/2"},
    {"fusion": "q5_0+g32 silu"},
)
LADDERS = ((1, 4, 12, 24, 48, 160, 640), (8, 64, 512, 4096), (16, 256, 1024, 4096))


def made(op, sizes, options):
    """The problem, or None if the operation has no such."""
    if options.get("fusion") == "siblings":
        options = {
            **options,
            "fusion": f"{sizes[1] // 24 * 8}+{sizes[1] // 24 * 8}+{sizes[1] - sizes[1] // 24 * 16}",
        }
    m, n, k = sizes
    if op == "decode_attention":  # which has few tokens and short heads
        m, k = min(m, 8), min(k, 128)
    for shape, extra in (((m, n, k), {"dim": 1}), ((m, n, k), {}), ((m, k), {})):
        with suppress(InputError):
            found = problem(shape, op=op, **options, **extra)
            # cuBLASLt's formats for Blackwell have only a float64 fallback on other cards.
            needs_blackwell = op == "scaled_matmul" and found.scale_mode in ("mxfp8", "nvfp4")
            return found if found.op == op and not needs_blackwell else None
    return None


@cache
def option_sets(op):
    """Each value of each option that the operation takes, and some of them together."""
    start = next(each for each in STARTS if made(op, USUAL, each))
    singles = [{name: value} for name, values in OPTIONS.items() for value in values]
    singles = [
        each for each in singles if made(op, USUAL, start | each) not in (None, made(op, USUAL, start))
    ]
    dice = random.Random(op)
    mixed = [dice.choice(singles) | dice.choice(singles) | dice.choice(singles) for _ in singles]
    found = {made(op, USUAL, start | each): start | each for each in ({}, *singles, *mixed)}
    return [options for kind, options in found.items() if kind]


def least_sizes(op):
    """Each size at 1 and at 2, or at the least that the operation takes, alone and together."""
    dice, found = random.Random(op), []
    for sizes in product((1, 2, 12, 40, 152), (1, 2, 272), (1, 2, 1024)):
        choices = option_sets(op)
        for options in (choices[0], *dice.sample(choices, min(2, len(choices)))):
            ks = (sizes[2], *(each * sizes[2] for each in (16, 64, 256) if sizes[2] < 3))
            found.append(next(filter(None, (made(op, (*sizes[:2], k), options) for k in ks)), None))
    return list(dict.fromkeys(filter(None, found)))


def default_of(tuned, device):
    """The name of the solver that serves it untuned and that solver's config, or None for torch."""
    operation = OPERATIONS[tuned.op]
    tuned = operation.untuned_form(tuned)
    for name, solver in operation.solvers_for(tuned).items():
        with suppress(UnsupportedError):
            if config := solver.default(tuned, device):
                return name, config
    return None


def around_switches(op, device):
    """The sizes on both sides of each change of solver or kernel along M, N or K, for all options."""

    @cache
    def way(tuned):
        name, config = default_of(tuned, device) or (None, {})
        return name, config.get("kernel")

    def switches(problems):
        if len(problems) < 2 or way(problems[0]) == way(problems[-1]):
            return []
        middle = len(problems) // 2
        return (
            problems if len(problems) == 2 else switches(problems[: middle + 1]) + switches(problems[middle:])
        )

    def along(axis, sizes, base, options):
        return [
            each for size in sizes if (each := made(op, (*base[:axis], size, *base[axis + 1 :]), options))
        ]

    found, dice = [], random.Random(op)
    for options, (axis, ladder) in product(option_sets(op), enumerate(LADDERS)):
        base = dice.choice((USUAL, MANY_ROWS))
        for low, high in pairwise(ladder):
            found += switches(along(axis, range(low, high + 1, low // 2 if axis else 1), base, options))
        found += along(axis, [base[axis] + dice.choice((1, 16))], base, options)  # alignment switches too
    return list(dict.fromkeys(found))


def amid_nan(tensor, offset=0, gap=0, transposed=False):
    """The same values in other memory, with all bits set before, after and between them."""
    if not tensor.dim() or (tensor.dim() < 2 and (gap or transposed)):
        return tensor
    order = list(range(tensor.dim()))
    if tensor.dim() > 1 and (tensor.stride(-1) > 1) != transposed:
        order[-2:] = order[:-3:-1]
    stored, size = tensor.permute(order), tensor.element_size()
    shape = (*stored.shape[:-1], stored.shape[-1] + gap // size)
    nbytes = torch.Size(shape).numel() * size
    memory = torch.full((nbytes + 8192,), 255, dtype=torch.uint8, device=tensor.device)
    rows = memory[4096 + offset * size :][:nbytes].view(tensor.dtype).view(shape)
    return rows[..., : stored.shape[-1]].copy_(stored).permute(order)


VIEWS = {"dense": {}, "offset": {"offset": 1}, "padded": {"gap": 16}, "transposed": {"transposed": True}}


def as_called(tuned, view, place, before=lambda: None):
    """The public call as a plan, with that view of the tensor at `place`. `out=` counts as the last."""

    def run(out, operands, workspace):
        function, options, own = OPERATIONS[tuned.op].example(tuned, operands)
        chosen = place % (len(own) + 1)
        tensors = [amid_nan(each, **VIEWS[view] if at == chosen else {}) for at, each in enumerate(own)]
        before()
        result = DISPATCHER.dispatch(function, options, tensors, None)
        if chosen == len(tensors):
            target = amid_nan(torch.empty_like(result), **VIEWS[view])
            target.fill_(torch.nan if target.is_floating_point() else -77)
            result = DISPATCHER.dispatch(function, options, tensors, target)
        for at in range(function.written):
            own[at].copy_(tensors[at])
        out.copy_(result.reshape(out.shape))

    return Plan(run, view)
