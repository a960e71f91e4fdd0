from graphlax import OpFamily

family = OpFamily("variables")
