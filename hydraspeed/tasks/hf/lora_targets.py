"""Where LoRA's adapters go: on the layers that can take one, and on the rows of tokens that the base never learnt."""

import dis
import inspect
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hydraspeed.errors import ConfigError, suggest
from hydraspeed.tasks.hf.layout import tied_names
from hydraspeed.tasks.hf.pretrained import Pretrained
from hydraspeed.weight_kinds import Kind, kind_of

# Of the usual distance between rows. The end token of SmolLM2 has 0.02, and 0.2 after its training on chats.
_ALIKE = 0.1


def linear_layers(model: Any) -> dict[str, Any]:
    from transformers import Conv1D

    return {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear | Conv1D)}


def stacked_experts(model: Any) -> list[str]:
    """transformers keeps the linear layers of most experts as one parameter for all."""
    return [
        f"{name}.{key}"
        for name, module in model.named_modules()
        for key, each in module.named_parameters(recurse=False)
        if "Experts" in type(module).__name__ or "experts" in name.split(".")
        if each.dim() == 3 and kind_of(module, key, each) is Kind.MATRIX
    ]


def choose(model: Any, targets: list[str] | None) -> list[str]:
    """The names of linear layers and of stacked experts. Without `targets`, all that work on text, but the head."""
    layers, stacks = linear_layers(model), stacked_experts(model)
    obstacles = _obstacles(model, layers)
    if targets is None:
        has_towers = model.config.get_text_config() is not model.config
        text = {*(model.get_decoder() if has_towers else model).modules()} - {model.get_output_embeddings()}
        for part in model.modules():
            is_tower = getattr(part, "main_input_name", "input_ids") != "input_ids"
            if is_tower and model.get_input_embeddings() not in part.modules():
                text -= {*part.modules()}
        chosen = [name for name, each in layers.items() if each in text and name not in obstacles]
        chosen += [name for name in stacks if model.get_submodule(name.rpartition(".")[0]) in text]
        if not chosen:
            raise ConfigError(
                "task.lora.targets: no layer of this model can take an adapter. Train it in full."
            )
        return chosen
    # Experts' first two layers are fused, and better known by the names that they had.
    names = {name: name for name in (*layers, *stacks)} | {
        name.removesuffix("gate_up_proj") + half: name
        for name in stacks
        for half in ("gate_proj", "up_proj")
        if name.endswith(".gate_up_proj")
    }
    matched: set[str] = set()
    for target in targets:
        if not (matches := {name for name in names if f".{name}".endswith(f".{target}")}):
            hint = suggest(target, {name.rpartition(".")[2] for name in names})
            raise ConfigError(f"task.lora.targets: the model has no linear layer '{target}'. {hint}")
        if unfit := min(matches & obstacles.keys(), default=None):
            raise ConfigError(f"task.lora.targets: {unfit} {obstacles[unfit]}. Leave '{target}' out.")
        matched |= matches
    halves = Counter(names[name] for name in matched if names[name] not in matched)
    if fused := min((name for name, count in halves.items() if count == 1), default=None):
        raise ConfigError(
            f"task.lora.targets: name both gate_proj and up_proj, or neither: {fused} holds the two."
        )
    return sorted({names[name] for name in matched})


def _obstacles(model: Any, layers: dict[str, Any]) -> dict[str, str]:
    """For each layer with which an adapter would not train what merging it gives, the reason."""
    found = {}
    owners = Counter(each for module in model.modules() for each in module.parameters(recurse=False))
    for name, module in model.named_modules():
        # BLOOM reads them only with this setting.
        if not getattr(module, "slow_but_exact", True):
            continue
        for path in _weights_read_by(module.__class__):
            found[f"{name}.{path}".lstrip(".")] = (
                "has its weight read directly, which would bypass an adapter"
            )
    for name, layer in layers.items():
        if owners[layer.weight] > 1:
            other = (
                "the embeddings" if layer.weight is model.get_input_embeddings().weight else "another layer"
            )
            found[name] = f"is tied to {other}, so it could not be merged"
        elif not _is_plain(layer):
            found[name] = "is more than a linear layer"
        elif name.endswith(".out_proj") and "mamba" in model.config.model_type:
            found[name] = "takes no adapter of peft's in a Mamba model"
    return found


