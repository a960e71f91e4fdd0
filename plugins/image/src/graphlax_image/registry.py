from graphlax import OpFamily

family = OpFamily("image")
