from graphlax import OpFamily

family = OpFamily("nn")
