"""The lecture experiments at full size, which must reproduce the claims of the slides."""

import pytest

from qforest.cli import run_command
from qforest.experiments.reproduce import registry
from qforest.experiments.reproduce.registry import EXPERIMENTS, LECTURE_EXPERIMENTS, reproduce_experiment
from qforest.reporting.page import ReportTable


@pytest.fixture(scope="module")
def lecture(tmp_path_factory, plots_without_layout):
    output_directory = tmp_path_factory.mktemp("lecture")
    return output_directory, reproduce_experiment("lecture", output_directory)


@pytest.fixture
def read_table(lecture):
    """Return a function that maps a section title to its last table, as the parsed cells of each row."""

    def read_last_table(title):
        (section,) = (section for section in lecture[1] if title in section.title)
        *_, last_table = (part for part in section.parts if isinstance(part, ReportTable))
        return {row[0]: [_parse_cell(str(cell)) for cell in row[1:]] for row in last_table.rows}

    return read_last_table


def _parse_cell(cell):
    return float(cell.split()[0].strip("%")) if cell[:1] and cell[0] in "-0123456789" else cell


def test_page_embeds_every_plot(lecture):
    output_directory, _ = lecture
    assert (
        (output_directory / "index.html").read_text().count("<img ") == len(list(output_directory.glob("*.png"))) == 13
    )


def test_td_has_lower_error_than_monte_carlo_on_random_walk(read_table):
    errors = read_table("random walk")
    assert max(row[-1] for name, row in errors.items() if "TD" in name) < min(
        row[-1] for name, row in errors.items() if "MC" in name
    )
    assert read_table("6.3")["after"] == [0.45, 0.5, 0.5, 0.5, 0.5]
    assert read_table("6.4")["TD after 100"][1] < read_table("6.4")["MC after 100"][1]
    assert [row[1] < 40 for row in read_table("6.5").values()] == [True, False, False]
    assert all(row == pytest.approx([k / 6 for k in range(1, 6)], abs=0.01) for row in read_table("6.6").values())


def test_monte_carlo_has_lower_bias_and_higher_variance(read_table):
    rows = read_table("Bias and variance")
    assert rows["MC, α = 1/N"] == pytest.approx([0, 0.5 / 20**0.5, 0, 0.05], abs=0.01)
    assert rows["TD, α = 0.1"][0] < -0.2
    assert rows["TD, α = 0.1"][3] < rows["MC, α = 0.1"][3]


def test_two_doors_converges_to_exact_limits(read_table):
    for rate, limit, reward, reward_limit in read_table("Two doors").values():
        assert (rate, reward) == (pytest.approx(limit, abs=3), pytest.approx(reward_limit, abs=0.04))


def test_sarsa_approaches_optimal_length_in_windy_gridworld(read_table):
    _, epsilon_optimum, learned_length, optimal_count = read_table("windy")["standard moves"]
    assert epsilon_optimum < learned_length < 25
    assert optimal_count > 10


def test_sarsa_has_higher_cliff_return_and_finds_optimal_path_only_with_epsilon_decay(read_table):
    rows = read_table("Cliff walking")
    for variant in ("lecture", "book"):
        sarsa, q_learning = rows[f"SARSA, {variant}"], rows[f"Q-learning, {variant}"]
        assert sarsa[0] > q_learning[0] == pytest.approx(q_learning[1], abs=3)
        assert (sarsa[2], q_learning[2]) == (0, 100)
    assert read_table("decaying")["ε = 1/k, α = 0.05"][1] >= 95


def test_exploring_starts_is_near_optimal_on_blackjack(read_table):
    value, match_count = read_table("Blackjack")["learned"]
    assert value > -0.045
    assert match_count > 270


def test_only_q_learning_converges_to_optimum_from_random_behavior(read_table):
    rows = read_table("6.11")
    assert rows["Q-learning"][0] < 0.01
    assert rows["SARSA"][0] > 20 * rows["SARSA"][1]


def test_greedy_sarsa_and_q_learning_differ_only_with_self_loops(read_table):
    assert {tuple(row) for row in read_table("6.12").values()} == {("no", 100), ("yes", 0)}


def test_double_q_learning_avoids_maximization_bias(read_table):
    single, double = read_table("Maximization bias").values()
    assert single[0] > 90 > 52 > double[0]
    assert single[2] > 10 > 8 > double[2] > 5


@pytest.mark.filterwarnings("error")
def test_every_experiment_runs_with_single_restart(tmp_path):
    for name in LECTURE_EXPERIMENTS:
        sections = registry.run_experiment(name, registry.ExperimentRequest(1, 7, tmp_path))
        assert not any(
            "nan" in str(part.rows) for section in sections for part in section.parts if isinstance(part, ReportTable)
        )


def test_reproduce_command_lists_runs_and_rejects_experiments(tmp_path, capsys):
    assert run_command(["reproduce"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(EXPERIMENTS)
    assert run_command(["reproduce", "exercise-6.12", "--restarts", "3", "-o", str(tmp_path / "new" / "nested")]) == 0
    assert "3 of 3" in capsys.readouterr().out
    assert run_command(["reproduce", "cliff", "-o", str(tmp_path / "missing")]) == 2
    assert not (tmp_path / "missing").exists()
    assert run_command(["reproduce", "lecture", "-o", str(tmp_path / "new" / "nested" / "index.html")]) == 2
    assert "Cannot write" in capsys.readouterr().err
