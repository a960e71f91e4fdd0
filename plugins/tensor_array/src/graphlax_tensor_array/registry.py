from graphlax import OpFamily

family = OpFamily("tensor_array")

RAGGED_LIST_REASON = "if the elements differ in shape, each is a separate value in the program"
UNEVEN_SPLIT_REASON = "if the lengths differ, each slice is a separate value in the program"
