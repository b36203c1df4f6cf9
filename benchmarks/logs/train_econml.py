"""Run by `one_step.py` in EconML's environment: fit `DRPolicyForest` to each line of JSON, and print its actions.

The nuisance models are fixed. EconML's default, a search over models, takes several times as long.
"""

import json
import sys
import time

import numpy as np
from econml.policy import DRPolicyForest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression

for line in sys.stdin:
    arrays = {name: np.array(values) for name, values in json.loads(line).items()}
    start, outcome_model = (
        time.process_time(),
        HistGradientBoostingRegressor(max_iter=60, max_leaf_nodes=8, random_state=0),
    )
    model = DRPolicyForest(
        model_regression=outcome_model, model_propensity=LogisticRegression(), n_jobs=1, random_state=0
    )
    model.fit(arrays["rewards"], arrays["actions"], X=arrays["train"])
    seconds = time.process_time() - start
    print(json.dumps({"seconds": seconds, "chosen": model.predict(arrays["test"]).tolist()}), flush=True)
