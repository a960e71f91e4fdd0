from graphlax import OpFamily

family = OpFamily("control_flow")
