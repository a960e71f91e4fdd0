from graphlax import OpFamily

family = OpFamily("random")
