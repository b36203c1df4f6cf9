"""SARSA in the windy gridworld (Sutton and Barto, example 6.5, exercises 6.9 and 6.10)."""

from qforest.experiments.reproduce.lecture import gridworld
from qforest.experiments.reproduce.lecture.plotting import format_run_count, make_figure, plot_by_episode, style_axes
from qforest.experiments.reproduce.lecture.styles import AMBER, BLUE, EXACT_STYLE, GREEN, RED
from qforest.reporting.page import Plot, ReportTable, Section
from qforest.tabular.learner import Method
from qforest.tabular.planning import solve
from qforest.tabular.problems import WIND, WINDY_GRID, windy_gridworld
from qforest.tabular.runs import repeat

N_RUNS, N_EPISODES, ALPHA, EPSILON = 100, 500, 0.5, 0.1
BOOK_EPISODES, FINAL_EPISODES = 170, 100
VARIANTS = {
    "standard moves": ("rook", False, RED),
    "king's moves": ("king", False, BLUE),
    "king's moves or stay": ("king-or-stay", False, GREEN),
    "king's moves, stochastic wind": ("king", True, AMBER),
}


def run_windy_gridworld(seed: int, run_count: int = N_RUNS) -> list[Section]:
    """Report SARSA's episode lengths and greedy paths in each of the VARIANTS, with the exact optima."""
    curve_figure, (left, right) = make_figure(2)
    path_figure, panels = make_figure(3, height=3.4)
    rows = []
    for index, (name, (moves, gusts, color)) in enumerate(VARIANTS.items()):
        mdp = windy_gridworld(moves, gusts)
        runs = repeat(Method.SARSA, mdp, runs=run_count, episodes=N_EPISODES, seed=seed, alpha=ALPHA, epsilon=EPSILON)
        solution, epsilon_optimum = solve(mdp), -solve(mdp, epsilon=EPSILON).start_value
        lengths, optimal_count = runs.lengths.mean(axis=0), ""
        left.plot([0, *lengths[:BOOK_EPISODES].cumsum()], range(BOOK_EPISODES + 1), color=color, label=name)
        plot_by_episode(right, lengths, color=color, linewidth=0.8)
        right.axhline(epsilon_optimum, **EXACT_STYLE, label=None if index else "ε-greedy optimum").set_color(color)
        if not gusts:
            axes, paths = panels[index], gridworld.count_greedy_paths(mdp, WINDY_GRID, runs.tables[:, -1])
            optimal_paths = gridworld.count_greedy_paths(mdp, WINDY_GRID, [solution.q])
            optimal_count = gridworld.format_optimal_count(mdp, paths, run_count)
            gridworld.draw_grid(axes, WINDY_GRID, name, WIND)
            gridworld.draw_modal_path(axes, paths, "SARSA", color=color, marker="o", markersize=4)
            gridworld.draw_modal_path(axes, optimal_paths, "optimal", 0.15, **EXACT_STYLE)
            axes.legend(loc="upper left", fontsize=9)
        final_length = f"{lengths[-FINAL_EPISODES:].mean():.2f}"
        rows.append([name, f"{-solution.start_value:.4g}", f"{epsilon_optimum:.2f}", final_length, optimal_count])
    style_axes(left, "lower right", xlabel="time steps", ylabel="episodes")
    style_axes(right, "upper right", xlabel="episodes", ylabel="episode length", yscale="log")

    summary = (
        f"Each step has reward −1, and the wind of the column that the agent leaves shifts it up. SARSA uses "
        f"α = {ALPHA} and ε = {EPSILON}. It updates within an episode, whereas Monte Carlo would wait for a "
        "termination that a poor policy never reaches. The curve on the left steepens as the episodes get shorter."
    )
    columns = ["steps", "optimum", "optimum with ε", f"SARSA, last {FINAL_EPISODES} episodes", "optimal greedy paths"]
    curve_caption = f"Example 6.5, with exercises 6.9 and 6.10. Means of {format_run_count(run_count)}."
    path_caption = f"The most frequent greedy path after {N_EPISODES} episodes, and one optimal path."
    curve_plot = Plot("windy-gridworld", curve_figure, curve_caption)
    path_plot = Plot("windy-gridworld-paths", path_figure, path_caption)
    return [Section("The windy gridworld", [summary, curve_plot, path_plot, ReportTable(columns, rows)])]
