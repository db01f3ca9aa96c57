"""`export DIR OUT`: the weights of a run's newest checkpoint."""

from pathlib import Path

from hydraspeed.errors import ConfigError
from hydraspeed.tracking.terminal import complain, say
from hydraspeed.train.checkpoints import newest_whole, saved_steps


def export(run: Path, out: Path) -> None:
    paths = _checkpoints_in(run)
    from safetensors.torch import save_file

    from hydraspeed.engine.checkpoint.reader import Checkpoint

    checkpoint = newest_whole(paths, Checkpoint, lambda text: complain(f"Warning: {text}", "yellow"))
    weights = checkpoint.read("model/")
    # safetensors cannot share memory, and a strict load_state_dict wants every name.
    weights |= {name: weights[source].clone() for name, source in checkpoint.values["aliases"].items()}
    if checkpoint.values["extra"]:
        complain(f"Warning: safetensors cannot hold {', '.join(checkpoint.values['extra'])}.", "yellow")
    target = out / "model.safetensors"
    partial = out / ".model.safetensors.partial"
    try:
        out.mkdir(parents=True, exist_ok=True)
        save_file(weights, partial, metadata={"format": "pt"})
        partial.replace(target)
    except OSError as error:
        raise ConfigError(f"Cannot write {target}: {error.strerror}.") from None
    say(f"Wrote the weights after step {checkpoint.values['progress']['steps']} to {target}")


def _checkpoints_in(run: Path) -> list[Path]:
    """Of a run, of the run after a sweep, or of a folder that the library has saved to."""
    if not run.is_dir():
        raise ConfigError(f"{run} is not a folder.")
    if paths := list((saved_steps(run) or saved_steps(run / "train")).values()):
        return paths
    if (run / "latest").is_file():
        return [run / (run / "latest").read_text().strip()]
    if (run / "manifest.json").is_file():
        return [run]
    hint = f" For a multirun, name one job, such as {run / '0'}." if (run / "0").is_dir() else ""
    raise ConfigError(f"{run} holds no checkpoint.{hint}")
