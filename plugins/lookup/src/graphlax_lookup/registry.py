from graphlax import OpFamily

family = OpFamily("lookup")
