"""The methods that a task on a Hugging Face model has beyond a user's task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from torch import nn

from hydraspeed.tasks.hf.hub import HubModel
from hydraspeed.tasks.tensor_files import LazyTensor


@runtime_checkable
class PretrainedTask(Protocol):
    """What `hf_lm` offers beyond the public methods, for models that are large or mostly frozen."""

    def task_defaults(self) -> tuple[float, tuple[str, str]]:
        """A factor for the usual learning rate, and the metric to monitor with its direction."""

    def plan_for(self, device_type: str) -> None:
        """From now on it runs on fake CPU tensors: it reads no weights, and takes the way that it would there."""

    def set_compiled(self, is_compiled: bool) -> None:
        """Whether the model's blocks are, and so its loss should be."""

    def find_shortcuts(self, model: nn.Module) -> None:
        """Make the trial passes now that its first one would begin with."""

    def hub_model(self) -> HubModel | None:
        """None for a folder."""

    def fetch_hub_files(self) -> None:
        """All that a run will read."""

    def build_deferred_model(self) -> nn.Module:
        """Its weights may stay in their files until the engine places them."""

    def provenance(self) -> dict[str, Any]:
        """What a checkpoint keeps for the export. With a `base`, which is their checksum, it omits frozen weights."""

    def check_export(self, provenance: dict[str, Any], merge: bool) -> None:
        """Refuse before anything is written."""

    def export_lazily(
        self, weights: Mapping[str, LazyTensor], provenance: dict[str, Any], out: Path, merge: bool
    ) -> Path:
        """Returns the file that has the weights."""
