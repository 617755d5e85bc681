"""Thirty more everyday functions, all written before any was run."""

import numpy as np

from tests.capture.everyday import given, normal

# Statistics


@normal(20, 26)
def welch_t(a, b):
    va, vb = a.var(ddof=1) / a.size, b.var(ddof=1) / b.size
    t = (a.mean() - b.mean()) / np.sqrt(va + vb)
    dof = (va + vb) ** 2 / (va**2 / (a.size - 1) + vb**2 / (b.size - 1))
    return float(t), float(dof)


@given(lambda rng: [rng.standard_normal(40), 8])
def autocorrelation(x, max_lag):
    x = np.asarray(x, dtype=float) - np.mean(x)
    full = np.correlate(x, x, mode="full")
    return full[len(x) - 1 : len(x) + max_lag] / full[len(x) - 1]


@normal((20, 3), 20)
def ridge_regression(X, y, alpha=0.1):
    X = np.column_stack([np.ones(len(X)), X])
    beta = np.linalg.solve(X.T @ X + alpha * np.eye(X.shape[1]), X.T @ y)
    return beta, 1 - np.sum((y - X @ beta) ** 2) / np.sum((y - y.mean()) ** 2)


@normal(60)
def winsorise(x):
    low, high = np.percentile(x, [5, 95])
    return np.clip(x, low, high)


@given(lambda rng: [rng.integers(0, 4, 20), rng.integers(0, 4, 20)])
def jensen_shannon(p, q):
    p, q = p / p.sum(), q / q.sum()
    m = 0.5 * (p + q)

    def kl(a, b):
        mask = a > 0
        return np.sum(a[mask] * np.log2(a[mask] / b[mask]))

    return 0.5 * kl(p, m) + 0.5 * kl(q, m)


@normal((30, 3))
def describe_columns(data):
    z = (data - data.mean(axis=0)) / data.std(axis=0)
    return {
        "skew": np.mean(z**3, axis=0),
        "kurtosis": np.mean(z**4, axis=0) - 3,
        "outliers": (abs(z) > 2).sum(0),
    }


# Signals and images


@given(lambda rng: [rng.random((9, 10), dtype=np.float32)])
def sobel(image):
    kx = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]], dtype=np.float32)
    padded = np.pad(image, 1, mode="edge")
    h, w = image.shape
    gx, gy = np.zeros_like(image), np.zeros_like(image)
    for i in range(3):
        for j in range(3):
            patch = padded[i : i + h, j : j + w]
            gx += kx[i, j] * patch
            gy += kx.T[i, j] * patch
    return np.sqrt(gx**2 + gy**2)


@given(lambda rng: [rng.standard_normal(100), 16, 8])
def frame_energy_db(signal, frame_length, hop):
    emphasised = np.append(signal[0], signal[1:] - 0.97 * signal[:-1])
    count = 1 + (len(emphasised) - frame_length) // hop
    indices = np.arange(frame_length)[None, :] + hop * np.arange(count)[:, None]
    frames = emphasised[indices] * np.hamming(frame_length)
    return 10 * np.log10(np.sum(frames**2, axis=1) + np.finfo(float).eps)


@given(lambda rng: [rng.standard_normal(64), 1000.0])
def power_spectrum(x, rate):
    spectrum = np.fft.rfft(x * np.hanning(len(x)))
    return np.fft.rfftfreq(len(x), 1 / rate), np.abs(spectrum) ** 2 / len(x)


