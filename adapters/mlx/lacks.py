"""What MLX does not have. Its optimizers' signatures say the rest."""

_NO_AUTOCAST = "MLX has no automatic mixed precision"
_NO_CEIL = "MLX's pooling has no ceil mode"

LACKS = {
    "case.precision=tf32": "MLX has no TF32 on the CPU",
    "case.precision=bf16-autocast": _NO_AUTOCAST,
    "case.precision=fp16-autocast": _NO_AUTOCAST,
    "lossscaler": "MLX has no loss scaler",
    "embedding.sparse": "MLX has no sparse gradients",
    "maxpool.ceil_mode": _NO_CEIL,
    "avgpool.ceil_mode": _NO_CEIL,
    "muon.ns_coefficients": "mlx.optimizers.Muon has fixed coefficients",
    "muon.eps": "mlx.optimizers.Muon has a fixed eps",
}
