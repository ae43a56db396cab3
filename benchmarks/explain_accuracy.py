"""Scores `preflight explain` on labelled logs.

    python benchmarks/explain_accuracy.py FOLDER [--verbose]

FOLDER holds ID.log files (or ID folders) and an index.tsv with the columns `id`, `cause` (`none` for a healthy log) and
`decidable_from_log_alone` (`yes` or `no`). Where the log cannot decide, `unknown` is as right as the label.
"""

import argparse
import csv
import sys
from dataclasses import dataclass
from pathlib import Path

from preflight.explain.answer import explain_logs
from preflight.model.errors import BadInput

COLUMNS = ("id", "cause", "decidable_from_log_alone")


@dataclass(frozen=True)
class Case:
    id: str
    label: str
    decidable: bool
    answer: str
    confidence: str

    @property
    def right(self) -> bool:
        return self.answer == self.label or (not self.decidable and self.answer == "unknown")


def cases(folder: Path) -> list[Case]:
    with (folder / "index.tsv").open(encoding="utf-8-sig", newline="") as index:
        rows = csv.DictReader(index, delimiter="\t", restval="")
        if missing := [column for column in COLUMNS if column not in (rows.fieldnames or ())]:
            raise BadInput(f"{index.name} lacks the columns {', '.join(missing)}")
        return [_case(folder, *(row[column].strip() for column in COLUMNS)) for row in rows]


def _case(folder: Path, name: str, label: str, decidable: str) -> Case:
    path = folder / name if (folder / name).exists() else folder / f"{name}.log"
    root = next((finding for finding in explain_logs([str(path)]) if finding.status == "fail"), None)
    answer, confidence = (str(root.cause), root.evidence["confidence"]) if root else ("none", "")
    return Case(name, label, decidable == "yes", answer, confidence)


def score(title: str, group: list[Case]) -> str:
    right = sum(case.right for case in group)
    return f"{title}: {right} of {len(group)}" + (f" ({right / len(group):.0%})" if group else "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--verbose", action="store_true", help="list the right answers too")
    options = parser.parse_args()
    try:
        results = cases(options.folder)
    except (BadInput, OSError) as error:
        parser.error(str(error))
    for case in results:
        if options.verbose or not case.right:
            mark = "right" if case.right else "WRONG"
            print(f"{mark}  {case.id}  labelled {case.label}, answered {case.answer} {case.confidence}".rstrip())
    print(score("decidable, right cause", [case for case in results if case.decidable]))
    print(score("undecidable, the label or unknown", [case for case in results if not case.decidable]))
    print(score("healthy, no failure", [case for case in results if case.label == "none"]))
    print(f"wrong and certain: {sum(not case.right and case.confidence == 'certain' for case in results)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
