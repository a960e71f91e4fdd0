from graphlax import OpFamily

family = OpFamily("quantized")
