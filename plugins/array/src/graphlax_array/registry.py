from graphlax import OpFamily

family = OpFamily("array")
