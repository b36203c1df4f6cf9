"""Markdown tables and a plot of ForestQ against deep RL. `results` is indexed by task, and then by algorithm."""

import statistics

from matplotlib.figure import Figure

from benchmarks.peers.runs import BASELINES, FOREST_Q
from benchmarks.time_to_solve import compute_median, is_solved


def _format_table(headers, rows, text_column_count=1):
    lines = headers, ["---"] * text_column_count + ["--:"] * (len(headers) - text_column_count), *rows
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _format_range(runs, field, spec):
    values = [getattr(run, field) for run in runs]
    return f"{compute_median(runs, field):{spec}} ({min(values):{spec}} to {max(values):{spec}})".replace("-", "−")


def _format_solved_count(runs):
    return f"{sum(run.solved for run in runs)} of {len(runs)}"


def _format_time(seconds):
    return f"{seconds:.2g}" if seconds < 100 else f"{seconds:.0f}"


def _compute_speedup(by_algorithm):
    return min(compute_median(by_algorithm[name], "seconds") for name in BASELINES) / compute_median(
        by_algorithm[FOREST_Q], "seconds"
    )


def format_time_table(results):
    rows = [
        [
            task.name,
            *(_format_time(compute_median(runs, "seconds")) for runs in by_algorithm.values()),
            f"{_compute_speedup(by_algorithm):.0f}×",
        ]
        for task, by_algorithm in results.items()
    ]
    mean = statistics.geometric_mean(map(_compute_speedup, results.values()))
    rows.append(["Geometric mean", *[""] * (1 + len(BASELINES)), f"**{mean:.0f}×**"])
    return _format_table(["Seconds to solve", FOREST_Q, *BASELINES, "Lead over the fastest"], rows)


def format_control_table(results):
    rows = [
        [
            *(task.name * (algorithm == FOREST_Q), algorithm, _format_solved_count(runs)),
            *(
                _format_range(runs, "seconds", ".2f" if algorithm == FOREST_Q else ".1f"),
                _format_range(runs, "steps", ",.0f"),
            ),
            *(["", ""] if runs[0].final is None else [_format_range(runs, "final", ".0f"), _format_cost(runs)]),
        ]
        for task, by_algorithm in results.items()
        for algorithm, runs in by_algorithm.items()
    ]
    return _format_table(
        ["Problem", "Learner", "Solved", "Seconds to solve", "Steps to solve", "Final return", "After"], rows, 2
    )


def _format_cost(runs):
    steps, seconds = compute_median(runs, "total_steps"), compute_median(runs, "total_seconds")
    return f"{steps / 1000:,.0f}k steps, {_format_time(seconds)} s"


def format_suite_table(results):
    rows = [
        [task.name, *(cell for runs in by_algorithm.values() for cell in _format_suite_cells(runs))]
        for task, by_algorithm in results.items()
    ]
    return _format_table(["Problem", FOREST_Q, "After", "To reach 0.9", "PPO", "After", "To reach 0.9"], rows)


def _format_suite_cells(runs):
    is_solved_by_majority = 2 * sum(run.solved for run in runs) > len(runs)
    threshold_cost = (
        f"{compute_median(runs, 'steps') / 1000:.1f}k steps, {_format_time(compute_median(runs, 'seconds'))} s"
        if is_solved_by_majority
        else "not reached"
    )
    return _format_range(runs, "final", ".3f"), _format_cost(runs), threshold_cost


def plot_solve_times(results, path):
    figure = Figure((8, 4.6), layout="constrained")
    panels = figure.subplots(len(results), sharex=True)
    for axes, (task, by_algorithm) in zip(panels, results.items(), strict=True):
        for row, (algorithm, runs) in enumerate(by_algorithm.items()):
            color = "#1b7f4b" if algorithm == FOREST_Q else "#6b7280"
            for run in runs:
                axes.plot(run.seconds, row, "o" if run.solved else ">", color=color, alpha=0.45, markersize=5, mew=0)
            axes.plot(compute_median(runs, "seconds"), row, "|", color=color, markersize=13, mew=2.5)
        axes.set_yticks(range(len(by_algorithm)), list(by_algorithm), fontsize=8)
        axes.set(xscale="log", ylim=(len(by_algorithm) - 0.4, -0.6))
        axes.text(
            1.01,
            0.5,
            f"{task.name}\n{_compute_speedup(by_algorithm):.0f}× as fast",
            transform=axes.transAxes,
            va="center",
        )
        axes.grid(axis="x", color="#e5e7eb")
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].xaxis.set_major_formatter("{x:g}")
    panels[-1].set_xlabel(
        "CPU seconds to solve. A dot is a seed, a bar the median, and an arrow a run that never solved"
    )
    figure.savefig(path, dpi=130)


def format_continuous_table(results):
    """Return the seconds to the threshold. Where most runs miss it, give the return that they reached instead."""

    def format_cell(runs):
        seconds = _format_time(compute_median(runs, "seconds"))
        if is_solved(runs):
            return f"**{seconds} s**"
        final = compute_median([run for run in runs if run.final is not None], "final")
        return f"{final:,.0f} after {seconds} s".replace("-", "−")

    rows = [
        [task.name, f"{task.threshold:,}".replace("-", "−"), *map(format_cell, by_algorithm.values())]
        for task, by_algorithm in results.items()
    ]
    return _format_table(["Problem", "Threshold", *next(iter(results.values()))], rows)
