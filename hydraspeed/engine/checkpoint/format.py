"""The files of a checkpoint, and the manifest by which damage to them is found."""

import zlib
from pathlib import Path

# What is not a tensor of the model or the optimizer.
VALUES = "values.pt"


def fingerprint(path: Path) -> dict[str, int]:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
        return {"bytes": file.tell(), "crc32": checksum}
