import json
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hydraspeed.errors import ConfigError
from hydraspeed.report.page import write_report
from hydraspeed.report.series import Series
from tests.commands import here
from tests.report.folders import HOSTILE, charts, steps, sweep, trial, visible_text, write


def test_a_run_answers_the_four_questions(tmp_path):
    page = write_report(write(tmp_path, "run", steps(), {"comm_dtype": "fp16"}))
    for answer in ("done", "8 → 2", "75% backward", "2.0 kB a step", "as fp16", "In 25% of steps"):
        assert answer in visible_text(page)
    assert charts(page)["Loss"]["training"]["y"] == pytest.approx([8, 4, 8 / 3, 2], rel=1e-5)


def test_a_killed_run_with_nulls_and_a_torn_line(tmp_path):
    write(tmp_path, "run", [*steps(2), dict.fromkeys(steps(1)[0]) | {"step": 3}])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "train/lo')
    page = write_report(tmp_path)
    assert "unfinished" in visible_text(page)
    assert "Loss is not finite" in visible_text(page)
    assert charts(page)["Loss"]["training"]["y"] == [8, 4, None]


@pytest.mark.parametrize("kind", ["run", "sweep"])
def test_a_failure_before_the_first_line_shows_its_error(tmp_path, kind):
    write(tmp_path, kind, [], {"status": "failed", "error": "No file \udc80 here"})
    assert "No file ? here" in visible_text(write_report(tmp_path))


def test_a_sweep_leads_with_the_winner_and_ends_with_its_run(tmp_path):
    write(sweep(tmp_path) / "train", "run", steps())
    page = write_report(tmp_path)
    order = ["mbs 4 × gas 4", "2.50×", "train zero.stage=1", "no room", "too large", "Does it learn?"]
    assert re.search(".*".join(map(re.escape, order)), visible_text(page))
    speed, memory = charts(page)["Throughput, samples/s"], charts(page)["Peak memory of a rank, MB"]
    assert (speed["measured"]["x"], speed["measured"]["y"]) == ([1, 4], [100, 250])
    assert speed["zero.stage=1"]["y"] == [200]
    assert memory["limit, 150 MB"]["y"] == [150, 150]


@pytest.mark.parametrize(
    ("configured", "words"),
    [
        (None, "not among the candidates"),
        (trial(8, None, "oom", "no room"), "mbs 8 × gas 2 ended as oom: no room"),
        (trial(4, 250), "The configured setting is the winner"),
    ],
)
def test_a_gain_that_is_no_ratio_is_explained(tmp_path, configured, words):
    assert words in visible_text(write_report(sweep(tmp_path, configured=configured)))


def test_a_multirun_is_labelled_by_the_keys_that_differ(tmp_path):
    for job in (10, 2):
        write(tmp_path / str(job), "run", steps(), config={"seed": 0, "optim": {"lr": job / 100}})
    assert list(charts(write_report(tmp_path))["Training loss"]) == ["2: optim.lr=0.02", "10: optim.lr=0.1"]


def test_user_text_is_never_markup(tmp_path):
    write(sweep(tmp_path, HOSTILE) / "train", "run", steps(name=HOSTILE), {"error": HOSTILE}, {"a": HOSTILE})
    page = write_report(tmp_path)
    assert "<script>window.hacked" not in page.read_text()
    assert HOSTILE in visible_text(page)
    assert not [name for traces in charts(page).values() for name in traces if "<" in (name or "")]


@pytest.mark.parametrize("name", ["run.json", "summary.json"])
def test_a_newer_format_is_refused(tmp_path, name):
    (write(tmp_path, "run", steps()) / name).write_text(json.dumps({"format": 99}))
    with pytest.raises(ConfigError, match=re.escape(f"{tmp_path / name} has format 99")):
        write_report(tmp_path)


@pytest.mark.parametrize("name", [".", "missing"])
def test_nothing_to_report_names_the_folder_and_writes_nothing(tmp_path, name):
    outcome = here("report", tmp_path / name)
    assert outcome.status == 2
    assert str(tmp_path / name) in outcome.output
    assert not list(tmp_path.iterdir())


def test_a_long_run_is_thinned_and_keeps_its_spikes(tmp_path):
    lines = steps(5000)
    lines[1234]["train/loss"], lines[4321]["train/loss"] = 99, -99
    loss = charts(write_report(write(tmp_path, "run", lines)))["Loss"]["training"]
    assert len(loss["x"]) < 1100
    assert {(1235, 99), (4322, -99)} <= set(zip(loss["x"], loss["y"], strict=True))


@given(st.lists(st.none() | st.floats(-9, 9), min_size=1), st.integers(1, 4))
def test_thinning_keeps_the_ends_the_extremes_and_gaps(values, bins):
    whole = Series(list(range(len(values))), values)
    thin = whole.thinned(bins)
    assert thin.values == [values[step] for step in sorted(thin.steps)]
    assert (thin.steps[0], thin.steps[-1], None in thin.values) == (0, len(values) - 1, None in values)
    assert all(pick(thin.finite, default=0) == pick(whole.finite, default=0) for pick in (min, max))


def test_the_page_imports_nothing_slow(tmp_path):
    code = (
        "import pathlib, sys; from hydraspeed.report.page import write_report; "
        "write_report(pathlib.Path(sys.argv[1])); "
        "assert not {'torch', 'plotly', 'numpy', 'wandb'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, write(tmp_path, "run", steps())], check=True)
