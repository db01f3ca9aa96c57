"""Which weights are trained, and which modules are in training mode: a task may change both as it goes."""

from collections.abc import Mapping

from torch import nn

Changes = dict[str, dict[str, bool]]


class TrainableState:
    """Only the changes since the model was built are kept, so that a change to the task's code still counts."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_built = self._now()

    def changes(self) -> Changes:
        return {
            kind: {
                name: value for name, value in now.items() if value != self._as_built[kind].get(name, value)
            }
            for kind, now in self._now().items()
        }

    def apply(self, changes: Mapping[str, Mapping[str, bool]]) -> None:
        for name, parameter in self._model.named_parameters():
            if name in changes.get("requires_grad", ()):
                parameter.requires_grad_(changes["requires_grad"][name])
        for name, module in self._model.named_modules():
            if name in changes.get("training", ()):
                module.training = changes["training"][name]

    def _now(self) -> Changes:
        return {
            "requires_grad": {name: each.requires_grad for name, each in self._model.named_parameters()},
            "training": {name: each.training for name, each in self._model.named_modules()},
        }
