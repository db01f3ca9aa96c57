"""Output folders written by hand, for the states that real runs seldom end in."""

import json
import re
from html import unescape

import yaml

HOSTILE = "</script><script>window.hacked=1</script><b>&amp;%{x}"


def write(folder, kind, lines, summary=None, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text(json.dumps({"format": 1, "kind": kind}))
    (folder / "config.yaml").write_text(yaml.safe_dump({"output_dir": str(folder)} | (config or {})))
    name = "metrics.jsonl" if kind == "run" else "trials.jsonl"
    (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    if summary is not None:
        (folder / "summary.json").write_text(json.dumps({"format": 1, "status": "done"} | summary))
    return folder


def steps(count=4, name="b"):
    fixed = {"train/loss/a": 1, f"train/loss/{name}": 2, "comm/bytes": 2048, "comm/rel_error": 0.001}
    fixed |= {"time/forward_ms": 1, "time/backward_ms": 3, "perf/samples_per_s": 100}
    return [
        {"step": step, "train/loss": 8 / step, f"grad/cosine/a/{name}": -0.5 if step == 1 else 0.5} | fixed
        for step in range(1, count + 1)
    ]


def trial(mbs, speed=None, status="ok", reason=None, variant=()):
    line = {"mbs": mbs, "gas": 16 // mbs, "batch_size": 32, "same_gas": [mbs, mbs], "status": status}
    line |= {"reason": reason, "overrides": [*variant, "batch.size=32", f"batch.mbs={mbs}"]}
    return line | ({"samples_per_s": speed, "peak_memory_mb": 100 + mbs} if speed else {})


def sweep(folder, text="zero.stage=1", **summary):
    trials = [trial(1, 100), trial(4, 250), trial(4, 200, variant=[text]), trial(8, None, "oom", "no room")]
    trials.append(trial(16, None, "skipped", f"too large for {text}"))
    known = {"best": trials[1], "configured": trials[0], "command": f"train {text}", "memory_limit_mb": 150}
    return write(folder, "sweep", trials, known | summary)


def visible_text(page):
    """Less the charts' data."""
    main = page.read_text().partition("<main>")[2].partition("</main>")[0]
    return unescape(re.sub(r"<script.*?</script>|<[^>]*>", "", main))


def charts(page):
    """Each chart's traces by name, under its title. Of two with one title, the first."""
    main = page.read_text().partition("</main>")[0]
    found = re.findall(r"<figcaption>(.*?)</figcaption>.*?<script[^>]*>(.*?)</script>", main)
    named = [(title, {each.get("name"): each for each in json.loads(data)["data"]}) for title, data in found]
    return dict(reversed(named))
