"""The groups of the suite's problems, as stored in scores.csv.

They are defined outside `suite` so that reading results doesn't import PyTensor.
"""

NETWORKS_GROUP = "networks"
MODELS_GROUP = "models"
UNEVEN_GROUP = "uneven"
OTHERS_GROUP = "others"
DESIGN_GROUPS = NETWORKS_GROUP, MODELS_GROUP, UNEVEN_GROUP, OTHERS_GROUP  # for tuning a rule
HELD_OUT = "held-back"  # only for testing a rule
USER_DEFINED = "own"
