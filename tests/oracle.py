"""What the library should compute, in float64 NumPy. It shares no code with the library."""

import ml_dtypes
import numpy as np


def f64(array):
    return np.asarray(array).astype(np.float64)


def _bags(case):
    """(feature, example, table, positions of the ids that count) for every bag."""
    bag = 0
    for feature, (table, size) in enumerate(zip(case.feature_tables, case.sizes, strict=True)):
        for example in range(size):
            positions = np.arange(case.offsets[bag], case.offsets[bag + 1])
            ids = case.ids[positions]
            yield feature, example, table, positions[(ids >= 0) & (ids < len(case.tables[table]))]
            bag += 1


def _factors(case, positions):
    weights = np.ones(len(positions)) if case.weights is None else f64(case.weights[positions])
    return weights, 1 / max(len(positions), 1) if case.pooling == "mean" else 1.0


def lookup(case):
    """A [batch, dim] array for each feature, or one [ids, dim] array with no pooling."""
    dims = [case.tables[t].shape[1] for t in case.feature_tables]
    blocks = [np.zeros((size, dim)) for size, dim in zip(case.sizes, dims, strict=True)]
    unpooled = np.zeros((len(case.ids), dims[0]))
    for feature, example, table, positions in _bags(case):
        weights, scale = _factors(case, positions)
        rows = f64(case.tables[table][case.ids[positions]]) * weights[:, None]
        if case.pooling == "none":
            unpooled[positions] = rows
        elif len(positions):
            blocks[feature][example] = rows.max(0) if case.pooling == "max" else rows.sum(0) * scale
    return [unpooled] if case.pooling == "none" else blocks


def gradients(case, cotangents):
    """(dense table gradients, masks of the rows looked up, the per-id weights' gradient)."""
    cotangents = [f64(block) for block in cotangents]
    grads = [np.zeros(table.shape) for table in case.tables]
    touched = [np.zeros(len(table), bool) for table in case.tables]
    d_weights = np.zeros(len(case.ids))
    for feature, example, table, positions in _bags(case):
        if not len(positions):
            continue
        ids = case.ids[positions]
        rows = f64(case.tables[table][ids])
        weights, scale = _factors(case, positions)
        if case.pooling == "none":
            upstream = cotangents[0][positions]
        else:
            upstream = np.broadcast_to(cotangents[feature][example] * scale, rows.shape)
        if case.pooling == "max":
            upstream = upstream * (np.arange(len(ids))[:, None] == rows.argmax(0))
        np.add.at(grads[table], ids, upstream * weights[:, None])
        touched[table][ids] = True
        d_weights[positions] = (upstream * rows).sum(1)
    return grads, touched, d_weights


def _norm(x):
    return np.sqrt((x**2).sum(1, keepdims=True))


def _mean_square(x):
    return (x**2).mean(1, keepdims=True)


def _ratio(above, below):
    return np.where((above > 0) & (below > 0), above / np.where(below > 0, below, 1), 1)


def sgd(w, g, s, k, lr):
    return w - lr * g, s


def adagrad(w, g, s, k, lr, eps=1e-8):
    total = s["sum_of_squares"] + g**2
    return w - lr * g / (np.sqrt(total) + eps), {"sum_of_squares": total}


def rowwise_adagrad(
    w, g, s, k, lr, eps=1e-8, weight_decay=0, weight_decay_mode="decoupled", max_norm=np.inf
):
    l2 = weight_decay_mode == "l2"
    total = s["sum_of_squares"] + _mean_square(g + weight_decay * w if l2 else g)
    rate = lr / (np.sqrt(total) + eps)
    w = (1 - (rate if l2 else lr) * weight_decay) * w - rate * g
    return w * np.minimum(1, _ratio(max_norm, _norm(w))), {"sum_of_squares": total}


