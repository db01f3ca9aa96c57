"""task=grpo against TRL on the same answers, and answers that do not depend on the split."""

import asyncio
import json

import numpy as np
import pytest
import torch
import transformers
import trl
from hypothesis import given
from hypothesis import strategies as st

from hydraspeed.errors import ConfigError, TrainingError
from hydraspeed.tasks.grpo import GRPO, advantages_of, is_correct
from hydraspeed.tasks.hf import sampling
from hydraspeed.tasks.run import Run
from tests.commands import lines, metrics, on, summary, weights
from tests.covering import in_full
from tests.tasks import post_training
from tests.tasks.post_training import answers_in, trained_by_trl, words
from tests.tasks.test_passes import ARCHITECTURES
from tests.tasks.tiny_models import save_model, turns, write_chats, write_lines

PROMPTS = ["Hi", "A", "<b>Why</b> is the sky blue?", "Count: 1, 2"]
KEYS = ["task.generations=3", "task.max_new_tokens=6"]
KEYS += [f"task.rewards=[{post_training.__name__}.recorded,{post_training.__name__}.sometimes]"]
# A quarter of all tokens end an answer, so that the lengths differ.
ENDS = list(range(0, 259, 4))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"))
    transformers.GenerationConfig(eos_token_id=ENDS, repetition_penalty=5.0).save_pretrained(folder)
    return folder


def records_for(folder, as_messages=False):
    return [
        {"prompt": turns(each) if as_messages else each, "log": str(folder / "log"), "kind": "ab"[number % 2]}
        for number, each in enumerate(PROMPTS)
    ]


