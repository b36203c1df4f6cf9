"""`qforest settings`: list the agents and their hyperparameters."""

import inspect


def settings(agent: str | None = None, /) -> None:
    """List the agents, or one agent's settings (hyperparameters).

    Parameters
    ----------
    agent
        The agent whose settings to list.
    """
    from rich.console import Console
    from rich.table import Table

    from qforest.agents.registry import AGENTS
    from qforest.experiments.baselines import BASELINES, get_agent_or_baseline_type

    if agent is None:
        table = Table("agent", "description", box=None)
        for name in (*AGENTS, *BASELINES):
            table.add_row(name, (inspect.getdoc(get_agent_or_baseline_type(name)) or "").partition("\n")[0])
    else:
        table = Table("setting", "default", "description", box=None)
        for name, default, domain, description in get_agent_or_baseline_type(agent).settings_type.describe_fields():
            table.add_row(name, str(default), f"{description} ({domain})")
    Console(markup=False).print(table)
