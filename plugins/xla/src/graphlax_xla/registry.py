from graphlax import OpFamily

family = OpFamily("xla")
