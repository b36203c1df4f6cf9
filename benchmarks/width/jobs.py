"""The timed jobs. Each function takes a size and a shape, creates its inputs, and returns the call to be timed."""

import tempfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import qforest
from benchmarks.width import inputs
from benchmarks.width.inputs import LOG_COLUMNS, MILL, Mill, ProblemShape, get_agent_file, get_log_file, run_cli

TRAINED_STEPS = 20_000  # of a policy that is only an input


def prepare_train(steps, shape):
    return lambda: inputs.train_agent(steps, shape)


def prepare_train_rl_orf(steps, shape):
    """Train with no expansion, which would double the trees in the longest run alone."""
    return lambda: inputs.train_agent(steps, shape, "rl-orf", "--set=max_trees=100")


def prepare_train_table(steps, _):
    return lambda: run_cli("train", "Taxi-v4", f"--steps={steps}", "--eval-episodes=0", "-o", "table.qf")


def prepare_act_and_observe(steps, shape):
    def run_loop():
        env, done = Mill(*shape), True
        agent = qforest.ForestQ(observation_space=env.observation_space, action_space=env.action_space, seed=1000)
        for step in range(steps):
            if done:
                observation, _ = env.reset(seed=step)
            observation, _, _, done, _ = outcome = env.step(agent.act(observation))
            agent.observe(*outcome)

    return run_loop


def prepare_evaluate(episodes, shape):
    path, count = get_agent_file(TRAINED_STEPS, shape), [f"--episodes={episodes}"] * bool(episodes)
    return lambda: run_cli("evaluate", path, "--env", MILL, *shape.arguments, *count)


def prepare_save(steps, shape):
    agent = qforest.resume(get_agent_file(steps, shape))
    return lambda: agent.save("copy.qf")


def prepare_load(steps, shape):
    path = get_agent_file(steps, shape)
    return lambda: qforest.load(path)(np.zeros(shape.features))


def prepare_resume(steps, shape):
    path = get_agent_file(steps, shape)
    return lambda: qforest.resume(path, Mill(*shape)).learn(100)


def prepare_compare(restarts, shape):
    options = *shape.arguments, f"--restarts={restarts}", "--steps=2000", "--eval-episodes=5", "--workers=1"
    return lambda: run_cli("compare", MILL, "forest-q", "random", *options, "-o", tempfile.mkdtemp(dir="."))


def prepare_solve_nearby(states, _):
    return _prepare_solve(states, max_offset=100)


def prepare_solve_scattered(states, _):
    return _prepare_solve(states, max_offset=states)


def _prepare_solve(states, max_offset):
    arguments = (
        "benchmarks.width.inputs:make_random_mdp",
        f"--env-arg=states={states}",
        f"--env-arg=max_offset={max_offset}",
    )
    return lambda: run_cli("solve", *arguments, "--gamma=0.95", "-o", "solved.qf")


def prepare_sparse_product(states, _):
    """Time SciPy alone, which shows the effect of the CPU cache on any sweep of the scattered problem."""
    transitions, values = inputs.make_random_transitions(states, max_offset=states), np.ones(states)
    return lambda: [(transitions @ values).max() for _ in range(10)]


def prepare_fit(rows, shape):
    path = get_log_file(rows, shape)
    return lambda: run_cli("fit", path, *LOG_COLUMNS, "-o", "fitted.qf")


def prepare_predict(rows, shape):
    policy, table = get_agent_file(TRAINED_STEPS, shape), get_log_file(rows, shape)
    return lambda: run_cli("predict", policy, table, "-o", "actions.csv")


def prepare_predict_matrix(rows, shape):
    policy, (matrix, _) = qforest.load(get_agent_file(TRAINED_STEPS, shape)), _draw_samples(rows, shape)
    return lambda: policy.predict(matrix)


def prepare_explain(episodes, shape):
    path, count = get_agent_file(TRAINED_STEPS, shape), [f"--episodes={episodes}"] * bool(episodes)
    return lambda: run_cli("explain", path, "--env", MILL, *shape.arguments, *count)


def prepare_explain_table(rows, shape):
    policy, table = get_agent_file(TRAINED_STEPS, shape), get_log_file(rows, shape)
    return lambda: run_cli("explain", policy, "--table", table)


def prepare_export(steps, shape):
    path = get_agent_file(steps, shape)
    return lambda: [run_cli("export", path, "--to", format_name) for format_name in ("python", "c", "onnx")]


