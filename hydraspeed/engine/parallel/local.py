"""One rank, whose gradient is the mean already."""

from hydraspeed.comm.world import Flags
from hydraspeed.engine.parallel.strategy import Reducer


class LocalReducer(Reducer):
    @property
    def grads_are_the_mean(self) -> bool:
        return True

    def assign_grads(self, agreed: Flags) -> None:
        for entry in self.entries:
            gradient = entry.parameter.grad
            entry.used = gradient is not None
            if gradient is not None and gradient.is_sparse:
                entry.parameter.grad = gradient.coalesce()
