"""What needs more than one file, or the file's own names for things."""

import pytest

from torchstray.lint.files.workspace import Workspace

BODY = """
class Net({base}):
    def __init__(self):
        super().__init__()
        self.eye = {torch}.eye(4)
    def step(self, x: {torch}.Tensor):
        return x @ self.eye
"""


def paths(checker):
    return [each.finding.path for each in checker.diagnostics if each.finding.severity != "note"]


@pytest.mark.parametrize(
    ("imports", "base"),
    [
        ("", "th.nn.Module"),
        ("from torch.nn import Module as M", "M"),
        ("from torch.nn import *", "Module"),
        ("import torch.nn as layers\nBase = layers.Module", "Base"),
        ("import pytorch_lightning as pl", "pl.LightningModule"),
        ("from transformers import BertPreTrainedModel", "BertPreTrainedModel"),
        ("try:\n    from torch.nn import Module\nexcept ImportError:\n    Module = object", "Module"),
    ],
)
def test_module_bases(imports, base, lint):
    findings = lint(f"import torch as th\n{imports}" + BODY.format(base=base, torch="th")).findings
    assert [finding.path for finding in findings] == ["Net.eye"]


@pytest.mark.parametrize("base", ["object", "torch.autograd.Function", "torch.utils.data.Dataset"])
def test_other_bases(base, lint):
    assert not lint("import torch" + BODY.format(base=base, torch="torch")).everything


@pytest.mark.parametrize(
    ("imports", "base"),
    [
        ("from ..core import Base", "Base"),
        ("from pkg import Base", "Base"),
        ("from pkg.core.base import Base as B", "B"),
        ("import pkg.core.base", "pkg.core.base.Base"),
        ("from .. import core", "core.Base"),
        ("from pkg.core import *", "Base"),
    ],
)
def test_base_in_a_file_that_is_not_named(imports, base, check):
    files = {
        "pkg/__init__.py": "from .core import Base",
        "pkg/core/__init__.py": "from .base import *",
        "pkg/core/base.py": "from torch import nn\nclass Root(nn.Module): pass\nclass Base(Root): pass",
        "pkg/models/__init__.py": "",
        "pkg/models/net.py": f"import torch\n{imports}" + BODY.format(base=base, torch="torch"),
    }
    assert paths(check(files, "pkg/models/net.py")) == ["Net.eye"]


def test_import_cycles_and_broken_neighbours_end(check):
    files = {
        "a.py": "from b import B, X\nfrom c import C\nclass A(B, X, C): pass",
        "b.py": "from a import A, X\nclass B(A): pass",
        "c.py": "def (:",
    }
    assert paths(check(files, "a.py", "b.py")) == []


def test_call_site_in_another_file_gives_a_finding_and_a_fix(check, tmp_path):
    files = {
        "stack.py": """
            from torch import nn
            class Stack(nn.Module):
                def __init__(self, layers):
                    super().__init__()
                    self.layers = layers
                def forward(self, x):
                    return self.layers[0](x)
        """,
        "train.py": "from torch import nn\nfrom stack import Stack\nmodel = Stack([nn.Linear(2, 2)])",
    }
    assert paths(check(files, "stack.py")) == paths(check(files, "train.py")) == []
    checker = check(files)
    assert paths(checker) == ["Stack.layers"]
    checker.fix(lambda: lambda finding: True)
    assert paths(checker) == []
    assert b"self.layers = nn.ModuleList(layers)" in checker.workspace.content(str(tmp_path / "stack.py"))


def test_one_finding_for_a_base_with_many_subclasses(check):
    files = {"base.py": "import torch" + BODY.format(base="torch.nn.Module", torch="torch")}
    files |= {f"sub{i}.py": "from base import Net\nclass Sub(Net): pass" for i in range(3)}
    assert paths(check(files)) == ["Net.eye"]


@pytest.mark.parametrize(
    ("imports", "spelling", "added"),
    [
        ("from torch import nn as layers", "layers.ModuleList", ""),
        ("import torch as th", "th.nn.ModuleList", ""),
        ("import torch\nfrom torch.nn import ModuleList", "ModuleList", ""),
        ("", "torch.nn.ModuleList", "import torch\n"),
    ],
)
def test_fix_uses_the_names_of_the_file(imports, spelling, added, lint):
    head = '"""Doc."""\nfrom __future__ import annotations\n'
    rest = f"""from torch.nn import Linear, Module\n{imports}
class Net(Module):
    def __init__(self):
        super().__init__()
        self.a = [Linear(2, 2), Linear(2, 2)]
        self.b = [Linear(2, 2), Linear(2, 2)]
    def forward(self, x):
        return self.a[0](self.b[0](x))
"""
    expected = rest.replace("= [", f"= {spelling}([").replace("2)]", "2)])")
    assert lint(head + rest).fixed().decode() == head + added + expected


def test_buffer_is_unsafe_where_from_pretrained_builds_the_model(lint):
    source = "import torch\nfrom transformers import PreTrainedModel"
    (finding,) = lint(source + BODY.format(base="PreTrainedModel", torch="torch")).findings
    assert finding.fix == "unsafe"
    assert "from_pretrained" in finding.detail


