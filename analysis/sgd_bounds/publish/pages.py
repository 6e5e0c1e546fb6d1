"""The computed parts of the book's Markdown pages. A line `<!-- name -->` in a page is replaced by `PARTS[name]()`."""

from functools import cache
from html import escape
from itertools import groupby

from sgd_bounds.publish import notebooks
from sgd_bounds.publish.claims import Claim, claims
from sgd_bounds.publish.parameters import in_order

VERDICTS = ("derived", "derived with a repair", "approximate", "supported", "inconclusive", "contradicted", "not run")
_claims = cache(claims)


def _badge(verdict: str) -> str:
    return f'<span class="verdict {verdict.split()[0]}">{verdict}</span>'


def _link(claim: Claim, text: str) -> str:
    return f"[{text}](../notebooks/{claim.chapter}.ipynb)"


def claims_table() -> str:
    lines = []
    for scale, group in groupby(_claims(), lambda claim: (claim.scale, claim.scale == "Symbolic." or claim.chapter)):
        lines += ["", "| Claim | Verdict |", "|---|---|"]
        for claim in group:
            source = _link(claim, f"Chapter {int(claim.chapter[:2])}")
            evidence = escape(claim.evidence, quote=False)
            lines.append(f"| {claim.statement}<br><small>{evidence} {source}</small> | {_badge(claim.verdict)} |")
        lines += ["", f"<small>**Scale.** {escape(scale[0], quote=False)}</small>"] * bool(scale[0])
    return "\n".join(lines)


def verdicts() -> str:
    """For the introduction: the count of each verdict, which opens to name its claims."""
    lines = [f"Of the {len(_claims())} claims in the authors' talk:", ""]
    for verdict in VERDICTS:
        if own := [f"- {_link(claim, claim.statement)}" for claim in _claims() if claim.verdict == verdict]:
            summary = f'<details class="tally"><summary>{len(own)} {_badge(verdict)}</summary>'
            lines += [summary, "", *own, "", "</details>", ""]
    return "\n".join(lines)


def parameters() -> str:
    lines = []
    for path in notebooks.chapters():
        lines += ["", f"## [{path.stem}](../notebooks/{path.name})", "", "| Name and default | Meaning |", "|---|---|"]
        for field in in_order(notebooks.parameters_class(path)):
            default = list(field.default) if isinstance(field.default, tuple) else field.default
            meaning = f"{field.metadata['doc']}<br><small>Allowed: {field.metadata['kind'].allowed}.</small>"
            lines.append(f"| `{field.name}`<br><small>`{default}`</small> | {meaning} |")
    return "\n".join(lines)


PARTS = {"claims": claims_table, "verdicts": verdicts, "parameters": parameters}