def prepare_regressor(rows, shape):
    X, y = _draw_samples(rows, shape)
    return lambda: qforest.OnlineForestRegressor(random_state=0).fit(X, y).predict(X)


def prepare_classifier(rows, shape):
    X, y = _draw_samples(rows, shape)
    classes = (y.argsort().argsort() * shape.actions) // rows
    return lambda: qforest.OnlineForestClassifier(random_state=0).test_then_train(X, classes, range(shape.actions))


def _draw_samples(rows, shape):
    X = np.random.default_rng(1000).normal(size=(rows, shape.features))
    return X, np.tanh(X[:, 0] - X[:, 1])


class WidthCase(NamedTuple):
    name: str
    dimension: str  # a field of the shape, or else the unit of the job's own size
    sizes: tuple[int, int, int]
    job: Callable
    fixed_size: int | None = None

    def prepare(self, size):
        if self.dimension in ProblemShape._fields:
            return self.job(self.fixed_size, ProblemShape(**{self.dimension: size}))
        return self.job(size, ProblemShape())


_STEPS, _ROWS, _STATES = (2_000, 200_000, 2_000_000), (2_000, 100_000, 1_000_000), (100, 100_000, 1_000_000)
_SHAPES = {"features": (2, 20, 200), "actions": (2, 10, 100), "length": (1, 10_000, 100_000)}
_SHAPE_CASES = [
    ("`train`, 20,000 steps", prepare_train, TRAINED_STEPS, _SHAPES),
    ("`evaluate`", prepare_evaluate, None, _SHAPES),
    ("`explain`", prepare_explain, None, _SHAPES),
    ("`fit`, 20,000 rows", prepare_fit, 20_000, ["features", "actions"]),
    ("`fit`, 100,000 rows", prepare_fit, 100_000, ["length"]),
    ("`predict`, 20,000 rows", prepare_predict, 20_000, ["features", "actions"]),
    ("`export`, all formats", prepare_export, TRAINED_STEPS, ["features", "actions"]),
    ("`train --agent rl-orf`, 1,000 steps", prepare_train_rl_orf, 1_000, ["features", "actions"]),
    ("Classifier, 20,000 rows", prepare_classifier, 20_000, ["features", "actions"]),
]
CASES = [
    WidthCase("`train`", "steps", _STEPS, prepare_train),
    WidthCase("`train --agent rl-orf`", "steps", (200, 5_000, 50_000), prepare_train_rl_orf),
    WidthCase("`train Taxi-v4`", "steps", (2_000, 1_000_000, 10_000_000), prepare_train_table),
    WidthCase("`act` and `observe`", "steps", (200, 20_000, 200_000), prepare_act_and_observe),
    WidthCase("`evaluate`", "episodes", (2, 100, 1_000), prepare_evaluate),
    WidthCase("`save`", "steps", _STEPS, prepare_save),
    WidthCase("`load`", "steps", _STEPS, prepare_load),
    WidthCase("`resume`", "steps", _STEPS, prepare_resume),
    WidthCase("`export`, all formats", "steps", _STEPS, prepare_export),
    WidthCase("`compare`, two agents", "restarts", (2, 10, 100), prepare_compare),
    WidthCase("`solve`, nearby successors", "states", _STATES, prepare_solve_nearby),
    WidthCase("`solve`, scattered successors", "states", _STATES, prepare_solve_scattered),
    WidthCase("SciPy's product with that matrix, ten times", "states", _STATES, prepare_sparse_product),
    WidthCase("`fit`", "rows", _ROWS, prepare_fit),
    WidthCase("`predict`", "rows", _ROWS, prepare_predict),
    WidthCase("`policy.predict`", "rows", (1, 100_000, 1_000_000), prepare_predict_matrix),
    WidthCase("`explain`", "episodes", (2, 100, 1_000), prepare_explain),
    WidthCase("`explain --table`", "rows", _ROWS, prepare_explain_table),
    WidthCase("Regressor", "rows", (200, 20_000, 200_000), prepare_regressor),
    WidthCase("Classifier", "rows", (200, 20_000, 200_000), prepare_classifier),
    *(
        WidthCase(name, dimension, sizes, job, size)
        for dimension, sizes in _SHAPES.items()
        for name, job, size, shapes in _SHAPE_CASES
        if dimension in shapes
    ),
]
