# The public names. lazy_loader reads this stub at run time, and type checkers read it too.
from ._core.exceptions import QForestError as QForestError
from .agents.base import Agent as Agent
from .agents.forest_q import ForestQ as ForestQ
from .agents.registry import resume as resume
from .agents.rl_orf import RLORF as RLORF
from .agents.tabular import DoubleQLearning as DoubleQLearning
from .agents.tabular import MonteCarloControl as MonteCarloControl
from .agents.tabular import MonteCarloES as MonteCarloES
from .agents.tabular import QLearning as QLearning
from .agents.tabular import Sarsa as Sarsa
from .agents.tabular.model_based import ModelBased as ModelBased
from .agents.tabular.prediction import monte_carlo_prediction as monte_carlo_prediction
from .agents.tabular.prediction import td_prediction as td_prediction
from .estimators.classifier import OnlineForestClassifier as OnlineForestClassifier
from .estimators.regressor import OnlineForestRegressor as OnlineForestRegressor
from .experiments.comparing import Comparison as Comparison
from .experiments.comparing import compare as compare
from .inspection import explain as explain
from .inspection.explanation import Explanation as Explanation
from .offline import fit as fit
from .offline.evaluation import OffPolicyEstimate as OffPolicyEstimate
from .offline.evaluation import evaluate_policy_offline as evaluate_policy_offline
from .policy import Policy as Policy
from .policy import load as load
from .policy.export import export as export
from .tabular.mdp import FiniteMDP as FiniteMDP
from .tabular.planning import solve as solve
from .training.callbacks import Callback as Callback
from .training.evaluation import evaluate as evaluate
from .training.evaluation.periodic import EvaluationCallback as EvaluationCallback
from .training.evaluation.result import Evaluation as Evaluation
from .training.tensorboard import TensorBoardCallback as TensorBoardCallback

__version__: str