@pytest.mark.covering(1)
@pytest.mark.parametrize("as_messages", [False, True])
@pytest.mark.parametrize(("beta", "temperature"), [(0.0, 1.0), (0.5, 0.7)])
@pytest.mark.parametrize("split", ["zero.stage=2 batch.mbs=1", "zero.stage=3"])
def test_the_weights_are_trls_on_the_same_answers(
    ranks, model, tmp_path, as_messages, beta, temperature, split
):
    records, run = records_for(tmp_path, as_messages), tmp_path / "run"
    keys = [*KEYS, f"task.beta={beta}", f"task.temperature={temperature}", *split.split()]
    on(ranks(2), "train", *words("grpo", model, write_lines(tmp_path / "a.jsonl", records), run, *keys)).ok()
    answers = answers_in(tmp_path / "log")
    assert len({len(each) for own in answers.values() for each in own}) > 2

    class Replaying(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            step, asked = self.state.global_step + 1, [json.dumps(each["prompt"]) for each in inputs[::3]]
            self.replayed = [each for prompt in asked for each in answers[step, prompt]]
            return super()._generate_and_score_completions(inputs)

        def _generate_single_turn(self, *_, **__):
            return self.replayed, None, None

    options = {"reward_funcs": [post_training.scattered, post_training.sometimes]}
    settings = {"num_generations": 3, "beta": beta, "temperature": temperature}
    expected, logged = trained_by_trl(
        Replaying, trl.GRPOConfig, model, records, tmp_path, 12, options=options, **settings
    )
    torch.testing.assert_close(weights(run), expected, atol=2e-6, rtol=1e-5)
    ours = [[line["train/loss"], line["train/reward"]] for line in metrics(run)]
    torch.testing.assert_close(
        ours, [[line["loss"], line["reward"]] for line in logged], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("more", ["task.beta=0.1", *in_full("task.lora.rank=2 task.quantize=nf4")])
@pytest.mark.slow
def test_a_run_on_several_ranks_is_replayed_on_one_through_a_resume(ranks, model, tmp_path, more):
    path = write_lines(tmp_path / "a.jsonl", records_for(tmp_path, as_messages=True))
    keys = [*KEYS, *more.split(), f"task.val_path={path}", "trainer.log_every=1", "trainer.eval_every=1"]
    on(
        ranks(3), "train", *words("grpo", model, path, tmp_path / "three", *keys, "zero.stage=3", steps=3)
    ).ok()
    expected, one = answers_in(tmp_path / "log"), tmp_path / "one"
    for steps in (1, 3):
        on(ranks(1), "train", *words("grpo", model, path, one, *keys, "batch.mbs=3", steps=steps)).ok()
    assert answers_in(tmp_path / "log") == expected and len(expected) == 12
    assert expected[1, json.dumps(turns("Hi"))] != expected[2, json.dumps(turns("Hi"))]
    assert lines(one / "tables.jsonl") == lines(tmp_path / "three" / "tables.jsonl") != []
    assert summary(one)["monitor"] == "val/reward" and summary(one)["monitor_mode"] == "max"
    report = (one / "report.html").read_text()
    assert "<h2>Answers</h2>" in report and "<b>Why" not in report
    on(ranks(2), "eval", one).ok()
    scores = json.loads((one / "eval" / "val.json").read_text())
    assert scores["val/reward"] == pytest.approx(metrics(one)[-1]["val/reward"])


def made(model, tmp_path, rewards=post_training.scattered, records=None, **keys):
    path = write_lines(tmp_path / "a.jsonl", records or records_for(tmp_path))
    keys = {"generations": 3, "max_new_tokens": 6} | keys
    task = GRPO(rewards, model=str(model), path=str(path), val_fraction=0, **keys)
    return task, list(task.build_dataset("train"))


@pytest.mark.parametrize("kind", [each for each in ARCHITECTURES if each != "llama4_text"])
@torch.no_grad()
def test_each_token_is_drawn_from_the_plain_models_logits(tmp_path, kind, monkeypatch):
    """With fewer rows than answers, so that each is used again."""
    monkeypatch.setitem(sampling._ROWS, "cpu", 4)
    folder = save_model(tmp_path / "model", kind, **ARCHITECTURES[kind][0])
    task, samples = made(folder, tmp_path)
    prompts, plain = (
        [each.tokens for each in samples],
        transformers.AutoModelForCausalLM.from_pretrained(folder).float(),
    )
    found = task.generate(task.build_model().eval(), prompts, Run(step=5, seed=2), 3, 7, 0.8)
    for prompt, answers in zip(prompts, found, strict=True):
        for begun, answer in zip(
            sampling._begun(prompt, sampling.Sampling(3, 7, 0.8, (), (2, 5))), answers, strict=True
        ):
            logits = plain(torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 : -1]
            assert [sampling.draw(each[None], 0.8, [begun.draws]).item() for each in logits] == answer
            assert len(answer) == 7 or answer[-1] in (0, 258)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_rows_logits_are_bit_for_bit_the_same_beside_any_others(tmp_path, dtype, monkeypatch):
    folder = save_model(tmp_path / "model", hidden_size=192, num_attention_heads=3, intermediate_size=256)
    task, _ = made(folder, tmp_path)
    model, real, seen = task.build_model().eval().to(dtype), sampling.draw, []

    def noting(logits, temperature, generators):
        seen[-1].update(
            row.float().numpy().tobytes() for row, own in zip(logits, generators, strict=False) if own
        )
        return real(logits, temperature, generators)

    monkeypatch.setattr(sampling, "draw", noting)
    for prompts in ([[5, 6, 7]], [[9] * 150, [1], [8, 8], [3] * 70, [4, 4], [5, 6, 7]]):
        seen.append(set())
        task.generate(model, prompts, Run(), 7, 12)
    assert seen[0] < seen[1]


def test_draws_follow_the_distribution():
    logits = torch.full((700,), -30.0).index_put(
        (torch.tensor([0, 255, 256, 699]),), torch.tensor([0.0, 1, 2, 0.5])
    )
    drawn = sampling.draw(logits.expand(4000, -1), 2.0, [np.random.default_rng(0)] * 4000)
    assert (drawn.bincount(minlength=700) / 4000 - (logits / 2).softmax(0)).abs().max() < 0.025


@torch.no_grad()
def test_a_prompt_goes_through_the_model_once(model, tmp_path):
    task, _ = made(model, tmp_path)
    built, seen = task.build_model().eval(), []
    task.find_shortcuts(built)
    built.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: seen.append((inputs[0] == 77).sum())
    )
    _, samples = made(model, tmp_path, records=[{"prompt": task.tokenizer.decode([77] * 100 + [5])}])
    groups = task.rollout(built, samples, Run())
    assert 100 <= sum(seen) < 110
    task.log_probs(built, task.collate(groups).answers)
    assert 200 <= sum(seen) < 220


@torch.no_grad()
def test_sampling_that_runs_out_of_memory_takes_fewer_rows_for_the_same_answers(model, tmp_path, monkeypatch):
    task, samples = made(model, tmp_path)
    arguments, real = (
        (task.build_model().eval(), [each.tokens for each in samples], Run(), 3, 6),
        sampling.KeyValueCache.step,
    )
    expected = task.generate(*arguments)

    def step(cache, *given):
        if cache.slots > 3 and any(given[2]):  # Not in the trial passes, which are of first tokens.
            raise torch.OutOfMemoryError
        return real(cache, *given)

    monkeypatch.setattr(sampling.KeyValueCache, "step", step)
    assert task.generate(*arguments) == expected


@given(st.lists(st.none() | st.integers(-5, 5), min_size=2, max_size=8))
def test_advantages_are_centred_and_scaled_over_the_answers_that_have_a_reward(rewards):
    found = np.array(advantages_of(np.array(rewards, float) / 10 + 0.1))
    is_scored = np.array([each is not None for each in rewards])
    assert not found[~is_scored].any() and abs(found.sum()) < 1e-9
    if len(set(rewards) - {None}) > 1:
        assert found[is_scored].std(ddof=1) == pytest.approx(1, abs=0.01)
    else:
        assert not found.any()


async def slowly(completions, log_metric, log_extra):
    await asyncio.sleep(0)
    log_metric("own", 2)
    log_extra("note", ["x"] * len(completions))
    return np.ones(len(completions))


@torch.no_grad()
def test_a_reward_gets_only_what_it_names_and_may_be_a_coroutine(model, tmp_path):
    task, samples = made(model, tmp_path, slowly)
    groups = task.rollout(task.build_model().eval(), samples, run := Run())
    assert [each.rewards.tolist() for each in groups] == [[1] * 3] * 4
    assert run._take_numbers()[1]["own"][0] == 2 and run._media["answers"][0]["note"] == "x"


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions: 1 / 0, "raised ZeroDivisionError: division by zero at .*test_grpo.py"),
        (lambda completions: (1 / 0 for _ in completions), "raised ZeroDivisionError"),
        (lambda completions: [1.0], "returned 1 rewards for 3 answers"),
        (lambda completions: 1.0, "not a list"),
        (lambda completions: ["good"] * 3, "'good' for an answer"),
        (lambda completions: [float("inf")] * 3, "neither a finite number nor None"),
    ],
)
@torch.no_grad()
def test_a_faulty_reward_is_named_with_its_prompt(model, tmp_path, reward, message):
    task, samples = made(model, tmp_path, reward)
    with pytest.raises(TrainingError, match=f"<lambda> .*{message}.*\nThe prompt was: Hi"):
        task.rollout(task.build_model().eval(), samples, Run())


