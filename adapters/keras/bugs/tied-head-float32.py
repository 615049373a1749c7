import os

os.environ.setdefault("KERAS_BACKEND", "torch")

import keras

keras.config.set_dtype_policy("mixed_bfloat16")
ids, table = keras.Input((1,), dtype="int32"), keras.layers.ReversibleEmbedding(2, 2)
model = keras.Model(ids, table(table(ids), reverse=True))
got, expected = keras.ops.dtype(model(keras.ops.zeros((1, 1), "int32"))), "bfloat16"
print("got", got, "expected", expected)
assert got == expected
