"""The baselines' published hyperparameters, from RL Baselines3 Zoo at 22e3ff2. The rest are the libraries' defaults."""


def make_linear_schedule(initial_value):
    return lambda progress_remaining: initial_value * progress_remaining


PPO = {
    "CartPole": {
        **{"budget": 100_000, "envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20},
        **{
            "gamma": 0.98,
            "gae_lambda": 0.8,
            "learning_rate": make_linear_schedule(0.001),
            "clip_range": make_linear_schedule(0.2),
        },
    },
    "Acrobot": {"budget": 10**6, "envs": 16, "normalize": True, "n_steps": 256, "n_epochs": 4, "gae_lambda": 0.94},
    "MountainCar": {"budget": 10**6, "envs": 16, "normalize": True, "n_steps": 16, "n_epochs": 4, "gae_lambda": 0.98},
    "LunarLander": {
        **{"budget": 10**6, "envs": 16, "n_steps": 1024, "n_epochs": 4},
        **{"gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01},
    },
}
UNTUNED_PPO = {"budget": 10**9, "normalize": True}  # for problems that the Zoo does not have

_DQN_NAMES = (
    *("budget", "buffer_size", "learning_starts", "learning_rate", "batch_size", "gamma"),
    *("train_freq", "gradient_steps", "target_update_interval", "exploration_fraction", "exploration_final_eps"),
)
DQN = {
    task: dict(zip(_DQN_NAMES, values, strict=True)) | {"policy_kwargs": {"net_arch": [256, 256]}}
    for task, values in {
        "CartPole": (50_000, 100_000, 1000, 2.3e-3, 64, 0.99, 256, 128, 10, 0.16, 0.04),
        "Acrobot": (100_000, 50_000, 0, 6.3e-4, 128, 0.99, 4, -1, 250, 0.12, 0.1),
        "MountainCar": (120_000, 10_000, 1000, 4e-3, 128, 0.98, 16, 8, 600, 0.2, 0.07),
        "LunarLander": (100_000, 50_000, 0, 6.3e-4, 128, 0.99, 4, -1, 250, 0.12, 0.1),
    }.items()
}

# The problems with continuous actions are from commit 00128b5.
_MUJOCO_NETWORK = {"log_std_init": -2, "ortho_init": False, "activation_fn": "ReLU", "net_arch": [256, 256]}
_TUNED_PPO_NAMES = (
    *("batch_size", "n_steps", "n_epochs", "gamma", "gae_lambda", "learning_rate", "clip_range"),
    *("ent_coef", "vf_coef", "max_grad_norm", "policy_kwargs"),
)
PPO |= {
    task: dict(zip(_TUNED_PPO_NAMES, values, strict=True)) | {"budget": 10**6, "normalize": True}
    for task, values in {
        "Hopper": (32, 512, 5, 0.999, 0.99, 9.80828e-5, 0.2, 0.00229519, 0.835671, 0.7, _MUJOCO_NETWORK),
        "HalfCheetah": (64, 512, 20, 0.98, 0.92, 2.0633e-5, 0.1, 0.000401762, 0.58096, 0.8, _MUJOCO_NETWORK),
        "InvertedDoublePendulum": (512, 128, 10, 0.98, 0.8, 1.55454e-4, 0.4, 1.05057e-6, 0.695929, 0.5, {}),
    }.items()
} | {
    "Pendulum": {
        **{"budget": 100_000, "envs": 4, "n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3},
        **{"use_sde": True, "sde_sample_freq": 4},
    },
    "MountainCarContinuous": {
        **{"budget": 20_000, "normalize": True, "batch_size": 256, "n_steps": 8, "gamma": 0.9999, "gae_lambda": 0.9},
        **{"learning_rate": 7.77e-5, "clip_range": 0.1, "ent_coef": 0.00429, "vf_coef": 0.19, "max_grad_norm": 5},
        **{"use_sde": True, "policy_kwargs": {"log_std_init": -3.29, "ortho_init": False}},
    },
    "LunarLanderContinuous": PPO["LunarLander"],
    "BipedalWalker": {"budget": 5 * 10**6, "envs": 32, "normalize": True, "gamma": 0.999, "clip_range": 0.18},
}
_MUJOCO_SAC = {"budget": 10**6, "learning_starts": 10_000}
SAC = {
    **dict.fromkeys(("Hopper", "HalfCheetah", "InvertedDoublePendulum"), _MUJOCO_SAC),
    "Pendulum": {"budget": 20_000, "learning_rate": 1e-3},
    "MountainCarContinuous": {
        **{"budget": 50_000, "buffer_size": 50_000, "batch_size": 512, "ent_coef": 0.1, "gamma": 0.9999, "tau": 0.01},
        **{"train_freq": 32, "gradient_steps": 32, "learning_starts": 0, "use_sde": True},
        "policy_kwargs": {"log_std_init": -3.67, "net_arch": [64, 64]},
    },
    "LunarLanderContinuous": {
        **{"budget": 500_000, "learning_rate": make_linear_schedule(7.3e-4), "tau": 0.01, "learning_starts": 10_000},
        "policy_kwargs": {"net_arch": [400, 300]},
    },
    "BipedalWalker": {
        **{"budget": 500_000, "learning_rate": 7.3e-4, "buffer_size": 300_000, "gamma": 0.98, "tau": 0.02},
        **{"train_freq": 64, "gradient_steps": 64, "learning_starts": 10_000, "use_sde": True},
        "policy_kwargs": {"log_std_init": -3, "net_arch": [400, 300]},
    },
}
