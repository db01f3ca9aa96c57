import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.commands import ROOT


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = [*project["dependencies"], *extras["hf"], *extras["dashboard"], *extras["search"]]
    declared = {canonicalize_name(Requirement(each).name) for each in listed}
    source = "\n".join(path.read_text() for path in (ROOT / "hydraspeed").rglob("*.py"))
    imported = set(re.findall(r"^ *(?:import|from(?= \S+ import)) (\w+)", source, re.MULTILINE))
    owners = packages_distributions()
    libraries = imported - sys.stdlib_module_names - {"hydraspeed"}
    assert {name for name in libraries if not declared & set(map(canonicalize_name, owners[name]))} == set()
