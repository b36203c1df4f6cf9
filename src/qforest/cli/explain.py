"""`qforest explain`: report a saved policy's feature importances, and distill it into rules."""

import contextlib
import json
import sys
from pathlib import Path

import qforest
from qforest._core.exceptions import QForestError
from qforest._core.files import choose_default_path, make_absolute_path
from qforest._core.key_values import parse_key_values
from qforest._core.progress import track_phase
from qforest.cli.parsing import AsJson, EnvArguments, OutputPath, check_output_paths, redirect_stdout_for_json


def explain(
    file: Path,
    /,
    *,
    env: str | None = None,
    env_arguments: EnvArguments = (),
    table: Path | None = None,
    encoding: str | None = None,
    replay: bool = False,
    at: tuple[str, ...] = (),
    max_rules: int = 12,
    no_pairs: bool = False,
    episodes: int | None = None,
    seed: int = 0,
    rules: Path | None = None,
    output: OutputPath = None,
    as_json: AsJson = False,
) -> None:
    """Show a saved policy's feature importances, and a few if-then rules distilled from it.

    Parameters
    ----------
    file
        A .qf file.
    env
        A Gymnasium id, module:Name or path/file.py:Name. By default, the registered one that it was trained on.
    table
        Take the states from this table, which has a column for each feature.
    encoding
        The encoding of a table that is not UTF-8, UTF-16 or Windows-1252, such as cp1251.
    replay
        Take the states from the file's replay buffer. This is the default if there is no environment.
    at
        A feature of one decision to explain, as name=value. The other features take their median or mode.
    max_rules
        The maximum number of rules in a list.
    no_pairs
        Use axis-aligned conditions only, and no weighted sum of two features.
    episodes
        The number of episodes that evaluate each rule list. By default 100, or more or fewer to suit their length.
    seed
        The first of those episodes' seeds.
    rules
        Save the rules in this .qf file, as a policy to evaluate or export.
    output
        The HTML page. By default, name.html beside name.qf, or name-2.html if that is a file of your own.
    """
    from qforest.envs.restoring import open_restored_env
    from qforest.reporting.page import print_sections

    policy_path, output = make_absolute_path(file), output or choose_default_path(file.with_name(f"{file.stem}.html"))
    kwargs = parse_key_values(env_arguments)
    check_output_paths((output, ".html"), (rules, ".qf"))
    if policy_path.resolve() in [path.expanduser().resolve() for path in (output, rules) if path]:
        raise QForestError(f"An output would replace {file}. Choose another path.")
    if malformed_pairs := [pair for pair in at if "=" not in pair]:
        raise QForestError(f"Expected --at name=value, got {malformed_pairs[0]!r}.")
    with contextlib.chdir(Path.cwd()), redirect_stdout_for_json(as_json), contextlib.ExitStack() as stack:
        env_instance = None
        if env or kwargs:
            env_instance = stack.enter_context(open_restored_env(qforest.load(policy_path).origin.env, env, **kwargs))
        explanation = qforest.explain(
            policy_path,
            env_instance,
            table=table,
            encoding=encoding,
            replay=replay,
            at={name.strip(): cell.strip() for name, _, cell in (pair.rpartition("=") for pair in at)},
            max_rules=max_rules,
            pairs=not no_pairs,
            episodes=episodes,
            seed=seed,
            progress=True,
        )
    if as_json:
        print(json.dumps(explanation.to_json()))
    else:
        print_sections(explanation.sections)
    with track_phase(f"Writing {output}"):
        explanation.save(output)
    if rules:
        explanation.rules.save(rules)
    print(f"Saved {output}" + f" and {rules}" * bool(rules), file=sys.stderr if as_json else sys.stdout)
