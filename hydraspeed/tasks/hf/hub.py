"""One commit of a model on the Hugging Face Hub, as a folder in the Hub's cache. Imports no torch."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from hydraspeed.errors import ConfigError

# All that a tokenizer of transformers may read. The library's own download asks the Hub at each load.
TOKENIZER_FILES = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "*.jinja"),
    *("*vocab*.json", "vocab.txt", "merges.txt", "dict.txt", "bpe.codes", "tekken.json"),
    *("*.model", "tokenizer.model.*", "*.tiktoken", "*.spm", "*.tokenizer"),
    *("emoji.json", "normalizer.json", "byte_maps.json", "word_shape.json", "word_pronunciation.json"),
)


class HubModel:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        # False on the ranks for which another has filled the cache.
        self.downloads = True
        self.pin(revision)

    def pin(self, revision: str | None) -> None:
        if revision is not None and not (isinstance(revision, str) and revision):
            raise ConfigError(
                f"task.revision: must be a branch, a tag or a commit, not {revision!r}. Quote one that looks like "
                "a number, as in \"task.revision='1.0'\"."
            )
        self.revision = revision
        vars(self).pop("folder", None)

    @cached_property
    def folder(self) -> Path:
        """It has the commit's name, and the files that have been fetched."""
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        cached = not self.downloads and try_to_load_from_cache(
            self.name, "config.json", revision=self.revision
        )
        if isinstance(cached, str):
            return Path(cached).parent
        try:
            # The Hub is not asked about a commit that is cached. Where it cannot be reached, the cache answers.
            return Path(hf_hub_download(self.name, "config.json", revision=self.revision)).parent
        except errors.RevisionNotFoundError:
            raise ConfigError(
                f"task.revision: {self.name} has no branch, tag or commit '{self.revision}' on the Hugging Face Hub."
            ) from None
        except errors.GatedRepoError:
            reason = "it is gated. Ask for access on its page, and run `hf auth login` or set HF_TOKEN."
        except errors.RepositoryNotFoundError:
            reason = "there is no such model. For a private one, run `hf auth login` or set HF_TOKEN."
        except errors.LocalEntryNotFoundError:
            reason = f"the Hub cannot be reached, and the cache lacks it. {self.way_to_fetch(self.revision)}"
        except errors.EntryNotFoundError:
            reason = "it has no config.json."
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"task.model: cannot load {self.name}, which is not a folder, from the Hugging Face Hub: {reason}"
        )

    @property
    def commit(self) -> str:
        return self.folder.name

    def commit_under(self, variables: Mapping[str, str]) -> str:
        """Asked in a process of its own, since the client reads its address and its cache's as it is imported."""
        if re.fullmatch("[0-9a-f]{40}", self.revision or ""):
            return str(self.revision)
        done = subprocess.run(
            [sys.executable, "-m", __name__, self.name, self.revision or ""],
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
        )
        answer = done.stdout.strip()
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise ConfigError(answer or f"task.model: cannot ask the Hub about {self.name}: {cause}")
        return answer

    def fetch(self, patterns: Sequence[str]) -> None:
        """The client keeps a commit's list of files, so it asks only for those that exist and are not cached."""
        from huggingface_hub import is_offline_mode, snapshot_download

        if self.downloads and not is_offline_mode():
            snapshot_download(self.name, revision=self.commit, allow_patterns=list(patterns))

    def way_to_fetch(self, revision: str | None) -> str:
        option = f" --revision {revision}" if revision else ""
        return f"For a machine that is offline, fill its cache with: hf download {self.name}{option}"


if __name__ == "__main__":
    try:
        print(HubModel(sys.argv[1], sys.argv[2] or None).commit)
    except ConfigError as refusal:
        print(refusal)
        sys.exit(1)
