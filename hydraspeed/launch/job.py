"""What a launcher runs. Imports no torch, as a login node uses it too."""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from hydraspeed.launch.outcome import Outcome

if TYPE_CHECKING:
    from hydraspeed.launch.rank import Rank


class Job(Protocol):
    """Pickled for the ranks, so what it must remember between attempts lies in its folder."""

    @property
    def folder(self) -> Path: ...

    def check(self) -> bool:
        """Refuse a folder that holds other work. False if this work is finished. Writes nothing."""

    def confirm_finished(self) -> None:
        """Before a new command calls the work done: refuse if its result is gone, or is of other data."""

    def prepare(self) -> None:
        """Set the folder up, before any rank starts."""

    def run(self, rank: "Rank") -> int:
        """The work, on every rank. Returns the signal that it stopped for, or 0 when it is done."""

    def recover(self, outcome: Outcome) -> bool:
        """After a failure, in one process: whether to start the ranks again."""

    def progress(self) -> int:
        """A number that grows with the work that is safely on disk."""

    def conclude(self, outcome: Outcome) -> None:
        """After the last attempt, in one process."""

    def final_message(self, outcome: Outcome) -> str:
        """The result, or what the user can do next: above all, the command that goes on."""


def log_path(folder: Path, rank: int) -> Path:
    return folder / "logs" / f"rank-{rank}.log"
