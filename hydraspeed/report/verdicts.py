"""A run's answers: whether it learns, its best step, where its time goes, the wire's cost, whether losses fight."""

import statistics

from hydraspeed.report.markup import MISSING, Html, card, figure, size
from hydraspeed.report.records import Run

PHASES = ("data", "forward", "backward", "exchange", "optimizer")


def learning(run: Run) -> Html:
    question, loss = "Does it learn?", run["train/loss"]
    # Of a reward, say, beside which the loss says little.
    name = run.monitor.replace("val/", "train/", 1)
    if name != "train/loss" and loss.last is not None and (own := run[name]).last is not None:
        detail = f"{name}, steps {figure(own.steps[0])} to {figure(own.steps[-1])}."
        return card(question, f"{figure(own.finite[0])} → {figure(own.last)}", detail)
    if loss.last is None:
        if not loss.values:
            return card(question, MISSING, "No step has been logged.")
        return card(question, "Loss is not finite", f"At step {figure(loss.steps[-1])}.")
    detail = f"Training loss, steps {figure(loss.steps[0])} to {figure(loss.steps[-1])}."
    if run["val/loss"].values:
        last = run["val/loss"].last
        detail += f" Validation loss {'is not finite' if last is None else figure(last)}."
    return card(question, f"{figure(loss.finite[0])} → {figure(loss.last)}", detail)


def best(run: Run) -> Html:
    if run.best is None:
        return Html()
    step, value = run.best
    extreme = "highest" if run.config.get("trainer.monitor_mode") == "max" else "lowest"
    ending = (
        " The run ended when trainer.patience ran out." if run.summary.get("ended_by") == "patience" else ""
    )
    return card(
        "Which step is best?",
        f"Step {figure(int(step))}",
        f"The {extreme} {run.monitor}, {figure(value)}.{ending}",
    )


def phase_times(run: Run) -> dict[str, float]:
    times = {phase: run[f"time/{phase}_ms"].typical for phase in PHASES}
    return {phase: time for phase, time in times.items() if time is not None}


def time(run: Run) -> Html:
    question, times = "Where does the time go?", phase_times(run)
    speeds = {
        "ms a step": run["time/step_ms"].typical,
        "samples/s": run["perf/samples_per_s"].typical,
        "tokens/s": run["perf/tokens_per_s"].typical,
    }
    detail = ", ".join(f"{figure(value)} {unit}" for unit, value in speeds.items() if value is not None)
    detail = f"Median: {detail}." if detail else "No step has been timed."
    if sum(times.values()) <= 0:
        return card(question, MISSING, detail)
    longest = max(times, key=times.__getitem__)
    return card(question, f"{times[longest] / sum(times.values()):.0%} {longest}", detail)


def wire(run: Run) -> Html:
    question, sent = "What does the wire cost?", run["comm/bytes"].typical
    if sent is None:
        return card(question, MISSING, "No exchange has been logged.")
    if not any(run["comm/bytes"].finite):
        return card(question, "Nothing", "Nothing is sent or rounded.")
    detail = "Sent by each rank"
    if dtype := run.summary.get("comm_dtype"):
        detail += f", as {dtype}"
    if errors := run["comm/rel_error"].finite:
        detail += f". Relative error at most {max(errors):.2g}"
    return card(question, f"{size(sent)} a step", f"{detail}.")


def conflict(run: Run) -> Html:
    question = "Do the losses fight?"
    cosines = {pair: series.finite for pair, series in run.under("grad/cosine/").items() if series.finite}
    if not cosines:
        if len(run.under("train/loss/")) == 1:
            return card(question, "One loss", "There is no other to fight with.")
        return card(question, "Not measured", "backward=retain_graph measures each loss's gradient.")
    shares = {pair: sum(value < 0 for value in values) / len(values) for pair, values in cosines.items()}
    pair = max(shares, key=shares.__getitem__)
    answer = f"In {shares[pair]:.0%} of steps" if shares[pair] else "No"
    which = f"{pair}, the most opposed pair" if len(cosines) > 1 else pair
    return card(question, answer, f"Median cosine {statistics.median(cosines[pair]):.2f} for {which}.")
