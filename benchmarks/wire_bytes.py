"""The bytes that a rank sends in one step, counted by the kernel."""

import os
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

import torch
import torch.distributed as dist

import hydraspeed
from benchmarks import harness
from benchmarks.contenders import through_engine

CPU = torch.device("cpu")
# Where tcpi_bytes_sent and tcpi_bytes_retrans lie in Linux's struct tcp_info.
_BYTES_SENT_OFFSET = 200


def bytes_by_connection() -> dict[tuple[object, object], int]:
    """What each of this process's TCP sockets has sent so far, by its two ends."""
    dist.barrier()
    counts = {}
    for descriptor in (each for each in Path("/proc/self/fd").iterdir() if each.is_socket()):
        # A socket that only listens has no other end.
        with suppress(OSError), socket.socket(fileno=os.dup(int(descriptor.name))) as handle:
            if handle.family in (socket.AF_INET, socket.AF_INET6) and handle.type == socket.SOCK_STREAM:
                info = handle.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 256)
                sent, resent = struct.unpack_from("QQ", info, _BYTES_SENT_OFFSET)
                counts[handle.getsockname(), handle.getpeername()] = sent - resent
    return counts


def kernel_bytes() -> int:
    return sum(bytes_by_connection().values())


def per_step(step: Callable[[torch.Tensor], object]) -> int:
    step(harness.tokens(0, CPU))
    before = kernel_bytes()
    step(harness.tokens(1, CPU))
    return kernel_bytes() - before


def transformer_bytes(**options: object) -> int:
    return per_step(through_engine("hydraspeed", harness.transformer(CPU), **options))


def embedding_bytes(sparse: bool) -> int:
    table = torch.nn.Embedding(200_000, 64, sparse=sparse)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    engine, *_ = hydraspeed.initialize(model=table, optimizer=optimizer, config={"train_batch_size": 128})

    def step(_: torch.Tensor) -> None:
        engine.backward(engine(torch.arange(64) * 1000 + dist.get_rank()).square().mean())
        engine.step()

    return per_step(step)


def against_a_ring() -> None:
    model, ranks = harness.transformer(CPU, width=192), dist.get_world_size()
    ring = 2 * (ranks - 1) / ranks * 2 * sum(parameter.numel() for parameter in model.parameters())
    sent = per_step(through_engine("hydraspeed", model, wire="fp16"))
    harness.report(f"fp16 on {ranks} ranks, against 2(N-1)/N of the gradient", [sent / ring], at_most=1.05)


def main() -> None:
    if not harness.is_rank():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        for ranks in (2, 4, 8):
            harness.launch("benchmarks.wire_bytes", ranks=ranks)
        return
    harness.join()
    if dist.get_world_size() == 2:
        against_fp32()
    against_a_ring()


def against_fp32() -> None:
    full = transformer_bytes()
    harness.say(f"Bytes sent by a rank in one step: {full:,} in fp32. Against that")
    for wire, most in (("fp16", 0.55), ("bf16", 0.55), ("int8", 0.28)):
        harness.report(wire, [transformer_bytes(wire=wire) / full], at_most=most)
    harness.report(
        "two passes over a retained graph", [transformer_bytes(retained=True) / full], at_most=1.05
    )
    sparse = embedding_bytes(sparse=True) / embedding_bytes(sparse=False)
    harness.report("64 of 200,000 embedding rows, against dense", [sparse], at_most=0.02)


if __name__ == "__main__":
    main()
