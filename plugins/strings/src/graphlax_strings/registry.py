from graphlax import OpFamily

family = OpFamily("strings")
