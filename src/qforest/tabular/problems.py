"""The example MDPs of the model-free control lecture, numbered as in Sutton and Barto, second edition."""

from qforest._core.exceptions import validate_count
from qforest.tabular.mdp import FiniteMDP

WINDY_GRID = """
    . . . . . . . . . .
    . . . . . . . . . .
    . . . . . . . . . .
    S . . . . . . G . .
    . . . . . . . . . .
    . . . . . . . . . .
    . . . . . . . . . .
"""
WIND = 0, 0, 0, 1, 1, 1, 2, 2, 1, 0

CLIFF_GRID = """
    . . . . . . . . . . . .
    . . . . . . . . . . . .
    . . . . . . . . . . . .
    S C C C C C C C C C C G
"""

DOOR_REWARDS = {"left": (0, 6), "right": (1, 2, 3)}


def random_walk() -> FiniteMDP:
    """Return example 6.2. States 0 to 4 are A to E, and C is the start. The right exit has reward 1, and all else 0."""
    states = ["left end", *"ABCDE", "right end"]
    transitions = [
        (states[index], action, 1, states[index + step], states[index + step] == "right end")
        for index in range(1, 6)
        for action, step in (("left", -1), ("right", 1))
    ]
    return FiniteMDP.from_transitions(transitions, start="C", terminal=["left end", "right end"])


def windy_gridworld(moves: str = "rook", gusts: bool = False) -> FiniteMDP:
    """Return example 6.5, in which each step has reward −1.

    Parameters
    ----------
    moves
        "rook", or for exercise 6.9, "king" or "king-or-stay".
    gusts
        Whether the wind is stochastic, as in exercise 6.10.
    """
    return FiniteMDP.from_grid(WINDY_GRID, moves=moves, wind=WIND, gusts=gusts)


def cliff_walking(fall_ends: bool = True) -> FiniteMDP:
    """Return example 6.6, in which a step has reward −1 and a fall −100.

    Parameters
    ----------
    fall_ends
        Whether a fall terminates the episode, as in the lecture. Otherwise it leads to the start, as in the book.
    """
    terminal, restart = ("GC", "") if fall_ends else ("G", "C")
    return FiniteMDP.from_grid(CLIFF_GRID, rewards={"C": -100}, terminal=terminal, restart=restart)


def maximisation_bias(gambles: int = 10) -> FiniteMDP:
    """Return example 6.7. From A, left (action 0) leads to B, and right (action 1) terminates with reward 0.

    Parameters
    ----------
    gambles
        The number of actions in B, which are indexed from 2. Each terminates with a reward drawn from N(−0.1, 1).
    """
    rows = [("B", f"gamble {index + 1}", 1, "end", -0.1, 1) for index in range(validate_count("gambles", gambles, 1))]
    return FiniteMDP.from_transitions([("A", "left", 1, "B", 0), ("A", "right", 1, "end", 0), *rows], terminal=["end"])


def two_doors() -> FiniteMDP:
    """Return a two-armed bandit whose reward is uniform on {0, 6} for the left door and on {1, 2, 3} for the right."""
    transitions = [
        ("hall", door, 1 / len(rewards), "out", reward) for door, rewards in DOOR_REWARDS.items() for reward in rewards
    ]
    return FiniteMDP.from_transitions(transitions, terminal=["out"])
