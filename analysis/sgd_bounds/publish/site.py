"""The Sphinx extension that runs each chapter through papermill, and fills in computed text, as the book is built."""

import os
import re
import tempfile
from itertools import count
from pathlib import Path
from typing import Any

import joblib
import nbformat
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.environment import BuildEnvironment
from sphinx.errors import SphinxError

from sgd_bounds.files import LIBRARY, STORED
from sgd_bounds.progress import BUILDING
from sgd_bounds.publish import notebooks
from sgd_bounds.publish.chapter import CAPTION

MARKER = re.compile(r"^<!-- (\w+) -->$", re.MULTILINE)
AT_ONCE = 4  # the most chapters to run together, since each has its own PyTorch in memory
_EXECUTED: dict[str, str] = {}


def run_chapters(app: Sphinx, env: BuildEnvironment, docnames: list[str]) -> None:
    """Before any page is read. joblib shares the cores out, so that the kernels' threads do not wait on each other."""
    os.environ[BUILDING] = "1"
    paths = {name: path for name in docnames if (path := Path(env.doc2path(name))).suffix == ".ipynb"}
    repository = app.config.html_theme_options.get("repository_url")
    parallel = joblib.Parallel(min(AT_ONCE, joblib.cpu_count()), batch_size=1)
    texts = parallel(joblib.delayed(_executed)(path, repository) for path in paths.values())
    _EXECUTED.update(zip(paths, texts, strict=True))


def compute(app: Sphinx, docname: str, source: list[str]) -> None:
    if docname not in _EXECUTED and not MARKER.search(source[0]):
        return
    for file in [*LIBRARY.rglob("*.py"), *STORED.rglob("*.*")]:
        app.env.note_dependency(str(file))
    if docname in _EXECUTED:
        source[0] = _EXECUTED[docname]
    else:
        from sgd_bounds.publish.pages import PARTS

        source[0] = MARKER.sub(lambda match: PARTS[match[1]](), source[0])


def _executed(path: Path, repository: str | None) -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            notebook = notebooks.execute(path, cwd=folder)
        except notebooks.ChapterFailed as error:
            raise SphinxError(f"A chapter failed. {error}") from error
    for cell in notebook.cells:
        shown = cell.metadata.setdefault("mystnb", {})
        for output in cell.get("outputs", []):
            if image := output.get("metadata", {}).get("image/png"):  # MyST-NB looks for alt text on the cell
                shown["image"] = {name: str(value) for name, value in image.items()}
        what = "parameters" if "parameters" in cell.metadata.tags else "code"
        shown |= {"code_prompt_show": f"Show the {what}", "code_prompt_hide": f"Hide the {what}"}
    if repository:
        line = f'On Colab, first run `%pip install "sgd-bounds @ git+{repository}"`.'
        notebook.cells.append(nbformat.v4.new_markdown_cell(line))
    labels = (f"**Figure {int(path.stem[:2])}.{number}.**" for number in count(1))
    return re.sub(re.escape(CAPTION), lambda _: next(labels), nbformat.writes(notebook))


def link_repository(app: Sphinx, config: Config) -> None:
    """With the address of a GitHub repository, each chapter gets Binder and Colab buttons."""
    options, address = config.html_theme_options, os.environ.get("SGD_BOUNDS_REPOSITORY", "").rstrip("/")
    options |= {"repository_url": address, "repository_branch": "main", "use_repository_button": bool(address)}
    launch = {"binderhub_url": "https://mybinder.org", "colab_url": "https://colab.research.google.com"}
    options["launch_buttons"] = launch | {"notebook_interface": "jupyterlab"} if address else {}


def drop_thebe(app: Sphinx, page: str, template: str, context: dict[str, Any], doctree: object) -> None:
    """The stock page loads Thebe, which the book does not use, twice, and the second copy throws."""
    for files in (context["script_files"], context["css_files"]):
        files[:] = [file for file in files if "thebe" not in f"{file.filename}{file.attributes}".lower()]


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("config-inited", link_repository, priority=100)
    app.connect("env-before-read-docs", run_chapters)
    app.connect("source-read", compute)
    app.connect("html-page-context", drop_thebe, priority=900)
    return {"parallel_read_safe": False}