@pytest.mark.parametrize(
    ("made", "used", "severity", "rule"),
    [
        ("torch.eye(4)", "x @ self.eye", "error", "unregistered-tensor"),
        ("torch.eye(4, device=device)", "x @ self.eye", "note", "unregistered-tensor"),
        ("torch.eye(4)", "unknown(x, self.eye)", "warning", "unregistered-tensor"),
        ("torch.eye(4)", "x", "note", "unregistered-tensor"),
        ("torch.eye(4)", "x @ self.eye.to(x)", "note", "repeated-transfer"),
    ],
)
def test_severity_says_how_sure_the_harm_is(made, used, severity, rule, lint):
    (finding,) = lint(f"""
        import torch
        class Net(torch.nn.Module):
            def __init__(self, device):
                super().__init__()
                self.eye = {made}
            def forward(self, x):
                return {used}
    """).everything
    assert (finding.severity, finding.rule) == (severity, rule)


def test_one_name_does_not_load_a_whole_library(check, tmp_path, monkeypatch):
    files = {f"zoo/m{i}.py": "" for i in range(50)}
    files["zoo/__init__.py"] = "".join(f"from .m{i} import *\n" for i in range(50))
    files["net.py"] = "import torch\nfrom zoo import Base" + BODY.format(base="Base", torch="torch")
    read, content = [], Workspace.content
    monkeypatch.setattr(Workspace, "content", lambda self, path: read.append(path) or content(self, path))
    check(files, "net.py")
    assert str(tmp_path / "zoo/__init__.py") in read
    assert len(read) < 10


NET = "import torch\n" + BODY.format(base="torch.nn.Module", torch="torch")
SETS_DEFAULT = "torch.set_default_tensor_type('torch.cuda.FloatTensor')"


def test_a_script_sets_the_default_device_for_its_whole_project(check):
    assert paths(check({"models/net.py": NET, "train.py": f"import torch\n{SETS_DEFAULT}"})) == []


def test_a_message_that_quotes_the_call_sets_no_default(check):
    advice = 'raise ValueError("Do not call `torch.set_default_device(device)` here.")'
    assert paths(check({"models/net.py": NET, "train.py": advice})) == ["Net.eye"]


def test_a_class_sets_the_default_device_only_for_its_folder(check):
    trainer = f"import torch\nclass Trainer:\n    def start(self):\n        {SETS_DEFAULT}"
    files = {"zoo/__init__.py": "", "zoo/text/__init__.py": "", "zoo/text/trainer.py": trainer}
    checker = check(files | {"zoo/net.py": NET, "zoo/text/net.py": NET.replace("Net", "Reader")})
    assert paths(checker) == ["Net.eye"]


@pytest.mark.parametrize(("count", "warnings"), [(2, 2), (20, 0)])
def test_a_guess_about_callers_is_only_a_note_in_a_large_library(check, count, warnings):
    cache = """
        import torch
        class Grid(torch.nn.Module):
            grid = None
            def forward(self, x):
                if self.grid is None:
                    self.grid = torch.arange(4, device=x.device)
                return x + self.grid
    """
    checker = check({f"grid{index}.py": cache for index in range(count)})
    assert (len(checker.diagnostics), len(paths(checker))) == (count, warnings)


MOVES_A_MODEL = {"train.py": "import torch\nmodel = torch.load('model.pt')\nmodel.to('cuda')"}
CUTOUT = """
    import torch
    class Cutout(torch.nn.Module):
        def forward(self, {name}: torch.Tensor):
            return {name} * torch.ones(8, 8)
"""


@pytest.mark.parametrize(
    ("file", "name", "reported"),
    [
        ("transforms/cutout.py", "img", 0),
        ("augmentations.py", "image", 0),
        ("transforms/coupling.py", "x", 1),
        ("models/cutout.py", "img", 1),
    ],
)
def test_a_transform_of_images_is_taken_to_run_in_the_data_loader(check, file, name, reported):
    assert len(paths(check({file: CUTOUT.format(name=name)} | MOVES_A_MODEL))) == reported


@pytest.mark.parametrize(
    ("index", "step", "reported"), [("0", "pass", 0), ("0", "self.ids.add_(1)", 1), (":2", "pass", 1)]
)
def test_one_element_of_a_constant_buffer_may_stay_behind(check, index, step, reported):
    net = f"""
        import torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("ids", torch.arange(4))
                self.first = self.ids[{index}]
            def forward(self, x):
                {step}
                return x + self.first
    """
    assert len(paths(check({"net.py": net} | MOVES_A_MODEL))) == reported


@pytest.mark.parametrize(("name", "reported"), [("Transform", 0), ("Head", 1)])
def test_a_transform_of_a_dict_is_taken_to_run_in_the_data_loader(check, name, reported):
    source = f"""
        import torch
        class {name}(torch.nn.Module):
            def forward(self, batch: dict[str, torch.Tensor]):
                return batch["x"] * torch.ones(8, 8)
    """
    assert len(paths(check({"net.py": source} | MOVES_A_MODEL))) == reported
