import dataclasses
import functools
import sys

import gymnasium
from gymnasium.envs.classic_control import MountainCarEnv
from gymnasium.envs.registration import EnvSpec, WrapperSpec

import qforest
from qforest.experiments.parsing import parse_envs

MOUNTAIN_CAR = "gymnasium.envs.classic_control:MountainCarEnv"


def test_workers_make_each_id_as_the_caller_registered_it(monkeypatch):
    class TripleReward(gymnasium.RewardWrapper):
        def reward(self, reward):
            return 3 * reward

    for target in (TripleReward, MountainCarEnv):
        monkeypatch.setattr(sys.modules["__main__"], target.__name__, target, raising=False)
    wrappers = (WrapperSpec("TripleReward", "__main__:TripleReward", {}),)
    specs = [
        EnvSpec("String-v0", MOUNTAIN_CAR, max_episode_steps=2),
        EnvSpec("Main-v0", "__main__:MountainCarEnv", max_episode_steps=3),
        EnvSpec("shop/Partial-v1", functools.partial(MountainCarEnv, goal_velocity=1), max_episode_steps=4),
        dataclasses.replace(gymnasium.spec("MountainCar-v0"), max_episode_steps=5),
        EnvSpec("qforest/Inventory-v0", MOUNTAIN_CAR, max_episode_steps=6),
        EnvSpec("Nested-v0", lambda: gymnasium.make("Inner-v0")),
        EnvSpec("Wrapped-v0", MOUNTAIN_CAR, max_episode_steps=3, additional_wrappers=wrappers),
    ]
    for spec in [*specs, EnvSpec("Inner-v0", MOUNTAIN_CAR, max_episode_steps=7)]:
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    monkeypatch.setattr(gymnasium.spec("Acrobot-v1"), "max_episode_steps", 8)
    envs = {spec.id: spec.id for spec in specs} | {
        "edited": "Acrobot-v1",
        "factory": lambda: gymnasium.make("String-v0"),
    }
    result = qforest.compare(envs, "random", restarts=1, steps=1, eval_episodes=1, workers=1)
    assert result.failures == []
    assert [-result.scores("random", env)[0] for env in envs] == [2, 3, 4, 5, 6, 7, 9, 8, 2]


def test_registration_is_part_of_the_environment_digests(monkeypatch):
    def get_digests():
        return tuple(serialized.digest for serialized in parse_envs("FrozenLake-v1", {})[0].serialized_objects)

    builtin_digests = get_digests()
    monkeypatch.setitem(gymnasium.registry, "Unrelated-v0", EnvSpec("Unrelated-v0", MOUNTAIN_CAR))
    assert get_digests() == builtin_digests
    digests = {builtin_digests}
    for name, value in (("is_slippery", False), ("map_name", "8x8")):
        monkeypatch.setitem(gymnasium.spec("FrozenLake-v1").kwargs, name, value)
        digests.add(get_digests())
    assert len(digests) == 3
