"""A plan as people and programs read it, with the choice that it leads to."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from hydraspeed.config.batch import ceil_div
from hydraspeed.config.command import Command
from hydraspeed.errors import ConfigError
from hydraspeed.plan.forecast import Answer, Question
from hydraspeed.plan.limit import Limit
from hydraspeed.tracking.events import Event


@dataclass(frozen=True)
class Row:
    zero_stage: int
    recompute: bool
    recompute_fraction: float
    mbs: int
    memory_mb: float
    largest_mbs: int | None
    bytes_sent: int
    host_memory_mb: float
    state_only: bool


class Summary:
    def __init__(
        self, question: Question, answer: Answer, limit: Limit, command: Command, sbatch: str | None
    ) -> None:
        self._question, self._answer, self._limit = question, answer, limit
        self._given, self._sbatch = command, sbatch
        self._settings = question.variants[0]
        self._batch = batch = self._settings.batch.plan(question.cluster.ranks)
        self._samples = batch.largest_pass
        self.rows = [
            Row(
                variant.zero.stage,
                variant.backward.recompute,
                forecast.recompute_fraction if variant.backward.recompute else 0.0,
                batch.mbs,
                round(forecast.peaks_mb[self._samples], 3),
                forecast.largest_mbs,
                forecast.bytes_sent,
                round(forecast.host_mb, 3),
                forecast.obstacle is not None,
            )
            for variant, forecast in zip(question.variants, answer.forecasts, strict=True)
            if forecast.refusal is None
        ]
        if not self.rows:
            raise ConfigError(answer.forecasts[0].refusal)

    @cached_property
    def command(self) -> Command | None:
        """The least recomputation that fits, then the least traffic, then the fewest passes."""
        share, batch = self._batch.largest_share, self._settings.batch
        keeps_mbs = self._answer.coupling is not None
        choices = [
            (
                row.recompute_fraction,
                max(1, row.zero_stage),
                0 if keeps_mbs else ceil_div(share, row.largest_mbs),
                row.zero_stage,
            )
            for row in self.rows
            if row.largest_mbs and (row.largest_mbs >= self._samples or not keeps_mbs)
        ]
        if not choices:
            return None
        fraction, _, passes, stage = min(choices)
        command = self._given.plus(f"zero.stage={stage}", f"backward.recompute={str(fraction > 0).lower()}")
        if (fraction or 1.0) != self._question.variants[-1].backward.recompute_fraction:
            command = command.plus(f"backward.recompute_fraction={fraction or 1.0}")
        if not stage and any(each.zero.shard_size for each in self._question.variants):
            command = command.plus("zero.shard_size=null")
        if stage not in (1, 2) and self._has_deltas:
            command = command.plus("zero.delta_gather=false")
        if keeps_mbs or batch.mbs == "auto":
            return command
        return command.plus(
            f"batch.size={self._batch.size}", f"batch.mbs={ceil_div(share, passes)}", *batch.undo_gas
        )

    @property
    def _has_deltas(self) -> bool:
        return any(each.zero.delta_gather for each in self._question.variants)

    def fields(self) -> dict[str, Any]:
        return {
            "parameters": self._answer.parameters,
            "trainable_parameters": self._answer.trainable_parameters,
            "sbatch": self._sbatch,
            "command": self.command and str(self.command),
            "rows": list(map(asdict, self.rows)),
            "notes": [event["text"] for event in self.caveats()],
        }

    def events(self) -> Iterator[Event]:
        answer, cluster, batch = self._answer, self._question.cluster, self._batch
        nodes = cluster.ranks // cluster.ranks_per_node
        facts = {
            "Model": f"{answer.parameters:,} parameters, of which {answer.trainable_parameters:,} are trained",
            "Ranks": f"{cluster.ranks} on {'GPUs' if cluster.on_gpu else 'CPUs'}"
            + f", in {nodes} nodes" * (nodes > 1),
            "Batch": f"{batch.size} samples, {batch.largest_share} on a rank: mbs {batch.mbs}, gas {batch.gas}",
        }
        yield {"kind": "facts", "rows": list(facts.items())}
        columns = [
            "stage",
            "recompute",
            f"peak MB at mbs {batch.mbs}",
            "largest mbs",
            "MB sent in a step",
            "host MB",
        ]
        yield _note("")
        yield {"kind": "table", "columns": columns, "rows": list(map(self._cells, self.rows))}
        yield _note("")
        yield from self.caveats()
        yield _note("")
        yield _note(self._verdict())
        if self._sbatch:
            yield _note(
                f"\nThe job's sbatch script, which train writes and submits itself:\n{self._sbatch.rstrip()}"
            )

    def caveats(self) -> Iterator[Event]:
        answer, question, limit, settings = self._answer, self._question, self._limit, self._settings
        room = max(0, question.usable_mb - answer.runtime_mb)
        yield _note(
            f"A rank has {limit.mb:,.0f} MB ({limit.origin}). The peak counts only tensors, which may take "
            f"{room:,.0f} MB: the allowance is {answer.runtime_mb:,.0f} MB for the runtime, and "
            f"{1 - question.usable_mb / limit.mb:.0%} for fragmentation."
        )
        yield _note(
            "Host MB is what each rank also keeps in host memory: a checkpoint's copy, and what is offloaded. A node "
            f"needs {question.cluster.ranks_per_node} times that, beside the data."
        )
        yield _note(
            "These are predictions from fake tensors. They have been checked against real runs on CPUs, but not on a "
            "GPU, whose kernels' workspaces and allowance are estimates."
        )
        for obstacle in dict.fromkeys(each.obstacle for each in answer.forecasts if each.obstacle):
            yield {
                "kind": "warning",
                "text": f"The step cannot run on fake tensors, {obstacle}. Rows marked 'state only' count the weights, "
                "gradients and optimizer state, and no activations.",
            }
        for refusal in dict.fromkeys(each.refusal for each in answer.forecasts if each.refusal):
            yield _note(f"Some rows are left out. {refusal}")
        if size := question.variants[-1].zero.shard_size:
            yield _note(f"Stages 1 to 3 shard within groups, by zero.shard_size={size}.")
        elif 1 < question.cluster.ranks_per_node < question.cluster.ranks:
            yield _note(
                "With zero.shard_size=node, stages 2 and 3 send far less between nodes, and hold more."
            )
        if self._has_deltas:
            yield _note(
                "For stages 1 and 2, bytes and memory are upper bounds: what zero.delta_gather saves depends on "
                "the learning rate. comm/bytes has what a run sends."
            )
        if answer.coupling:
            yield _note(f"The command keeps the micro-batch size, because {answer.coupling}.")
        if not answer.costs_are_known:
            yield _note(
                "The first samples stand for all. If sizes vary, give the data set a sample_cost(index)."
            )
        if answer.is_sparse:
            yield _note("Sparse gradients are counted as dense, so memory and bytes are upper bounds.")
        if settings.compile:
            yield _note("The figures are those without compile=true, which mostly needs less.")
        if settings.zero.offload and question.cluster.on_gpu:
            yield _note(
                "At stage 3 with zero.offload, reduced gradients are counted as if they stayed on the GPU."
            )

    def _cells(self, row: Row) -> list[Any]:
        largest = {None: "unknown", 0: "none fits", self._batch.largest_share: f"{row.largest_mbs} (all)"}
        return [
            row.zero_stage,
            {0.0: "no", 1.0: "yes"}.get(row.recompute_fraction, f"{row.recompute_fraction:g} of the blocks"),
            _size(row.memory_mb) + " (state only)" * row.state_only,
            largest.get(row.largest_mbs, row.largest_mbs),
            _size(row.bytes_sent / 2**20),
            _size(row.host_memory_mb),
        ]

    def _verdict(self) -> str:
        if self.command:
            return f"This fits with the least gradient checkpointing, traffic and accumulation:\n  {self.command}"
        if any(row.largest_mbs is None for row in self.rows):
            return "No command can be chosen without the activations. autotune=full measures them."
        return (
            "Nothing fits. Try more ranks, shorter samples, precision=bf16 with half_weights=true, "
            "zero.offload=cpu, or LoRA."
        )


def _note(text: str) -> Event:
    return {"kind": "note", "text": text}


def _size(mb: float) -> str:
    return f"{mb:,.1f}" if mb < 100 else f"{mb:,.0f}"