def _adam_family(square, trust):
    def update(w, g, s, k, lr, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0):
        mu, nu = b1 * s["mu"] + (1 - b1) * g, b2 * s["nu"] + (1 - b2) * square(g)
        u = mu / (1 - b1**k) / (np.sqrt(nu / (1 - b2**k)) + eps) + weight_decay * w
        return w - lr * (_ratio(_norm(w), _norm(u)) if trust else 1) * u, {"mu": mu, "nu": nu}

    return update


adam = _adam_family(np.square, trust=False)
partial_rowwise_adam = _adam_family(_mean_square, trust=False)
lamb = _adam_family(np.square, trust=True)
partial_rowwise_lamb = _adam_family(_mean_square, trust=True)


def lars(w, g, s, k, lr, weight_decay=0, trust_coefficient=0.001, momentum=0.9):
    rate = lr * _ratio(trust_coefficient * _norm(w), _norm(g) + weight_decay * _norm(w))
    velocity = momentum * s["momentum"] + rate * (g + weight_decay * w)
    return w - velocity, {"momentum": velocity}


def ftrl(w, g, s, k, lr, l1=0, l2=0, beta=0):
    """The paper's form, which equals the library's while the learning rate is constant."""
    n = s["sum_of_squares"] + g**2
    z = s["linear"] / lr + g - (np.sqrt(n) - np.sqrt(s["sum_of_squares"])) / lr * w
    below = (beta + np.sqrt(n)) / lr + l2
    shrunk = np.where(np.abs(z) <= l1, 0, (np.sign(z) * l1 - z) / np.where(below > 0, below, 1))
    return np.where(below > 0, shrunk, w), {"sum_of_squares": n, "linear": z * lr}


def step(name, settings, table, slots, grad, touched, k):
    """One table and its state after step k, in which only `touched` rows change."""
    table, slots = f64(table), {slot: f64(values) for slot, values in slots.items()}
    rows = {slot: (v if v.ndim == 2 else v[:, None])[touched] for slot, v in slots.items()}
    settings = dict(settings)
    lr = settings.pop("learning_rate")
    table[touched], rows = globals()[name](table[touched], grad[touched], rows, k, lr, **settings)
    for slot, values in slots.items():
        values[touched] = rows[slot] if values.ndim == 2 else rows[slot][:, 0]
    return table, slots


def _half(x):
    return x.astype(np.float16).astype(np.float32)


def quantize(table, name, half_scales=False):
    """(codes, scales, biases) by the documented formulas, which are defined in float32."""
    x = np.asarray(table).astype(np.float32)
    low, high = x.min(1, keepdims=True), x.max(1, keepdims=True)
    if name == "fp8":
        scale = np.maximum(np.abs(x).max(1, keepdims=True) / 448, np.float32(2.0**-126))
        codes = np.clip(x * (1 / scale), -448, 448).astype(ml_dtypes.float8_e4m3fn)
        return codes, scale, np.zeros_like(scale)
    if name == "int8":
        codes = np.rint((x - low) * (255 / (high - low + np.float32(1e-8))))
        scale = (high - low) / 255
        return codes.astype(np.uint8), *(
            (_half(scale), _half(low)) if half_scales else (scale, low)
        )
    top = 2 ** int(name[3]) - 1
    bias = _half(low)
    scale = _half((high - bias) / top)
    scale[scale == 0] = 1
    return np.clip(np.rint((x - bias) * (1 / scale)), 0, top).astype(np.uint8), scale, bias


def dequantize(codes, scale, bias):
    return f64(codes) * f64(scale) + f64(bias)


def pack(name, codes, scale, bias):
    """The documented bytes of quantized rows."""
    width = 8 if name == "fp8" else int(name[3])
    bits = np.unpackbits(codes.view(np.uint8)[..., None], axis=2, count=width, bitorder="little")
    bits = bits.reshape(len(codes), -1)
    bits = np.pad(bits, ((0, 0), (0, -bits.shape[1] % 32)))
    header = scale if name == "fp8" else np.hstack([scale, bias])
    header = header.astype("<f4" if width == 8 else "<f2").view(np.uint8)
    return np.hstack([np.packbits(bits, axis=1, bitorder="little"), header])
