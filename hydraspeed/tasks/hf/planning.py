"""What `plan` takes for `hf_lm`'s data, where reading it would be of no use or cannot be done."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf.pretrained import Pretrained
from hydraspeed.tasks.notices import notices

_CONTEXT = 2048


@dataclass(frozen=True)
class FullSamples:
    context: int
    sample: Any
    is_uniform = True

    def sample_cost(self, index: int) -> int:
        return self.context

    def __len__(self) -> int:
        return 1 << 20

    def __getitem__(self, index: int) -> Any:
        return self.sample


def assumed_sets(
    model: Pretrained, context: int | None, pack: bool, make: Callable[[int], Any]
) -> dict[str, FullSamples] | None:
    """By split. None if the real data is to be read."""
    longest = min(_CONTEXT, model.max_positions)
    # Packed rows are full in any case, and their corpus may take hours to tokenise.
    reason = "task.pack fills them" if pack and context else _why_no_tokenizer(model)
    if reason is None:
        return None
    notices().note(
        f"The data was not read: every sample is taken to have {context or longest:,} tokens, since {reason}."
    )
    return {"train": FullSamples(context or longest, make(context or longest))}


def _why_no_tokenizer(model: Pretrained) -> str | None:
    try:
        model.tokenizer  # noqa: B018 (it refuses a model that has none)
    except ConfigError:
        return f"{model.name} has no tokenizer that loads"
    return None
