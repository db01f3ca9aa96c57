"""Each rank's random generators, as the tensors `random/RANK/GENERATOR`."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hydraspeed.engine.checkpoint.parts import Part
from hydraspeed.engine.checkpoint.reader import Checkpoint
from hydraspeed.engine.engine import Engine


def capture_randomness(engine: Engine) -> dict[str, Part]:
    states = _random_states(engine.exchange.accelerator.rng_state()).items()
    return {f"random/{engine.world.rank}/{name}": Part.whole(state, "this rank") for name, state in states}


def restore_randomness(engine: Engine, checkpoint: Checkpoint) -> None:
    """A rank that the saved run did not have keeps its own, so that no two ranks draw the same numbers."""
    states = checkpoint.read(f"random/{engine.world.rank}/")
    if not states:
        return
    torch.set_rng_state(states["torch"])
    *words, gauss = states["python"].tolist()
    random.setstate((3, tuple(map(int, words)), None if np.isnan(gauss) else gauss))
    *words, position, has_gauss, gauss = states["numpy"].tolist()
    np.random.set_state(("MT19937", np.array(words, dtype=np.uint32), int(position), int(has_gauss), gauss))
    engine.exchange.accelerator.set_rng_state(states.get("cuda"))


def _random_states(of_the_device: Tensor | None) -> dict[str, Tensor]:
    _, words, gauss = random.getstate()
    numpy_state: Any = np.random.get_state()
    states = {
        "torch": torch.get_rng_state(),
        "python": torch.tensor([*words, np.nan if gauss is None else gauss], dtype=torch.float64),
        "numpy": torch.tensor([*numpy_state[1].tolist(), *numpy_state[2:]], dtype=torch.float64),
    }
    return states | ({} if of_the_device is None else {"cuda": of_the_device})
