import megengine as mge
import megengine.functional as F
import megengine.module as M
from megengine import amp

mge.set_default_device("cpu0")
expected, results = (2, 3, 4), []
for layer, inputs in [(M.LSTM(4, 4), 1), (M.MultiHeadAttention(4, 1), 3)]:
    try:
        with amp.autocast():
            x = M.Linear(4, 4)(F.ones((2, 3, 4)))
            got = layer(*[x] * inputs)[0].numpy().shape
    except RuntimeError as error:
        got = next(line for line in str(error.__cause__ or error).splitlines() if "Float16" in line)
    print(type(layer).__name__, "got", got, "expected", expected)
    results.append(got)
assert results == [expected, expected]
