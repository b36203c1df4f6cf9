"""`FiniteMDP.from_grid`: agreement with Gymnasium's gridworlds, walls, restart cells and argument validation."""

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text.frozen_lake import MAPS

import qforest
from qforest import FiniteMDP, QForestError


def test_slippery_grid_matches_frozen_lake_values():
    grid_text = "\n".join(MAPS["8x8"]).replace("F", ".")
    lake = FiniteMDP.from_grid(grid_text, step_reward=0, rewards={"G": 1}, terminal="GH", slip=2 / 3)
    assert qforest.solve(lake, 0.99).values == pytest.approx(qforest.solve("FrozenLake8x8-v1", 0.99).values, abs=1e-9)


def test_book_cliff_matches_gymnasium_step_by_step():
    env, reference_env = (gymnasium.make(name) for name in ("qforest/CliffWalkingBook-v0", "CliffWalking-v1"))
    assert env.reset(seed=0)[0] == reference_env.reset(seed=0)[0]
    for action in np.random.default_rng(0).choice(4, 2_000, p=[0.3, 0.4, 0.2, 0.1]).tolist():
        outcome = env.step(action)[:4]
        assert outcome == reference_env.step(action)[:4]
        if outcome[2]:
            env.reset(), reference_env.reset()


def test_walls_block_moves_and_starts_are_uniform():
    maze = FiniteMDP.from_grid("S#G\n.#S\n...")
    assert qforest.solve(maze).start_value == -(6 + 1) / 2


def test_restart_cell_leads_to_uniform_start():
    solution = qforest.solve(FiniteMDP.from_grid("RS..SG", restart="R"))
    assert solution.values[1] == -3  # v = −1 + (v − 1) / 2, which exceeds the return of −4 for moving right


@pytest.mark.parametrize(
    ("grid_text", "arguments", "message"),
    [
        ("S..\n.G", {}, "Row 1 of the grid must have 3 cells.*got 2"),
        ("..G", {}, "no start"),
        ("", {}, "no start"),
        (["S.G"], {}, "one string"),
        ("S?G", {}, r"Row 0 of the grid has the undefined symbol '\?'.*rewards="),
        ("S.G", {"wind": [1, 2]}, "each of the 3 columns"),
        ("S.G", {"slip": 2}, r"slip must be a number in \[0, 1\], got 2"),
        ("S.G", {"moves": "kings"}, "Did you mean king"),
        ("S.G", {"rewards": {"G": "much"}}, "must be numbers"),
    ],
)
def test_invalid_grid_arguments_are_rejected(grid_text, arguments, message):
    with pytest.raises(QForestError, match=message):
        FiniteMDP.from_grid(grid_text, **arguments)
