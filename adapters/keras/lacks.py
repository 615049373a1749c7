"""What Keras does not have. Its optimizers' signatures say the rest."""

_DENSE = "Keras's variables have no strides of their own"

LACKS = {
    "case.precision=tf32": "TF32 needs an NVIDIA GPU",
    "case.layout=transposed": _DENSE,
    "case.layout=strided": _DENSE,
    "resume.layout=transposed": _DENSE,
    "resume.layout=strided": _DENSE,
    "embedding.sparse": "Keras's embeddings have sparse gradients on TensorFlow only",
    "attention.rotary_base": "Keras's attention has no rotary embeddings",
    "injection.after_unscaling": "LossScaleOptimizer unscales and steps in one call",
    "nadam.momentum_decay": "keras.optimizers.Nadam has a fixed momentum schedule",
    "muon.eps": "keras.optimizers.Muon has a fixed eps",
}
