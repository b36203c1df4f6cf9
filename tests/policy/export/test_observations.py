import runpy

import numpy as np
import pytest
from gymnasium import spaces

import qforest
from tests.masked import RandomMaskEnv
from tests.problems import ContextualBanditEnv


def export_module(policy, directory):
    qforest.export(policy, directory / "policy.py")
    return runpy.run_path(directory / "policy.py")


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(5, start=2),
        spaces.Box(0, 1, (2, 3)),
        spaces.Tuple([spaces.Box(0, 1, (1,)), spaces.Discrete(3), spaces.Dict(age=spaces.Box(0, 1, ()))]),
        spaces.Dict(site=spaces.Dict(load=spaces.Box(0, 1, (2, 2)), flags=spaces.MultiBinary(2)), t=spaces.Discrete(4)),
    ],
    ids=["scalar", "matrix", "tuple", "nested dict"],
)
def test_python_export_accepts_structured_observations(space, tmp_path):
    env = ContextualBanditEnv(
        space, spaces.Discrete(2), lambda observation: int(spaces.flatten(space, observation)[1] > 0.5)
    )
    policy = qforest.ForestQ(env, seed=0).learn(500).policy()
    module, observations = export_module(policy, tmp_path), [env.reset(seed=seed)[0] for seed in range(30)]
    expected = np.array([policy.q_values(observation) for observation in observations])
    assert np.ptp(expected, axis=0).all()
    assert np.array([module["values"](observation) for observation in observations]) == pytest.approx(expected)


def test_python_export_rejects_a_transposed_matrix(tmp_path):
    policy = qforest.ForestQ(observation_space=spaces.Box(0, 1, (2, 3)), action_space=spaces.Discrete(2)).policy()
    with pytest.raises(ValueError, match=r"has 3 rows, and must have the shape \(2, 3\)"):
        export_module(policy, tmp_path)["act"](np.zeros((3, 2)))


@pytest.mark.parametrize("sizes", [(3,), (2, 2), (2, 3)])
def test_python_export_applies_observation_masks_and_per_component_masks(sizes, tmp_path):
    policy = qforest.ForestQ(env := RandomMaskEnv("observation", sizes), seed=0).learn(300).policy()
    act = export_module(policy, tmp_path)["act"]
    for seed in range(20):
        observation, _ = env.reset(seed=seed)
        expected = np.asarray(policy(observation)).tolist()
        assert act(observation) == expected
        assert act([observation["lot"]], tuple(env.masks)) == expected
        env.step(expected)
