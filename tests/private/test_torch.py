"""Each private name of torch that hydraspeed uses still does what it is used for."""

import ast
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import hydraspeed
from hydraspeed.private import torch as private

SOURCES = list(Path(hydraspeed.__file__).parent.rglob("*.py"))
# Members that are used where they are needed, since a wrapper around each would only hide them.
MEMBERS = {
    lambda: nn.BatchNorm1d(1): "_parameters _buffers _modules _apply _non_persistent_buffers_set",
    lambda: nn.Parameter(torch.ones(1)): "_version _base _backward_hooks _post_accumulate_grad_hooks _values",
    lambda: torch: "_foreach_copy_ _foreach_mul_ _foreach_norm _foreach_lerp_",
    lambda: nn.modules.batchnorm: "_BatchNorm _NormBase",
}


def test_the_listed_members_exist():
    for make, names in MEMBERS.items():
        assert not [name for name in names.split() if not hasattr(make(), name)]


def test_no_other_file_uses_a_private_name_that_is_not_ours_or_listed():
    trees = {path: ast.parse(path.read_text()) for path in SOURCES}
    nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]
    known = {name for names in MEMBERS.values() for name in names.split()} | {
        "_init_weights",  # Part of what the manual asks of a model.
        "_replace",
        "_asdict",
        "_fields",
    }
    for _, node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            known.add(node.name)
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            known.add(getattr(node, "attr", None) or node.id)
    found = set()
    for path, node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            whole = [f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names]
            names = [part for name in whole if not name.startswith("hydraspeed") for part in name.split(".")]
            assert "mock" not in names, path
        else:
            is_foreign = isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("os", "sys")
            names = [node.attr] if is_foreign else []
        if path.parent.name not in ("private", "plug_ins"):
            found |= {(path.name, name) for name in names if name[0] == "_" != name[1] and name not in known}
    assert not found


def test_every_name_of_the_module_is_used_in_this_file():
    own = {
        node.attr
        for node in ast.walk(ast.parse(Path(__file__).read_text()))
        if isinstance(node, ast.Attribute)
    }
    body = ast.parse(Path(private.__file__).read_text()).body
    defined = {
        getattr(node, "name", None) or node.targets[0].id
        for node in body
        if hasattr(node, "name") or hasattr(node, "targets")
    }
    assert not {name for name in (*defined, *private.__all__) if name[0] != "_"} - own


def test_trees():
    tree = {"a": [torch.ones(1), 2]}
    assert private.tree_leaves(private.tree_map_only(Tensor, len, tree)) == [1, 2]


def test_subclasses_and_modes_can_be_passed_by():
    seen = []

    class Loud(Tensor):
        @classmethod
        def __torch_function__(cls, *arguments):
            raise KeyError

    class Watch(private.EagerDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    values, loud = torch.ones(1), torch.ones(1).as_subclass(Loud)
    with private.without_subclasses():
        assert loud.sum() == 1
    with Watch():
        values.neg()
        for passing in (private.no_dispatch, private.without_dispatch_modes):
            with passing():
                values.abs()
    [operation] = seen
    assert isinstance(operation, private.OpOverload) and private.schema_of(operation).name == "aten::neg"
    assert issubclass(Watch, private.TorchDispatchMode) and not hasattr(
        Watch.__torch_dispatch__, "__wrapped__"
    )


def test_fake_tensors():
    assert not private.is_in_fake_mode()
    with private.FakeTensorMode():
        fake = torch.ones(2)
        assert isinstance(fake, private.FakeTensor) and private.is_in_fake_mode()
        for read in (fake.nonzero, fake[0].item):
            with pytest.raises(private.NEEDS_VALUES):
                read()
    with private.no_dispatch():
        huge = private.without_memory(1 << 50, torch.uint8, torch.device("cpu")).as_strided([2], [1])
    assert type(huge) is Tensor and huge.untyped_storage().nbytes() == 1 << 50


def test_memory_and_who_holds_it():
    weight = nn.Parameter(torch.ones(2))
    assert private.view_count(weight) == 1 and not private.is_held_by_torch(weight)
    view, loss = weight.data, weight.square()
    assert private.view_count(weight) == 2 and private.is_held_by_torch(weight) and loss.requires_grad
    assert private.identity_of(view.untyped_storage()) == private.identity_of(weight.untyped_storage())
    assert private.real_address(view) == view.data_ptr()
    assert private.has_storage(view) and not private.has_storage(view.to_sparse())
    with private.keeping_version(view):
        view.add_(1)
    assert view._version == 0


def test_autograds_state():
    seen, weight = [], torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: private.after_this_backward_pass(lambda: seen.append(weight.grad)))
    weight.register_hook(lambda _: seen.append(private.backward_pass()))
    weight.sum().backward()
    assert private.backward_pass() is None and isinstance(seen[0], int) and seen[1] is weight.grad
    assert private.saved_tensors_hooks() is None and not private.is_in_func_transform()
    with torch.autograd.graph.saved_tensors_hooks(abs, id):
        assert private.saved_tensors_hooks() == (abs, id)
        with pytest.raises(RuntimeError) as refusal:
            torch.func.grad(torch.sum)(weight)
    assert private.refuses_saved_tensors_hooks(refusal.value)
    assert torch.func.grad(lambda x: x.sum() * private.is_in_func_transform())(weight) == 1


