from graphlax import OpFamily

family = OpFamily("media")
