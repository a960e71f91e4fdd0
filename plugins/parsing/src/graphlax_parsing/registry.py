from graphlax import OpFamily

family = OpFamily("parsing")
