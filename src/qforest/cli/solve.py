"""`qforest solve`: dynamic programming on a finite MDP."""

import json

import qforest
from qforest._core.key_values import parse_key_values
from qforest._core.progress import track_phase
from qforest.cli.parsing import AsJson, EnvArguments, OutputPath, check_output_paths

_MAX_PRINTED_STATES = 50


def solve(
    env: str,
    /,
    *,
    gamma: float = 1.0,
    method: str = "modified-policy-iteration",
    epsilon: float = 0.0,
    env_arguments: EnvArguments = (),
    output: OutputPath = None,
    as_json: AsJson = False,
) -> None:
    """Find the optimal policy of a finite MDP whose transitions are known.

    Parameters
    ----------
    env
        A Gymnasium id, module:Name or path/file.py:Name. It must be a FiniteMDP, Blackjack, or have a table P.
    gamma
        The discount factor.
    method
        modified-policy-iteration, policy-iteration or value-iteration.
    epsilon
        Find the best ε-greedy policy, with this probability of a random action.
    output
        Save the policy in this file.
    """
    from rich.console import Console
    from rich.table import Column, Table

    from qforest.envs.loading import open_env
    from qforest.tabular.env_models import get_time_limit

    check_output_paths((output, ".qf"))
    with track_phase(f"Solving {env}"), open_env(env, **parse_key_values(env_arguments)) as env_instance:
        solution = qforest.solve(env_instance, gamma, method=method, epsilon=epsilon)
        max_episode_steps = get_time_limit(env_instance)
    if output:
        solution.policy().save(output)

    mdp = solution.mdp
    state_count = len(mdp.start_states)
    if as_json:
        summary = {"start_value": solution.start_value, "gamma": gamma, "epsilon": epsilon, "method": method}
        sizes = {"iterations": solution.iterations, "states": state_count, "actions": len(mdp.actions)}
        print(json.dumps(summary | sizes | {"path": output and str(output)}))
        return
    if state_count <= _MAX_PRINTED_STATES:
        table = Table("state", "action", Column("value", justify="right"), box=None)
        for state in mdp.start_states.tolist():
            action = mdp.actions.names[solution.actions[state]]
            table.add_row(str(mdp.states.names[state]), str(action), f"{solution.values[state]:.8g}")
        Console(markup=False, emoji=False).print(table)
    print(f"Solved {env} by {method.replace('-', ' ')}. States: {state_count:,}. Iterations: {solution.iterations:,}.")
    print(
        f"Start value, with gamma {gamma:g}{f' and epsilon {epsilon:g}' if epsilon else ''}: {solution.start_value:.8g}"
    )
    if max_episode_steps:
        print(f"This ignores the time limit. The environment truncates episodes at {max_episode_steps:,} steps.")
    if output:
        print(f"Saved {output}")