def test_the_errors_without_a_type():
    class Full(io.BytesIO):
        def write(self, data):
            if len(data) > 1000:
                raise OSError
            return super().write(data)

    with pytest.raises(RuntimeError) as short:
        torch.save(torch.ones(1000), Full())
    (freed := torch.ones(4)).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError) as gone:
        freed.as_strided([2], [1])
    assert private.is_a_short_write(short.value) and private.met_a_freed_storage(gone.value)
    assert not private.is_a_short_write(gone.value) and not private.met_a_freed_storage(short.value)


def test_the_compiler():
    torch.compiler.reset()
    seen, layer = [], nn.Linear(1, 1)
    private.while_compiling(seen.append)
    with private.before_compiling(lambda _: seen.append("before")):
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    torch.compile(lambda x: x + 2, backend="eager")(torch.ones(1))
    torch.compiler.reset()
    assert seen == [True, "before", False, True, False]
    assert not private.is_compiled(layer) and private.is_compiled(torch.compile(layer))
    for compile_it in (nn.Module.compile, lambda each: setattr(each, "forward", torch.compile(each.forward))):
        compile_it(layer := nn.Linear(1, 1))
        assert private.is_compiled(layer)
    for allowed in (False, True):
        private.donate_buffers(allowed)
        assert torch._functorch.config.donated_buffer is allowed


def test_distributed_tensors_and_fsdp(ranks):
    def work():
        mesh = init_device_mesh("cpu", (2,))
        first, second = (
            distribute_tensor(each * torch.arange(4.0).view(4, 1), mesh, [Shard(0)]) for each in (1, 2)
        )
        private.share_local_values(first, second)
        assert private.local_values(first).tolist() == [4 * dist.get_rank(), 4 * dist.get_rank() + 2]
        assert private.default_store().add("visits", 1) > 0
        layer = dist.fsdp.fully_shard(nn.Linear(2, 2), mesh=mesh)
        with pytest.raises(RuntimeError):
            layer(torch.ones(3))
        private.reset_fsdp([layer])
        assert type(layer.weight) is type(first) and layer(torch.ones(2)).shape == (2,)
        layer.unshard()
        whole = dict(layer.named_parameters())
        with private.without_fsdp_hooks([layer]):
            layer(torch.ones(2))
            assert layer.weight is whole["weight"]
        private.undo_fully_shard(layer)
        assert type(layer) is nn.Linear and not layer._forward_pre_hooks and not layer._state_dict_pre_hooks
        dist.fsdp.fully_shard(layer, mesh=mesh)(torch.ones(2))

    ranks(2).run(work)


@pytest.mark.slow
def test_the_fake_group():
    script = f"import torch, {private.__name__} as p; g = p.{private.start_fake_group.__name__}(64); "
    script += "torch.distributed.all_reduce(torch.ones(1)); print(g.size())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "64\n"


def test_sizes_that_are_marked_or_happen_to_be_equal_are_compiled_once():
    def graphs_for(shapes, prepare=lambda tensor: None, **options):
        graphs = []
        torch.compiler.reset()
        double = torch.compile(
            lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph, **options
        )
        for shape in shapes:
            prepare(tensor := torch.ones(shape))
            double(tensor)
        return len(graphs)

    assert graphs_for([4, 5]) == 2
    assert graphs_for([4, 5], lambda tensor: private.mark_dynamic(tensor, 0)) == 1
    private.keep_equal_sizes_apart()
    assert graphs_for([(4, 4), (4, 5)], dynamic=True) == 1
