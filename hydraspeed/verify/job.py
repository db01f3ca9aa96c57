"""`verify` as a job for a launcher, in a folder that is deleted afterwards."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydraspeed.config.engine import CommSettings
from hydraspeed.config.schema import Settings
from hydraspeed.files import read_json, write_json
from hydraspeed.launch.outcome import Outcome

if TYPE_CHECKING:
    from hydraspeed.launch.rank import Rank
    from hydraspeed.verify.steps import Finding


@dataclass
class VerifyJob:
    settings: Settings

    @property
    def folder(self) -> Path:
        return Path(self.settings.output_dir)

    @property
    def verdict(self) -> dict[str, Any]:
        return read_json(self.folder / "verdict.json")

    def check(self) -> bool:
        return not self.verdict

    def confirm_finished(self) -> None:
        pass

    def prepare(self) -> None:
        pass

    def run(self, rank: "Rank") -> int:
        from hydraspeed.verify.dropout import without_dropout
        from hydraspeed.verify.steps import STEPS, Comparison

        self.settings = self.settings.on_devices(rank.world.have_bf16())
        plan = self.settings.batch.plan(rank.world.size)
        rank.events.note(
            f"Comparing {STEPS} steps of {plan.size} samples (mbs {plan.mbs}, gas {plan.gas}, {plan.ranks} ranks, "
            f"stage {self.settings.zero.stage}, {self.settings.precision}, "
            f"{self.settings.for_engine().wire_type} on the wire) with plain PyTorch, without dropout."
        )
        with without_dropout():
            finding = Comparison(self.settings, rank).run()
            name, error, allowed = finding.difference
            figures = f"the {finding.of} of {name} differs by {error:.2g} in step {finding.step}"
            figures += f", and {allowed:.2g} is allowed"
            if finding.difference.is_mismatch:
                text = f"Mismatch: {figures}.\n{finding.split_fault or self._find_setting(finding, rank)}"
            else:
                text = f"Verified: the gradients and updates are plain PyTorch's. At most, {figures}."
        if finding.is_random:
            rank.events.warn(
                "The task draws random numbers beside dropout. So plain PyTorch was given the same split, and whether "
                "the split changes the result was not checked."
            )
        if rank.world.rank == 0:
            write_json(
                self.folder / "verdict.json", {"matches": not finding.difference.is_mismatch, "text": text}
            )
        rank.world.barrier()
        return 0

    def _find_setting(self, finding: "Finding", rank: "Rank") -> str:
        from hydraspeed.verify.steps import Comparison

        for setting, plainer in _one_at_a_time(self.settings, rank.world.size):
            rank.events.note(f"The {finding.of} differs. Trying without {setting}.")
            if not Comparison(plainer, rank).run().difference.is_mismatch:
                return f"The cause is {setting}: without it, they match."
        return (
            "No single setting causes it. Look for what differs between ranks or between calls: state in the task, "
            "a random generator of its own, or a collate() that draws random numbers."
        )

    def recover(self, outcome: Outcome) -> bool:
        return False

    def progress(self) -> int:
        return 0

    def conclude(self, outcome: Outcome) -> None:
        pass

    def final_message(self, outcome: Outcome) -> str:
        if outcome.kind == "done":
            return str(self.verdict["text"])
        advice = " Plain PyTorch takes the whole batch in one pass, so try a smaller batch.size."
        return f"Nothing was verified.{advice * (outcome.kind == 'oom')}"


def _one_at_a_time(settings: Settings, ranks: int) -> Iterator[tuple[str, Settings]]:
    """Each setting that is not plain, and the settings without it."""
    backward, zero, wire, plan = (
        settings.backward,
        settings.zero,
        settings.for_engine().wire_type,
        settings.batch.plan(ranks),
    )
    plainer = {
        "backward.recompute": backward.recompute and settings.with_keys("backward", recompute=False),
        "backward.retain_graph": backward.retain_graph
        and backward.combine == "sum"
        and settings.with_keys("backward", retain_graph=False),
        "zero.delta_gather": zero.delta_gather and settings.with_keys("zero", delta_gather=False),
        "compile": settings.compile and settings.model_copy(update={"compile": False}),
        f"comm={wire}": wire != "fp32" and settings.model_copy(update={"comm": CommSettings(dtype="fp32")}),
        "half_weights": settings.half_weights and settings.model_copy(update={"half_weights": False}),
        f"precision={settings.precision}": settings.precision != "fp32"
        and settings.model_copy(update={"precision": "fp32", "half_weights": False}),
        "zero.offload": zero.offload and settings.with_keys("zero", offload=None),
        f"zero.stage={zero.stage}": zero.stage and settings.with_keys("zero", stage=0, offload=None),
        "zero.overlap": zero.overlap and settings.with_keys("zero", overlap=False),
        f"batch.mbs={plan.mbs}": plan.gas > 1
        and not plan.group
        and settings.with_batch(plan.size, plan.largest_share),
    }
    return (
        (setting, each.without_idle_keys()) for setting, each in plainer.items() if isinstance(each, Settings)
    )
