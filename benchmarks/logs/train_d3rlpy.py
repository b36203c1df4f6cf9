"""Run by `baselines.py` in d3rlpy's environment: train on transitions.npz, and write policy.pt and the CPU time."""

import sys
import time
from pathlib import Path

import d3rlpy
import numpy as np
import torch

algorithm, (action_count, update_count, gamma, seed) = sys.argv[1], map(float, sys.argv[2:])
torch.set_num_threads(1)
d3rlpy.seed(int(seed))
transitions = np.load("transitions.npz")
start = time.process_time()
dataset = d3rlpy.dataset.MDPDataset(
    transitions["x"],
    transitions["actions"],
    transitions["rewards"],
    terminals=np.zeros(len(transitions["x"])),
    timeouts=transitions["is_last"],
    action_space=d3rlpy.ActionSpace.DISCRETE,
    action_size=int(action_count),
)
learner = getattr(d3rlpy.algos, f"Discrete{algorithm}Config")(
    gamma=gamma,
    learning_rate=3e-4,
    target_update_interval=500,  # the defaults suit Atari, and would update the target twice in the whole run
    observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(eps=1e-12),
    reward_scaler=d3rlpy.preprocessing.StandardRewardScaler(),
).create(device="cpu")
learner.fit(
    dataset,
    int(update_count),
    int(update_count),
    logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
    show_progress=False,
)
Path("seconds").write_text(str(time.process_time() - start))
learner.save_policy("policy.pt")
