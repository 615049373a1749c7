"""The docs of `megengine.functional.mul` say: "Calculates the product for each element :math:`x_i` of the
input tensor `x` with the respective element :math:`y_i` of the input tensor :math:`y`."
"""

import megengine.functional as F

columns = F.arange(8).reshape(2, 4)[:, 2:]
got, expected = F.mul(columns, F.ones(2)).tolist(), columns.tolist()
print("got", got)
print("expected", expected)
assert got == expected
