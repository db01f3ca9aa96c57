"""The code blocks and commands that the README, the docs and --help show."""

import re
import shlex

from tests.commands import ROOT, here

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def _shell_lines(page):
    """Joined where they continue, and without their comments."""
    return [line for block in blocks(page, "sh") for line in re.sub(r"\\\n +| +# .*", "", block).splitlines()]


def _help_examples():
    return here("--help").ok().output.partition("Examples\n")[2].partition("\n\n")[0].splitlines()


COMMANDS = {page: _shell_lines(page) for page in PAGES} | {"--help": _help_examples()}


def arguments(line):
    """What a line passes to hydraspeed. None if it runs another program."""
    match = re.match(r"\s*(?:python -m |torchrun .*?-m )?hydraspeed (.*)", line)
    return match and shlex.split(match[1], comments=True)


# The commands that test_manual.py leaves to a test that has what they need: by page, and by a pattern in the line.
ELSEWHERE = {
    "launch/test_slurm.py::test_the_manuals_command_on_the_nodes_that_there_are": ("", "train launch=slurm"),
    "dropin/test_exec.py::test_the_manuals_commands_train_on_two_ranks": ("", "exec .*--deepspeed_config"),
    "dropin/test_exec.py::test_accelerate_launch_reads_its_config_file": ("", "exec accelerate"),
    "dropin/test_autotuning.py::test_a_trainer_script_needs_no_mappings": ("", "exec .*--deepspeed ds"),
    "tasks/test_hf_lm.py::test_the_manuals_commands_train_and_export": ("fine-tune.md", "hf_lm|my_model"),
    "tasks/test_lora.py::test_the_readmes_commands_train_and_export": ("README.md", "tuned"),
    "tasks/test_lora.py::test_the_manuals_page_leads_to_a_model_that_answers": (
        "fine-tune.md",
        "=chat|adapter|answering",
    ),
    "tasks/test_post_training_commands.py::test_the_manuals_page": ("post-train.md", "hydraspeed "),
    "tasks/test_pretraining.py::test_the_manuals_page_leads_from_shards_to_a_model": (
        "pretrain.md",
        "base",
    ),
    "test_installed.py::test_optuna_tunes_the_learning_rate": ("", "sweeper=optuna"),
    "test_examples.py::test_the_walk_through": ("evaluate.md", "hydraspeed "),
    "cli/test_completion.py::test_the_manuals_line_makes_bash_complete": ("", "-sc install"),
}


def left_to(test, page=""):
    only, pattern = ELSEWHERE[test]
    pages = [each for each in COMMANDS if only in ("", each) and page in ("", each)]
    return [line for each in pages for line in COMMANDS[each] if re.search(pattern, line)]


def not_run(lines, history):
    """A test may add words to a command, to make it smaller."""
    return [line for line in lines if " ".join(arguments(line) or [line]) not in history]
