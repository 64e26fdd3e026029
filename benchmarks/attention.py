"""Times untuned decode attention beside a read of its keys and values: `python -m benchmarks.attention`."""

import tempfile

import torch

from benchmarks import harness, limits
from lt_tuner import dispatcher

# Sequences, new tokens, query heads, key heads, head size, and the filled and the whole length of the cache.
CASES = [
    (1, 1, 32, 8, 128, 256, 512),
    (8, 1, 32, 8, 128, 256, 512),
    (32, 1, 32, 8, 128, 256, 512),
    (1, 1, 32, 8, 128, 8192, 8192),
    (8, 1, 32, 8, 128, 2048, 4096),
    (64, 1, 32, 8, 128, 1024, 2048),
    (1, 1, 28, 4, 128, 32768, 32768),
    (16, 1, 32, 8, 64, 1024, 1536),
    (4, 1, 32, 32, 96, 1024, 1024),
    (4, 1, 8, 4, 256, 2048, 4096),
    (3, 1, 16, 1, 128, 32768, 32768),
    (8, 4, 32, 8, 128, 2048, 4096),
]


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        dispatcher.configure(cache=cache)
        rows = [measure(*case) for case in CASES]
    print(f"\n{harness.machine()}; times in microseconds\n")
    headings = ["batch x tokens", "heads", "size", "filled", "MB", "read", "attention", "over read"]
    harness.print_table(headings, rows)


def measure(
    batch: int, tokens: int, heads: int, kv_heads: int, size: int, filled: int, slots: int
) -> list[object]:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    nbytes = 4 * batch * kv_heads * filled * size
    copies = harness.copies_past_l2(nbytes)
    caches, new = random(copies, 2, batch, kv_heads, slots, size), random(2, batch, tokens, kv_heads, size)
    q, rope = random(batch, tokens, heads, size), dispatcher.RoPE(*random(2, batch, tokens, size))
    position = torch.tensor(filled - tokens, device="cuda")
    mask = torch.arange(slots, device="cuda") <= position + torch.arange(tokens, device="cuda")[:, None]

    def attend(launch: int) -> torch.Tensor:
        return dispatcher.decode_attention(q, *new, *caches[launch % copies], position, mask=mask, rope=rope)

    data = list(torch.randint(256, (copies, nbytes), dtype=torch.uint8, device="cuda"))
    times = harness.gpu_us({"ours": attend, **limits.reads(data)}, copies, rounds=11)
    ours, read = times.pop("ours"), min(times.values())
    shape = [f"{batch}x{tokens}", f"{heads}/{kv_heads}", size, f"{filled} of {slots}", nbytes / 1e6]
    return [*shape, read, ours, ours / read]


if __name__ == "__main__":
    main()
