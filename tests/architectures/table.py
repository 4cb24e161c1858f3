"""Writes a sweep's results into the page of supported models."""

import re
from collections import defaultdict
from pathlib import Path

_PAGE = Path(__file__).parents[2] / "docs/use/models.md"
_TABLES = re.compile(r"(?<=<!-- make sweep-models -->\n).*(?=<!-- end -->)", re.DOTALL)


def write_table(results):
    def table(outcome, heading):
        groups = defaultdict(list)
        for result in results:
            if result.outcome == outcome:
                groups[result.detail].append(f"`{result.name}`")
        rows = [f"| {detail} | {', '.join(names)} |" for detail, names in sorted(groups.items())]
        return "\n".join([f"| {heading} | {sum(map(len, groups.values()))} architectures |", "|---|---|", *rows]) + "\n"

    tables = [
        table("equal", "Equal, with"),
        table("refused", "Refused, because"),
        table("untried", "Not tried, because"),
    ]
    _PAGE.write_text(_TABLES.sub(lambda _: "\n".join(tables), _PAGE.read_text()))
