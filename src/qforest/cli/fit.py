"""`qforest fit`: offline RL on a logged dataset, with off-policy evaluation."""

import json
from pathlib import Path

import qforest
from qforest._core.files import choose_default_path, write_unique_file
from qforest._core.progress import track_phase
from qforest.cli.log_options import NO_LOG_OPTIONS, LogOptions
from qforest.cli.parsing import AsJson, OutputPath, check_output_paths


def fit(
    log: Path,
    /,
    *,
    options: LogOptions = NO_LOG_OPTIONS,
    seed: int = 0,
    output: OutputPath = None,
    report: Path | None = None,
    as_json: AsJson = False,
) -> None:
    """Learn a policy from a log of past decisions (offline RL), and estimate its gain by off-policy evaluation.

    Parameters
    ----------
    log
        A CSV, TSV, xlsx or Parquet file with one row for each decision, or a local Minari dataset's id or directory.
    seed
        The same log and seed give the same policy.
    output
        Where to save the policy. By default a new .qf file named after the log.
    report
        The HTML page. By default, name-report.html beside name.qf, with a number if another file has that name.
    """
    from qforest._core.storage import encode_qf
    from qforest.reporting.page import print_sections

    policy_path = output or Path(f"{log.stem}.qf")
    check_output_paths((policy_path, ".qf"), (report or _choose_report_path(policy_path), ".html"))
    policy = qforest.fit(log, **options.to_keywords(), seed=seed, progress=True)
    if output:
        policy.save(output)
    else:
        output = Path(write_unique_file(policy_path, encode_qf(*policy.serialize())))
    report = report or _choose_report_path(output)
    with track_phase(f"Writing {report}"):
        policy.report.save(report)
    if as_json:
        print(json.dumps({"path": str(output), "report": str(report)} | policy.report.to_json()))
    else:
        print(policy.report.headline, end="\n\n")
        print_sections(policy.report.sections)
        print(f"Saved {output} and {report}")


def _choose_report_path(policy_path: Path) -> Path:
    return choose_default_path(policy_path.with_name(f"{policy_path.stem}-report.html"))
