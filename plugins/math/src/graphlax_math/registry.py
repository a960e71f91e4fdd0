from graphlax import OpFamily

family = OpFamily("math")
