"""`make gpu-kit`: wheels of what the check needs, less what a machine for training has anyway."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from argparse import ArgumentParser
from email import message_from_bytes
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu_check.arguments import ROOT
from benchmarks.gpu_check.dependencies import KIT, TAKEN_FOR_GRANTED, requirements

# With the repository itself.
_MOST_MIB = 64
_GLIBC_MINORS = range(17, 29)


def main() -> None:
    parser = ArgumentParser("gpu-kit", description=__doc__)
    parser.add_argument("--python", default="3.12", help="the GPU machine's version")
    parser.add_argument("--machine", default="x86_64", help="and its processor")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        wheels = _collect(Path(scratch), arguments.python, arguments.machine)
        tracked = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True).stdout
        sources = (ROOT / name for name in tracked.split("\0"))
        mib = sum(path.stat().st_size for path in (*wheels, *sources) if path.is_file()) / 2**20
        if mib > _MOST_MIB:
            sys.exit(f"The kit and the repository would take {mib:.1f} MiB, and {_MOST_MIB} are allowed.")
        KIT.mkdir(exist_ok=True)
        for earlier in KIT.glob("*.whl"):
            earlier.unlink()
        for wheel in wheels:
            shutil.move(wheel, KIT)
    print(
        f"{len(wheels)} wheels for Python {arguments.python} are in {KIT}: {mib:.1f} MiB with the repository."
    )


def _collect(folder: Path, python: str, machine: str) -> list[Path]:
    """pip cannot leave some dependencies out, so they are followed here."""
    markers = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": machine}
    markers |= {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    tags = [f"manylinux2014_{machine}", *(f"manylinux_2_{minor}_{machine}" for minor in _GLIBC_MINORS)]
    target = [f"--python-version={python}", "--only-binary=:all:", *(f"--platform={each}" for each in tags)]
    wanted = [(Requirement(each), "") for each in requirements(with_tests=True, with_hf=True)]
    wheels: dict[str, Path] = {}
    followed = set()
    for requirement, extra in wanted:  # It grows.
        name = canonicalize_name(requirement.name)
        if name in TAKEN_FOR_GRANTED or not (
            requirement.marker is None or requirement.marker.evaluate(markers | {"extra": extra})
        ):
            continue
        if name not in wheels:
            wheels[name] = _wheel(f"{name}{requirement.specifier}", folder / name, target)
        for own in {"", *requirement.extras}:
            if (name, own) not in followed:
                followed.add((name, own))
                wanted += [(each, own) for each in _needs(wheels[name])]
    return list(wheels.values())


def _wheel(requirement: str, folder: Path, target: list[str]) -> Path:
    pip, pinned = (
        [sys.executable, "-m", "pip"],
        ["--no-deps", "-c", str(ROOT / "constraints.txt"), requirement],
    )
    ways = (
        [*pip, "download", *target, "-d", str(folder), *pinned],
        [*pip, "wheel", "-w", str(folder), *pinned],
    )
    download = subprocess.run(ways[0], capture_output=True, text=True)
    # Some have no wheel. One that is built here fits another machine only if it is all Python.
    if download.returncode:
        subprocess.run(ways[1], capture_output=True)
    if not (found := list(folder.glob("*-none-any.whl" if download.returncode else "*.whl"))):
        sys.exit(f"There is no wheel of {requirement} for that machine:\n{download.stderr}")
    return found[0]


def _needs(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as files:
        [name] = (
            each for each in files.namelist() if each.endswith(".dist-info/METADATA") and each.count("/") == 1
        )
        return list(map(Requirement, message_from_bytes(files.read(name)).get_all("Requires-Dist", [])))


if __name__ == "__main__":
    main()
