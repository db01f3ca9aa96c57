"""A simulated GPU, on real CPU tensors and real ranks. The fixture `gpus` gives ranks that have one each.

It poses as CUDA and NCCL, so that the product, FSDP2 and torch's optimizers all take their GPU branches. Work runs
at once, with the CPU's kernels and autocast rules; what a GPU would get wrong or refuse raises `Violation`.

| File | Checks |
|---|---|
| `streams` | that a wait orders any two accesses of which one writes |
| `memory` | the same for memory that is freed and handed out again; counts live, cached and pinned bytes |
| `operations` | host against device; counts host synchronisations and launches; rounds as cuDNN's TF32 does |
| `nccl` | types, contiguity, devices, and one order of calls on all ranks |
| `attention` | what CUDA's two ragged kernels take; computes them in plain arithmetic |
| `cuda` | nothing: it puts the others behind torch's names |
"""

from tests.accelerator.cuda import install
from tests.accelerator.memory import allocator, counting
from tests.accelerator.streams import Violation

__all__ = ["Violation", "allocator", "counting", "install"]
