from graphlax import OpFamily

family = OpFamily("linalg")
