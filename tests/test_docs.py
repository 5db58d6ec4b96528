import contextlib
import importlib.util
import io
import operator
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from torchragged import RaggedBatch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = {"guide.md", "trainers.md"}
# A block of code, and the output that is shown right after it.
BLOCK = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)


def name_of(page):
    return page.name


def programs():
    """A page's code runs from top to bottom, but each recipe has to run on its own."""
    for page in PAGES:
        text = page.read_text()
        for part in text.split("\n## ") if page.name in RECIPES else [text]:
            if blocks := BLOCK.findall(part):
                recipe = f"#{anchor(part.splitlines()[0])}" if page.name in RECIPES else ""
                yield pytest.param(page, blocks, id=page.name + recipe)


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize(("page", "blocks"), list(programs()))
def test_the_code_runs_and_prints_what_is_shown(page, blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = {"__name__": "page"}
    for code, shown in blocks:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, page, "exec"), names)
        assert not shown or printed.getvalue() == shown


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            assert heading in map(anchor, re.findall(r"^#+ (.*)", prose(target), re.MULTILINE))


def test_every_page_and_example_is_listed():
    table = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []
    guide = (ROOT / "docs/guide.md").read_text()
    assert [path.name for path in ROOT.glob("examples/*.py") if f"/{path.name})" not in guide] == []


def table_of_axes():
    section = (ROOT / "docs/operations.md").read_text().split("### Operations that take a `dim`")[1]
    rows = re.findall(
        r"^\| (`.*) \| (.*) \| (.*) \| (.*) \|$", section.split("\n#")[0], re.MULTILINE
    )
    return {name: cells for names, *cells in rows for name in re.findall(r"`(.*?)`", names)}


def call_along(name, x, dim):
    home = next(m for m in (torch.Tensor, torch, F) if hasattr(m, name.partition(".")[0]))
    function = operator.attrgetter(name)(home)
    places, two = torch.zeros_like(x).long(), torch.tensor([1, 0])
    calls = {
        "cat stack": lambda: function([x, x], dim),
        "cosine_similarity cross": lambda: function(x, x, dim),
        "quantile nanquantile": lambda: function(x, 0.3, dim),
        "topk kthvalue chunk tensor_split repeat_interleave roll": lambda: function(x, 2, dim),
        "split": lambda: function(x, 5, dim),
        "glu": lambda: function(torch.cat([x, x], 1), dim),
        "take_along_dim": lambda: function(x, places, dim),
        "gather": lambda: function(x, dim, places),
        "scatter scatter_add": lambda: function(x, dim, places, x),
        "scatter_reduce": lambda: function(x, dim, places, x, "amax"),
        "index_select": lambda: function(x, dim, two),
        "index_fill": lambda: function(x, dim, two, 0.0),
        "index_add index_copy": lambda: function(x, dim, two, x.index_select(dim, two)),
        "unflatten": lambda: function(x, dim, (-1, 3)),
        "narrow unfold": lambda: function(x, dim, 1, 2),
        "select transpose": lambda: function(x, dim, 1),
        "flip": lambda: function(x, dim),
    }
    special = [call for names, call in calls.items() if name in names.split()]
    if special:
        return special[0]()
    return function(x) if dim is None else function(x, dim=dim)


@pytest.mark.parametrize("name", table_of_axes())
def test_operations_take_the_axes_that_are_listed(name):
    x = RaggedBatch.from_images([torch.rand(3, *size) for size in [(6, 9), (9, 6), (6, 6)] * 2])
    images, constant, ragged = table_of_axes()[name]
    for dim, cell in enumerate([images, constant, ragged, ragged]):
        if cell.startswith("yes"):
            call_along(name, x, dim)
        else:
            with pytest.raises(RuntimeError, match=r"not supported on a RaggedBatch|split among"):
                call_along(name, x, dim)
    if images.startswith("only"):
        call_along(name, x, (0, 2, 3) if "together" in images else None)


def test_the_list_of_operations_is_current():
    spec = importlib.util.spec_from_file_location("script", ROOT / "scripts/list_operations.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    assert script.PAGE.read_text() == script.page(), "run scripts/list_operations.py"
