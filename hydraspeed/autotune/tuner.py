"""Runs a search on warm ranks. Every rank runs the same search on the same agreed results."""

import gc
from pathlib import Path

from hydraspeed.autotune.candidates import Candidate
from hydraspeed.autotune.evidence import Evidence, Result
from hydraspeed.autotune.journal import Journal, key_of
from hydraspeed.autotune.planned import is_worth_planning, planned_mb
from hydraspeed.autotune.results import describe, write_trials
from hydraspeed.autotune.search import Plan, Rules, Search
from hydraspeed.autotune.space import Space
from hydraspeed.autotune.trial import Trial
from hydraspeed.config.schema import Settings
from hydraspeed.launch.rank import Rank
from hydraspeed.plan.forecast import USABLE_MEMORY
from hydraspeed.tracking.memory import capacity_mb, peak_mb, reset_peak
from hydraspeed.train.folder import forget_earlier
from hydraspeed.train.workload import Workload


class Tuner:
    def __init__(self, space: Space, folder: Path, log_folder: Path, rank: Rank, workload: Workload) -> None:
        self.evidence = Evidence(self._measure)
        self._workload = workload
        self._space = space
        self._folder = folder
        self._log_folder = log_folder
        self._rank = rank
        self._first = rank.world.rank == 0
        self._journal = Journal(folder)
        self._replay = rank.world.broadcast_object(self._journal.results() if self._first else {})
        self.resumed = bool(self._replay)
        self.limit_mb = self._memory_limit()

    def run(self) -> Candidate | None:
        settings = self._space.rules
        rules = Rules(settings.search == "grid", self.limit_mb, settings.max_trials, settings.plateau)
        refusals = self._space.refusals(self._rank.world.have_bf16())
        if len(refusals) == len(self._space.variants):
            raise refusals[0]
        for number, refusal in refusals.items():
            self.evidence.skip(self._space.variant_sizes[number].candidates, str(refusal))
        plan = self._plan()
        # Each trial begins with a collection, which would otherwise walk all that the imports have made.
        gc.collect()
        gc.freeze()
        try:
            winner = Search(self._space.variant_sizes, rules, self.evidence, plan).run()
        finally:
            gc.unfreeze()
        self._publish()
        return winner

    def _plan(self) -> Plan:
        """Kept in the journal, as the limit is. A sweep that began without one goes on so."""
        world, space = self._rank.world, self._space
        stored = self._journal.first("plan") if self._first else None
        wanted = not self.resumed and any(
            world.max([is_worth_planning(space, self._workload, self.limit_mb)])
        )
        self._workload.forget_model()
        if wanted:
            reset_peak(world.device)
            [runtime_mb] = world.max([peak_mb(world.device)])
            if self._first and stored is None:
                tensors_mb = planned_mb(space, self._workload, self._rank, self.limit_mb, runtime_mb)
                self._journal.note(plan=(stored := {"runtime_mb": runtime_mb, "tensors_mb": tensors_mb}))
        if (stored := world.broadcast_object(stored)) is None:
            return Plan()
        return Plan(dict(zip(space.candidates, stored["tensors_mb"], strict=False)), stored["runtime_mb"])

    def _workload_for(self, settings: Settings) -> Workload:
        """Data sets are built once, unless the sweep changes the task."""
        if not self._workload.serves(settings):
            self._workload = Workload(settings, self._rank)
        return self._workload

    def _measure(self, candidate: Candidate, rehearse: bool) -> Result:
        key, rank = key_of(candidate, rehearse), self._rank
        if self._replay.get(key):
            return self._replay[key].popleft()
        settings = self._space.settings(candidate)
        workload = self._workload_for(settings)
        # Here, where a long scan does not count against the trial's time.
        workload.training.costs.costliest(rank.world, candidate.mbs)
        self._publish()
        self._announce(candidate, rehearse)
        if self._first:
            forget_earlier(self._folder)
            self._journal.begin(key)
        rank.world.barrier()
        rank.heartbeat.begin("in a trial", lenient_for_s=0, allowed_s=self._space.rules.trial_timeout_s)
        trial = Trial(settings, self._space.plan(candidate), workload, rank, self.limit_mb, self._log_folder)
        result = trial.run(rehearse)
        rank.heartbeat.begin("between two trials")
        if self._first:
            self._journal.record(key, result)
        return result

    def _announce(self, candidate: Candidate, rehearse: bool) -> None:
        candidates = self._space.candidates
        again = self.evidence.times_measured(candidate) > 0
        doing = "confirming" if rehearse else "measuring again" if again else "trying"
        self._rank.events.emit(
            "progress",
            label="candidate",
            done=len(candidates) - len(self.evidence.untried(candidates)) + (not again),
            total=len(candidates),
            detail=f"{doing} {describe(self._space, candidate)}",
            plain=not again,
        )

    def _publish(self) -> None:
        if self._first:
            write_trials(self._folder, self._space, self.evidence)

    def _memory_limit(self) -> float:
        """Kept in the journal, since the replay must take the same decisions."""
        world = self._rank.world
        usable = capacity_mb(world.device, world.local_size) * USABLE_MEMORY[world.device.type]
        limit = self._space.rules.memory_limit_mb or float(int(min(world.all_gather_object(usable))))
        if self._first:
            limit = self._journal.first("memory_limit_mb") or limit
            self._journal.note(memory_limit_mb=limit)
        return world.broadcast_object(limit)
