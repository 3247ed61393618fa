"""Classify MindSpore parameters by name, and list the inputs that each operator type overwrites."""

import re
from functools import cache, lru_cache

_OPTIMIZER_STATE_PATTERN = re.compile(
    r"(moments?[12]?|adam_[mv]|lamb_[mv]|accum(_update)?|vhat|mean_(square|grad)|exp_avg(_sq)?)[._].+"
    r"|(linear|stat|ms|mg)\.\D.*\..+"  # Excludes the parameters of a cell with such a name: linear.weight.
    r"|global_step|learning_rate(_group_\d+)?|momentum|beta[12]_power|loss_scale|scale_sense"
)
_BUFFER_PATTERN = re.compile(r"(.*[._])?((moving|running)_(mean|var(iance)?)|num_batches_tracked)")
_WEIGHT_PATTERN = re.compile(r".*\..*|(.*_)?(weight|bias|gamma|beta|embedding_table)")
_OVERWRITTEN_SLOTS = {
    r"BatchNorm(Ext)?": (3, 4),
    r"BNTrainingUpdate": (5, 6),
    r"SGD": (0, 3, 5),
    r"Apply(Momentum|Adagrad(V2)?|KerasMomentum|ProximalAdagrad|AddSign|PowerSign)": (0, 1),
    r"Apply(CenteredRMSProp|AdamWithAmsgrad(V2)?)|AdamW": (0, 1, 2, 3),
    r"(Fused)?(Sparse)?(Apply)?(Lazy)?(Adam(WeightDecay)?|AdaMax|RMSProp|Ftrl|Adadelta|Lamb)": (0, 1, 2),
    r"Assign(Add|Sub)?|(Sparse)?Apply.*|Scatter(Nd)?(Update|Add|Sub|Mul|Div|Max|Min)|Inplace.*": (0,),
}


@lru_cache(1 << 16)
def infer_parameter_role(name: str, is_weight: bool | None = None) -> str:
    """Return "state", "buffer", "parameter" or "value" for the parameter `name`.

    A dump lists graph inputs among its parameters. Only the graph file, which supplies `is_weight`, distinguishes them
    reliably.
    """
    if _OPTIMIZER_STATE_PATTERN.fullmatch(name):
        return "state"
    if _BUFFER_PATTERN.fullmatch(name):
        return "buffer"
    return "parameter" if is_weight or _WEIGHT_PATTERN.fullmatch(name) else "value"


@cache
def get_overwritten_input_slots(operator_type: str) -> tuple[int, ...]:
    """Return the input slots that `operator_type` overwrites. Inputs are dumped after execution, so these contain
    results.
    """
    return next(
        (slots for type_pattern, slots in _OVERWRITTEN_SLOTS.items() if re.fullmatch(type_pattern, operator_type)), ()
    )