@given(lambda rng: [rng.standard_normal((2, 9, 8, 3)), 2])
def max_pool(x, k):
    n, h, w, c = x.shape
    x = x[:, : h // k * k, : w // k * k]
    return x.reshape(n, h // k, k, w // k, k, c).max(axis=(2, 4))


@normal(50)
def zero_crossings_and_peaks(x):
    rate = np.mean(np.abs(np.diff(np.sign(x))) > 0)
    is_peak = np.zeros(len(x), dtype=bool)
    is_peak[1:-1] = (x[1:-1] > x[:-2]) & (x[1:-1] > x[2:])
    return rate, is_peak


@given(lambda rng: [rng.random((6, 7)), 9, 11])
def resize_bilinear(image, height, width):
    h, w = image.shape
    y, x = np.linspace(0, h - 1, height), np.linspace(0, w - 1, width)
    y0, x0 = np.floor(y).astype(int), np.floor(x).astype(int)
    y1, x1 = np.minimum(y0 + 1, h - 1), np.minimum(x0 + 1, w - 1)
    wy, wx = (y - y0)[:, None], (x - x0)[None, :]
    top = image[np.ix_(y0, x0)] * (1 - wx) + image[np.ix_(y0, x1)] * wx
    bottom = image[np.ix_(y1, x0)] * (1 - wx) + image[np.ix_(y1, x1)] * wx
    return top * (1 - wy) + bottom * wy


# Geometry


@normal((7, 2))
def polygon_area_and_perimeter(vertices):
    x, y = vertices.T
    area = 0.5 * np.abs(np.dot(x, np.roll(y, 1)) - np.dot(y, np.roll(x, 1)))
    return area, np.linalg.norm(vertices - np.roll(vertices, -1, axis=0), axis=1).sum()


@normal(4)
def quaternion_to_matrix(q):
    w, x, y, z = q / np.linalg.norm(q)
    return np.array(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
            [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
            [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
        ]
    )


@normal((10, 3), 3, 3)
def distance_to_segment(points, a, b):
    direction = b - a
    t = np.clip((points - a) @ direction / max(direction @ direction, 1e-12), 0.0, 1.0)
    return np.linalg.norm(points - (a + np.outer(t, direction)), axis=-1)


@given(lambda rng: [rng.standard_normal((12, 3)), np.eye(3) + rng.random((3, 3)), rng.random((3, 4)) + 1])
def project(points, intrinsics, pose):
    homogeneous = np.hstack([points, np.ones((points.shape[0], 1))])
    pixels = (intrinsics @ pose @ homogeneous.T).T
    return pixels[:, :2] / pixels[:, 2:3]


# Finance


@given(lambda rng: [rng.standard_normal((20, 12)), 100.0, 95.0, 0.02, 0.3, 1.0])
def asian_option(shocks, spot, strike, rate, sigma, years):
    dt = years / shocks.shape[1]
    paths = spot * np.exp(np.cumsum((rate - 0.5 * sigma**2) * dt + sigma * np.sqrt(dt) * shocks, axis=1))
    payoff = np.exp(-rate * years) * np.maximum(paths.mean(axis=1) - strike, 0)
    return payoff.mean(), payoff.std() / np.sqrt(len(payoff))


@given(lambda rng: [[5.0, 5.0, 5.0, 105.0], 0.04])
def bond_price_and_duration(cash_flows, rate):
    t = np.arange(1, len(cash_flows) + 1)
    present = np.array(cash_flows) / (1 + rate) ** t
    return present.sum(), (t * present).sum() / present.sum()


@given(lambda rng: [100 + rng.standard_normal(30).cumsum(), 5])
def bollinger_signal(prices, window):
    windows = np.lib.stride_tricks.sliding_window_view(prices, window)
    middle, spread = np.full(prices.shape, np.nan), np.full(prices.shape, np.nan)
    middle[window - 1 :] = windows.mean(axis=1)
    spread[window - 1 :] = windows.std(axis=1)
    return np.where(prices > middle + spread, -1, np.where(prices < middle - spread, 1, 0))


@given(lambda rng: [100.0, 105.0, 0.03, 0.25, 1.0, 6])
def american_put(spot, strike, rate, sigma, years, steps):
    dt = years / steps
    up = np.exp(sigma * np.sqrt(dt))
    p = (np.exp(rate * dt) - 1 / up) / (up - 1 / up)
    prices = spot * up ** np.arange(-steps, steps + 1, 2)
    values = np.maximum(strike - prices, 0)
    for _ in range(steps):
        prices = prices[:-1] * up
        values = np.maximum(np.exp(-rate * dt) * (p * values[1:] + (1 - p) * values[:-1]), strike - prices)
    return values[0]


# Physics


@given(lambda rng: [12, 9, 5])
def mandelbrot(width, height, iterations):
    x, y = np.linspace(-2, 1, width), np.linspace(-1.3, 1.3, height)
    c = x[np.newaxis, :] + 1j * y[:, np.newaxis]
    z, counts = np.zeros_like(c), np.zeros(c.shape, dtype=int)
    for _ in range(iterations):
        alive = np.abs(z) <= 2
        z[alive] = z[alive] ** 2 + c[alive]
        counts += alive
    return counts


@given(lambda rng: [rng.standard_normal(3), 0.01])
def lorenz_step(state, dt, sigma=10.0, rho=28.0, beta=8 / 3):
    def slope(s):
        x, y, z = s
        return np.array([sigma * (y - x), x * (rho - z) - y, x * y - beta * z])

    k1 = slope(state)
    k2 = slope(state + dt / 2 * k1)
    k3 = slope(state + dt / 2 * k2)
    k4 = slope(state + dt * k3)
    return state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


@given(lambda rng: [rng.choice([-1, 1], (8, 8)), rng.random((8, 8)), 0.4])
def ising_sweep(spins, uniform, beta):
    i, j = np.indices(spins.shape)
    for colour in (0, 1):
        neighbours = sum(np.roll(spins, shift, axis) for shift in (1, -1) for axis in (0, 1))
        flip = (uniform < np.exp(-2 * beta * spins * neighbours)) & ((i + j) % 2 == colour)
        spins[flip] *= -1
    return spins.mean()


@given(lambda rng: [np.linspace(0.1, 3, 20), rng.random(6), 0.5])
def antenna_pattern(theta, weights, spacing):
    steering = np.exp(2j * np.pi * spacing * np.outer(np.cos(theta), np.arange(len(weights))))
    gain = np.abs(steering @ weights)
    return 20 * np.log10(gain / gain.max())


# Losses, optimisers and small networks


@normal((8, 5), (8, 5), 5)
def batch_norm_backward(dout, x, gamma, eps=1e-5):
    n = x.shape[0]
    inverse = 1.0 / np.sqrt(np.var(x, axis=0) + eps)
    xhat = (x - np.mean(x, axis=0)) * inverse
    dxhat = dout * gamma
    dx = inverse / n * (n * dxhat - dxhat.sum(0) - xhat * (dxhat * xhat).sum(0))
    return dx, (dout * xhat).sum(0), dout.sum(0)


@given(lambda rng: [rng.random(20), rng.integers(0, 2, 20)])
def focal_loss(p, y, gamma=2.0, alpha=0.25):
    p = np.clip(p, 1e-7, 1 - 1e-7)
    pt = np.where(y == 1, p, 1 - p)
    return -np.mean(np.where(y == 1, alpha, 1 - alpha) * np.power(1 - pt, gamma) * np.log(pt))


@normal((6, 4), (6, 4))
def contrastive_loss(a, b, temperature=0.1):
    a = a / np.linalg.norm(a, axis=1, keepdims=True)
    b = b / np.linalg.norm(b, axis=1, keepdims=True)
    logits = a @ b.T / temperature
    loss = np.mean(np.log(np.exp(logits).sum(axis=1)) - np.diag(logits))
    return loss, np.mean(logits.argmax(axis=1) == np.arange(len(a)))


@given(lambda rng: [{"w": rng.standard_normal((4, 3)), "b": rng.standard_normal(3)} for _ in range(2)])
def clipped_descent(parameters, gradients, rate=0.1, max_norm=1.0):
    norm = np.sqrt(sum(np.sum(g**2) for g in gradients.values()))
    scale = min(1.0, max_norm / (norm + 1e-6))
    for name in parameters:
        parameters[name] -= rate * scale * gradients[name]
    return norm


@given(
    lambda rng: [rng.standard_normal((5, 8)), rng.standard_normal((8, 24)), rng.standard_normal((8, 8)), 2]
)
def causal_self_attention(x, w_qkv, w_out, heads):
    t, d = x.shape
    q, k, v = (y.reshape(t, heads, d // heads).transpose(1, 0, 2) for y in np.split(x @ w_qkv, 3, axis=-1))
    scores = q @ k.transpose(0, 2, 1) / np.sqrt(d // heads) + (1 - np.tri(t)) * -1e10
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return (weights @ v).transpose(1, 0, 2).reshape(t, d) @ w_out


@given(lambda rng: [rng.standard_normal((20, 3)), rng.integers(0, 2, 20), rng.standard_normal((6, 3)), 3])
def nearest_neighbours_vote(train, labels, queries, k):
    distances = ((queries[:, None, :] - train[None, :, :]) ** 2).sum(-1)
    nearest = np.argsort(distances, axis=1)[:, :k]
    return (labels[nearest].mean(axis=1) > 0.5).astype(int)
