def permits(value: object) -> bool:
    name = getattr(value, "__name__", type(value).__name__)
    return name in ("no_grad", "enable_grad", "autocast", "inference_mode", "set_grad_enabled")
