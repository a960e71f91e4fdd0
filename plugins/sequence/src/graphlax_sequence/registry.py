from graphlax import OpFamily

family = OpFamily("sequence")