def fails_on_one(prompts, **_):
    assert prompts[0] != PROMPTS[2]
    return [0] * len(prompts)


def test_a_reward_that_fails_on_one_rank_ends_all(ranks, model, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", records_for(tmp_path))
    outcome = on(
        ranks(2),
        "train",
        *words("grpo", model, path, tmp_path / "run", *KEYS, f"task.rewards=[{__name__}.fails_on_one]"),
    )
    assert (
        outcome.status
        and "fails_on_one raised AssertionError" in outcome.output
        and PROMPTS[2] in outcome.output
    )


def test_a_run_whose_rewards_all_tie_says_so(ranks, model, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": each} for each in "abcd"])
    outcome = on(
        ranks(2),
        "train",
        *words("grpo", model, path, tmp_path / "run", *KEYS, f"task.rewards=[{__name__}.fails_on_one]"),
    )
    assert "they taught nothing" in outcome.ok().output


@torch.no_grad()
def test_a_reward_finds_a_column_in_any_case(model, tmp_path):
    task, samples = made(
        model, tmp_path, lambda right_answer: right_answer, [{"Prompt": "a", "Right Answer": 2}]
    )
    assert task.rollout(task.build_model().eval(), samples, Run())[0].rewards.tolist() == [2] * 3


def test_the_recipes_reward_goes_by_the_last_number():
    assert is_correct(["1 + 2 = 3.", "3, or 4", "3.5", "none", turns("a", "3")], [3, 3, 3, 3, "3.0"]) == [
        1,
        0,
        0,
        0,
        1,
    ]


def test_a_system_field_and_an_instructions_input_are_part_of_the_prompt(model, tmp_path):
    records = [{"system": each, "instruction": "Translate", "input": "chat"} for each in ("Be brief.", "")]
    task, samples = made(model, tmp_path, records=records, field="instruction")
    assert [each.prompt for each in samples] == [
        [{"role": "system", "content": "Be brief."}, *turns("Translate\n\nchat")],
        turns("Translate\n\nchat"),
    ]
    assert "Be brief." in task.tokenizer.decode(samples[0].tokens)


@torch.no_grad()
def test_a_coroutine_draws_the_same_beside_any_others_and_inside_a_running_loop(model, tmp_path):
    async def at_random(completions):
        return np.random.rand(len(completions))

    async def last_rewards(count):
        return task.rollout(task.build_model().eval(), samples[-count:], Run())[-1].rewards.tolist()

    task, samples = made(model, tmp_path, at_random)
    assert asyncio.run(last_rewards(1)) == asyncio.run(last_rewards(3))


def test_columns_stay_with_their_prompts_when_some_are_left_out(model, tmp_path):
    records = [
        {"prompt": "a", "x": [1, {"y": 2}]},
        {"prompt": "b" * 300, "x": 2},
        {"prompt": "c", "z": "007"},
    ]
    samples = made(model, tmp_path, records=records)[1]
    assert [(each.prompt, each.columns) for each in samples] == [
        ("a", {"x": [1, {"y": 2}], "z": None}),
        ("c", {"x": None, "z": "007"}),
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rewards": "nowhere.reward"}, "cannot load nowhere.reward"),
        ({"rewards": []}, "must list functions"),
        ({"rewards": lambda completions, answer: 0}, "needs 'answer', and the data has no such column"),
        ({"generations": 1}, "at least 2"),
        ({"temperature": 0}, "above 0"),
        ({"max_new_tokens": 512}, "With task.max_new_tokens=512 more, they have over 256 tokens"),
        ({"records": [{"question": "a"}]}, "has no field 'prompt'"),
        ({"records": [{"prompt": turns("a", "b")}]}, "nothing to answer"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(model, tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        made(model, tmp_path, **keys)


def test_all_of_another_tasks_run_is_taken_but_not_its_rate_and_monitor(ranks, tmp_path):
    """On a base whose special tokens LoRA has to train, and whose token 0 is one of those but is in no prompt."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model := save_model(tmp_path / "model"))
    base.get_input_embeddings().weight.data[[0, 257, 258]] = 0.5
    base.save_pretrained(model)
    path, first, run = (
        write_lines(tmp_path / "a.jsonl", records_for(tmp_path, True)),
        tmp_path / "first",
        tmp_path / "run",
    )
    common = [f"task.model={model}", "task.lora.rank=2", "batch.size=2", "schedule=constant"]
    chats = [f"task.path={write_chats(tmp_path / 'b.jsonl')}", "optim.lr=0.01", "trainer.steps=1"]
    assert (
        "of 2 tokens"
        in on(ranks(2), "train", "task=hf_lm", *common, *chats, f"output_dir={first}").ok().output
    )
    common += [
        "task=grpo",
        f"task.path={path}",
        *KEYS,
        f"init.path={first}",
        "trainer.steps=2",
        f"output_dir={run}",
    ]
    assert "task.lora.alpha is 4 there" in on(ranks(2), "train", *common, "task.lora.alpha=64").output
    output = on(ranks(2), "train", *common, "init.load=all").ok().output
    assert "lr 1e-05" in output and summary(run)["monitor"] == "val/reward"
    quantized = on(ranks(2), "train", *common, "task.quantize=nf4", f"output_dir={tmp_path / 'other'}")
    assert quantized.status == 2
    assert "task.quantize is null there" in quantized.output and "start anew" not in quantized.output
