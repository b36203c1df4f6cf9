"""Benchmark ForestQ against deep RL, with runs cached in DIRECTORY, and update docs/peers.md and docs/peers.png."""

import argparse
import re
from pathlib import Path

from benchmarks.peers import report
from benchmarks.peers.runs import collect_results, use_one_core
from benchmarks.problems import CONTROL, HELD_OUT, TUNING

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    use_one_core()
    control, tuning, held_out = (
        {task: collect_results(directory, task) for task in tasks} for tasks in (CONTROL, TUNING, HELD_OUT)
    )
    tables = {
        "time": report.format_time_table(control),
        "control": report.format_control_table(control),
        "tuning": report.format_suite_table(tuning),
        "held-out": report.format_suite_table(held_out),
    }
    page = (DOCS_DIRECTORY / "peers.md").read_text()
    for name, table in tables.items():
        print(table, end="\n\n")
        page = re.sub(f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\1{table}\n\2", page)
    (DOCS_DIRECTORY / "peers.md").write_text(page)
    report.plot_solve_times(control, DOCS_DIRECTORY / "peers.png")


main()
