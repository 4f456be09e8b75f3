"""The variables by which `ullage serve` speaks to the processes below it."""

OVERRIDES_VARIABLE = "ULLAGE_SETTING_FLAGS"  # a JSON object, laid over every model.json
ROOT_PID_VARIABLE = "ULLAGE_ROOT_PID"  # the top of the process tree that `memory_limit` covers
