"""What each rank spends on every sample of a stream, beyond the stream's own reading: a checksum and a copy."""

import sys
import time
from itertools import repeat
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

import torch

from benchmarks import harness
from hydraspeed.data.stream import Stream

SAMPLES = {
    "2 kB of text": {"text": "word " * 400},
    "a list of 1,024 tokens": {"input_ids": list(range(1024))},
    "an image of 3 × 224 × 224 floats": (torch.randn(3, 224, 224), 3),
}


def microseconds(stream: Stream, count: int = 256) -> float:
    began = time.process_time()
    stream.take(count)
    return (time.process_time() - began) / count * 1e6


if __name__ == "__main__":
    torch.set_num_threads(1)
    harness.say("Microseconds of a core for each sample")
    for name, sample in SAMPLES.items():
        stream = Stream(repeat(sample), list, 0, name)
        harness.report(name, [microseconds(stream) for _ in range(15)])
