"""What a chapter needs around its argument: validated parameters, checked sentences, figures and an output folder."""

import ast
import io
import json
import math
import warnings
from pathlib import Path
from typing import Any, Generic, TypeVar

import attrs
import pandas as pd
from IPython.display import HTML, Image, Markdown, display
from matplotlib.figure import Figure

from sgd_bounds.files import write_atomically
from sgd_bounds.publish.parameters import Parameters, TrainingParameters
from sgd_bounds.publish.theme import apply_theme
from sgd_bounds.settings import SettingError, build

P = TypeVar("P", bound=Parameters)
CAPTION = "**Figure.**"  # the site numbers these


class Chapter(Generic[P]):
    """One run of a chapter. Make it as `Chapter(ItsParameters, globals())`, and end with `finish()`."""

    def __init__(self, cls: type[P], namespace: dict[str, Any]) -> None:
        names = [name for name in attrs.fields_dict(cls) if name in namespace] + _assigned(namespace)
        self.parameters = build(cls, {name: namespace.get(name) for name in names})
        place = attrs.filters.exclude("output_dir", "device", "jobs")
        self.published = attrs.asdict(self.parameters, filter=place) == attrs.asdict(cls(), filter=place)
        if isinstance(self.parameters, TrainingParameters):
            from sgd_bounds.devices import resolve

            self.device = resolve(self.parameters.device)
        self.results: dict[str, float] = {}
        self._files: dict[str, bytes] = {}
        self._folder = _prepare(self.parameters.output_dir)
        apply_theme()
        warnings.filterwarnings("ignore", "IProgress not found")  # the hub's client asks for widgets on import

    def say(self, text: str) -> None:
        """Show Markdown that holds computed numbers."""
        display(Markdown(text))

    def check(self, holds: object, statement: str) -> None:
        """An identity or a proved inequality. It must hold at any parameters."""
        if not holds:
            raise AssertionError(f"This check failed: {statement}")

    def finding(self, holds: object, statement: str, evidence: str = "") -> None:
        """State an empirical result. It must hold at the published parameters; at others, say whether it does."""
        if self.published:
            self.check(holds, f"{statement} {evidence}")
            self.say(f"**{statement}** {evidence}")
        elif holds:
            self.say(f"**{statement}** This holds at your parameters too. {evidence}")
        else:
            self.say(f"**Not at your parameters:** the published page finds, “{statement}” Here: {evidence}")

    def report(self, **numbers: Any) -> None:
        """Headline numbers for results.json. One that is None or not finite is left out."""
        for name, number in numbers.items():
            self.results.pop(name, None)
            if number is not None and math.isfinite(number):
                self.results[name] = int(number) if pd.api.types.is_integer(number) else float(number)

    def figure(self, figure: Figure, name: str, table: pd.DataFrame, *, alt: str, caption: str) -> None:
        """Show a figure, one to a cell, and keep it with the table behind it."""
        png = _render(figure, "png")
        if self._folder:
            self._files |= {f"{name}.png": png, f"{name}.pdf": _render(figure, "pdf"), f"{name}.csv": _csv(table)}
        display(Image(png, alt=alt, width=round(105 * figure.get_figwidth())))
        self.say(f"<small>{CAPTION} {caption}</small>")

    def table(self, table: pd.DataFrame, name: str, *, digits: int = 3) -> None:
        """Show a table, without its index, and keep it. Cells are plain text, in which $maths$ is not typeset."""
        self._files[f"{name}.csv"] = _csv(table)
        html = table.to_html(index=False, border=0, na_rep="–", float_format=lambda x: number(x, digits))
        display(HTML(f'<div class="scroll">{html}</div>'))

    def finish(self) -> None:
        """Write the output folder. results.json comes last, so a folder that has it is complete."""
        if not self._folder:
            return
        record = self._folder / "run.json"
        if record.exists():  # a figure from an earlier run must not pass for one of this run
            for name in set(json.loads(record.read_text()).get("files", [])) - set(self._files):
                (self._folder / Path(name).name).unlink(missing_ok=True)
        run = {"parameters": attrs.asdict(self.parameters), "files": sorted(self._files)}
        for name, content in (self._files | {record.name: _json(run), "results.json": _json(self.results)}).items():
            write_atomically(self._folder / name, content)


def number(x: float, digits: int = 3) -> str:
    """A number for prose, to `digits` significant digits, with an exponent only when it is extreme.

    >>> number(0.026134), number(12345.6), number(2.5e-9)
    ('0.0261', '12,300', '2.5e-09')
    """
    rounded = float(f"{x:.{digits}g}")
    return f"{rounded:,.0f}" if 10 ** (digits - 1) <= abs(rounded) < 1e9 else f"{x:.{digits}g}"


def span(values: Any, digits: int = 2) -> str:
    """The range of some numbers, for prose.

    >>> span([3.14, 0.5, math.nan]), span([1.0, 1.01])
    ('0.5 to 3.1', '1')
    """
    values = pd.Series(values)
    return " to ".join(dict.fromkeys(number(x, digits) for x in (values.min(), values.max())))


def _assigned(namespace: dict[str, Any]) -> list[str]:
    """The names set by the latest parameters cell, which papermill only warns about when it does not know them."""
    cells = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters")]
    nodes = ast.walk(ast.parse(cells[-1] if cells else ""))
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _prepare(output_dir: str | None) -> Path | None:
    if output_dir is None:
        return None
    folder = Path(output_dir).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "results.json").unlink(missing_ok=True)
    except OSError as error:
        raise SettingError(f"output_dir must be a folder that can be written; {folder}: {error.strerror}.") from None
    return folder


def _render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=170, facecolor="white")
    return buffer.getvalue()


def _csv(table: pd.DataFrame) -> bytes:
    return table.to_csv(index=False).encode()


def _json(values: dict[str, Any]) -> bytes:
    return json.dumps(values, indent=2).encode() + b"\n"
