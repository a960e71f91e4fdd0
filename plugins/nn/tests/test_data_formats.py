import numpy as np

from graphlax.testing import integers, op, table

FORMATS_3D = {"src_format": "NCDHW", "dst_format": "NDHWC", "modes": ["direct"]}
CASES = {
    "axes": op("DataFormatDimMap", x=np.int32([[-4, -3, -1], [0, 2, 3]]), dtypes=[np.int64]),
    "axes-3d": op("DataFormatDimMap", x=np.int32([-5, 1, 4]), **FORMATS_3D),
    "sizes": op("DataFormatVecPermute", x=np.int32([7, 4, 9, 3]), dtypes=[np.int64]),
    "pairs-3d": op("DataFormatVecPermute", x=integers(0, 99, 5, 2), **FORMATS_3D),
    "spatial-only": op("DataFormatVecPermute", x=np.int32([7, 4]), dst_format="NCWH"),
    "invalid-length": op("DataFormatVecPermute", x=integers(0, 9, 3), raises="2 or 4"),
    "formats-are-not-a-permutation": op(
        "DataFormatDimMap", x=np.int32(0), dst_format="NHHC", raises="permut"
    ),
}
test_matches_tensorflow = table(CASES)
