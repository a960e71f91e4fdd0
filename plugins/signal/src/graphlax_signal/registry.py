from graphlax import OpFamily

family = OpFamily("signal")
