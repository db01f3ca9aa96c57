"""An export's folder: what may be replaced there, and the replacing, once the new export is whole."""

import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from hydraspeed.engine.checkpoint.format import fingerprint
from hydraspeed.errors import ConfigError
from hydraspeed.files import read_json, write_json
from hydraspeed.migrations import require_known
from hydraspeed.stored import FORMAT

# For each file of the export, the fingerprints by which it is known to be ours.
RECEIPT = ".hydraspeed-export.json"
_TEMPORARY = re.compile(
    r"\.(hydraspeed-export(\.json)?|(adapter_)?model\.safetensors)\.[0-9a-f]{32}", re.ASCII
)
# What a loader would read together with the export, even where the export has no file of that name.
_WEIGHTS = (
    *("model.safetensors*", "model-*.safetensors", "consolidated*.safetensors", "pytorch_model*.bin*"),
    *("adapter_model.safetensors", "adapter_model.bin", "adapter_config.json"),
)
_SETTINGS = (
    *("config.json", "generation_config.json", "*processor_config.json", "quantize_config.json"),
    *(
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",
        "tekken.json",
        "vocab.json",
        "merges.txt",
    ),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
)


class ExportFolder:
    def __init__(self, path: Path, force: bool, sources: Iterable[Path]) -> None:
        """`sources` are the files and folders that the run was made from. A model among them is never touched."""
        self.path, self._force = path, force
        self._base = {
            place
            for source in sources
            for file in _model_files(source)
            # Both the link and what it leads to.
            for place in (file.parent.resolve() / file.name, file.resolve())
        }
        real = path.resolve()
        if any(
            each.name.startswith("models--") and (each / "blobs").is_dir() for each in (real, *real.parents)
        ):
            raise ConfigError(
                f"{path} is in the Hugging Face Hub's cache of base models. Choose another folder."
            )
        if any(file.parent == real and _matches(file.name, _WEIGHTS) for file in self._base):
            raise self._holds_the_base()

    @contextmanager
    def staging(self, only_if_vacant: bool = False) -> Iterator[Path]:
        """Gives an empty folder, whose files take the earlier export's place if the block ends without an error."""
        with ExitStack() as stack:
            if not self.path.exists():
                self.path.mkdir(parents=True)
                stack.callback(_remove_if_empty, self.path)
            stack.enter_context(self._locked())
            ours = self._earlier_export()
            others = self._other_models(ours)
            if only_if_vacant and (ours or others):
                raise FileExistsError
            self._require_force(others)
            for path in self.path.iterdir():
                if _TEMPORARY.fullmatch(path.name):  # Of an export that was killed.
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            # Inside the folder, which may be a mount point, or all that the user can write to.
            (new := self.path / f".hydraspeed-export.{uuid.uuid4().hex}").mkdir()
            stack.callback(shutil.rmtree, new, ignore_errors=True)
            yield new
            self._publish(new)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        handle = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            with suppress(OSError):  # Some file systems lock no folders.
                try:
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise ConfigError(f"Another export is writing to {self.path}. Let it end.") from None
            yield
        finally:
            os.close(handle)

    def _publish(self, new: Path) -> None:
        files = {name: [fingerprint(new / name)] for name in _files_in(new)}
        # Looked at again, since writing a large model takes minutes.
        ours = self._earlier_export()
        taken = {name for name in files if os.path.lexists(self.path / name)}
        others = self._other_models(ours) | (taken - ours.keys())
        for path in (self.path / name for name in {*others, *ours, *files}):
            if path.parent.resolve() / path.name in self._base:
                raise self._holds_the_base()
            if path.is_dir() and not path.is_symlink():
                raise ConfigError(f"{path} is a folder, where the export has a file. Move it.")
        self._require_force(others)
        for name in files:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        # After a kill from here on, each file is still known to be ours. The weights are the first to go and the
        # last to come, so nothing loads that is a mixture of two exports.
        self._write_receipt(ours | {name: own + ours.get(name, []) for name, own in files.items()})
        for name in sorted({*ours, *others}, key=_holds_weights, reverse=True):
            (self.path / name).unlink()
        for name in sorted(files, key=_holds_weights):
            (new / name).replace(self.path / name)
        self._write_receipt(files)
        for folder in sorted(
            {up for name in (*ours, *others) for up in Path(name).parents[:-1]}, reverse=True
        ):
            _remove_if_empty(self.path / folder)

    def _write_receipt(self, files: dict[str, list[Any]]) -> None:
        write_json(self.path / RECEIPT, {"format": FORMAT, "files": files})

    def _earlier_export(self) -> dict[str, list[Any]]:
        """Its files that are still as they were written. One that was edited has become the user's."""
        try:
            receipt = read_json(self.path / RECEIPT)
        except ConfigError:
            return {}
        require_known(receipt.get("format", FORMAT), self.path / RECEIPT)
        listed = receipt.get("files")
        return {
            name: known
            for name, known in (listed if isinstance(listed, dict) else {}).items()
            if (path := self.path / name).is_file()
            and not path.is_symlink()
            and path.resolve().is_relative_to(self.path.resolve())
            and isinstance(known, list)
            and fingerprint(path) in known
        }

    def _other_models(self, ours: dict[str, Any]) -> set[str]:
        """Their files. Settings that the user has added to an export of ours are meant for it, and stay."""
        names = {path.name for path in self.path.iterdir() if not path.is_dir()} - ours.keys()
        weights = {name for name in names if _matches(name, _WEIGHTS)}
        if ours and not weights:
            return set()
        templates = (self.path / "additional_chat_templates").glob("*.jinja")
        settings = {name for name in names if _matches(name, _SETTINGS)}
        return weights | settings | ({str(each.relative_to(self.path)) for each in templates} - ours.keys())

    def _require_force(self, names: set[str]) -> None:
        if names and not self._force:
            listed = ", ".join(sorted(names)[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
            raise ConfigError(
                f"{self.path} holds files that the export would overwrite or be mixed up with, and hydraspeed "
                f"cannot tell that it wrote them: {listed}. Choose another folder, or add --force to delete them."
            )

    def _holds_the_base(self) -> ConfigError:
        return ConfigError(
            f"{self.path} holds the base model that this run began with. Choose another folder."
        )


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _holds_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin", ".pt"))


def _model_files(source: Path) -> list[Path]:
    with suppress(OSError, ValueError):
        if source.is_file():
            return [source]
        return [each for each in source.iterdir() if _matches(each.name, (*_WEIGHTS, *_SETTINGS))]
    return []


def _files_in(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()]


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
