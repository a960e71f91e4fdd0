from graphlax import OpFamily

family = OpFamily("empty")