@cache
def _weights_read_by(kind: type) -> set[str]:
    """Each `self.PATH.weight` in a module's methods.

    A trial pass would not show them all: Mamba's kernels take the weight of a layer only on a GPU.
    """
    found = set()
    methods = (item for each in kind.__mro__ if each is not nn.Module for item in vars(each).items())
    for name, method in methods:
        if not inspect.isfunction(method) or "init" in name or "reset" in name:
            continue
        code = inspect.unwrap(method).__code__
        chains: list[list[Any]] = [[]]
        for step in dis.get_instructions(code) if "weight" in code.co_names else ():
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chains[-1].append(step.argval)
            elif step.opname != "EXTENDED_ARG":
                # Later Pythons load two variables in one step.
                chains.append(
                    [step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval]
                )
        for chain in chains:
            if (
                chain[:1] == ["self"]
                and "weight" in chain
                and chain[-1] not in ("dtype", "device", "shape", "type")
            ):
                found.add(".".join(chain[1 : chain.index("weight")]))
    return found


def _is_plain(layer: Any) -> bool:
    """A subclass may be a router, or have a matrix for each group."""
    if not isinstance(layer, nn.Linear) or type(layer).forward is nn.Linear.forward:
        return True
    try:
        output = layer(layer.weight.new_zeros(1, layer.in_features))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    return isinstance(output, Tensor) and output.shape == (1, layer.out_features)


def short_names(chosen: Collection[str], among: Iterable[str], least: int = 1) -> list[str]:
    """The shortest ends of the names, of `least` parts or more, that mean no others. Other tools expect those."""
    meanings: defaultdict[str, set[str]] = defaultdict(set)
    for name in among:
        for end in _ends(name):
            meanings[end].add(name)
    wanted = set(chosen)
    exact = {end for end, names in meanings.items() if names <= wanted}
    return sorted({next((end for end in _ends(name)[least - 1 :] if end in exact), name) for name in wanted})


def _ends(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def token_tables(model: Any) -> list[str]:
    """The names of the embeddings and of the head, or of just the former if the two are tied."""
    both = (model.get_output_embeddings(), model.get_input_embeddings())
    layers = {each.weight: each for each in both if isinstance(each, nn.Linear | nn.Embedding)}
    return [name for name, each in model.named_modules() if each in layers.values()]


def stored_table(pretrained: Pretrained, model: Any, layer: str) -> Tensor | None:
    """Mapped, so that only the rows that are looked at are read."""
    name, layout = f"{layer}.weight", pretrained.layout
    names = next(each for each in tied_names(model) if name in each)
    table = next(filter(None, map(layout.unconverted, names)), None)
    return table.read() if table and table.shape == model.get_parameter(name).shape else None


def untrained_tokens(pretrained: Pretrained, model: Any, among: set[int]) -> set[int]:
    """Special tokens whose rows are like others', or like their mean. No adapter before the head can single one out."""
    tokenizer, found = pretrained.tokenizer, set[int]()
    for table in (stored_table(pretrained, model, layer) for layer in token_tables(model)):
        if table is None:
            return set()
        added = {each for each in tokenizer.added_tokens_decoder if each < len(table)}
        special = sorted(added & among)
        spread = range(0, len(table), max(1, len(table) // 1000))
        others = {*added, *spread, *range(len(tokenizer), len(table))[:1000]}
        usual, rows = table[list(spread)].float(), table[special].float()
        mean = usual.mean(dim=0)
        near = _ALIKE * (usual - mean).norm(dim=1).median()
        twins = (torch.cdist(rows - mean, table[sorted(others)].float() - mean) < near).sum(dim=1) > 1
        # A row of zeros is the padding's.
        averaged = ((rows - mean).norm(dim=1) < near) & rows.any(dim=1)
        found |= {
            token for token, is_alike in zip(special, (twins | averaged).tolist(), strict=True) if is_alike
        }
    return found
