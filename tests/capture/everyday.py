"""NumPy functions as people write them, each with its arguments. None was shaped to suit `fuse`."""

import numpy as np
from scipy import special

CASES = {}


def given(make):
    """Registers a function with `make(rng)`, which gives its arguments."""

    def register(function):
        CASES[function.__name__] = function, make
        return function

    return register


def normal(*shapes):
    return given(lambda rng: [rng.standard_normal(shape) for shape in shapes])


def with_gaps(rng, *shape):
    return np.where(rng.random(shape) < 0.2, np.nan, rng.standard_normal(shape))


# Statistics


@normal(40, 40)
def pearson(x, y):
    xm, ym = x - np.mean(x), y - np.mean(y)
    return np.dot(xm, ym) / (np.linalg.norm(xm) * np.linalg.norm(ym))


@given(lambda rng: [with_gaps(rng, 30, 4)])
def impute_and_standardise(table):
    means = np.nanmean(table, axis=0)
    filled = np.where(np.isnan(table), means, table)
    return (filled - means) / np.nanstd(table, axis=0, ddof=1)


@given(lambda rng: [rng.standard_normal(30), rng.random(30)])
def weighted_moments(values, weights):
    mean = np.average(values, weights=weights)
    variance = np.average((values - mean) ** 2, weights=weights)
    return mean, np.sqrt(variance)


@normal(50, 17)
def kernel_density(samples, grid):
    n = len(samples)
    bandwidth = 1.06 * samples.std() * n ** (-1 / 5)
    u = (grid[:, np.newaxis] - samples[np.newaxis, :]) / bandwidth
    return np.exp(-0.5 * u**2).sum(axis=1) / (n * bandwidth * np.sqrt(2 * np.pi))


@normal(41)
def robust_scores(x):
    centre = np.median(x)
    return 0.6745 * (x - centre) / np.median(np.abs(x - centre))


@given(lambda rng: [rng.standard_normal((20, 3)), rng.standard_normal((4, 3)), np.full(4, 0.25)])
def responsibilities(X, means, priors):
    log_p = -0.5 * np.sum((X[:, None, :] - means[None, :, :]) ** 2, axis=2) + np.log(priors)
    return np.exp(log_p - special.logsumexp(log_p, axis=1, keepdims=True))


@given(lambda rng: [rng.integers(0, 2, 60), rng.integers(0, 2, 60)])
def f1_score(y_true, y_pred):
    tp = np.sum((y_true == 1) & (y_pred == 1))
    precision = tp / np.count_nonzero(y_pred)
    recall = tp / np.count_nonzero(y_true)
    return 2 * precision * recall / (precision + recall)


# Signals and images


@given(lambda rng: [rng.standard_normal(50), 5])
def moving_average(signal, width):
    return np.convolve(signal, np.ones(width) / width, mode="valid")


@given(lambda rng: [rng.standard_normal(64), 50.0, 1000.0])
def lock_in(signal, frequency, rate):
    t = np.arange(signal.size) / rate
    z = np.mean(signal * np.exp(-2j * np.pi * frequency * t))
    return 2 * np.abs(z), np.angle(z)


@given(lambda rng: [rng.integers(0, 256, (9, 11, 3), dtype=np.uint8)])
def stretch_grey(image):
    grey = image[..., :3] @ np.array([0.299, 0.587, 0.114])
    grey = (grey - grey.min()) / np.ptp(grey)
    return np.round(255 * grey**0.8).astype(np.uint8)


@normal((10, 12))
def edge_strength(image):
    gy, gx = np.gradient(image)
    return np.hypot(gx, gy), np.degrees(np.arctan2(gy, gx))


@given(lambda rng: [7, 1.5])
def gaussian_kernel(size, sigma):
    axis = np.linspace(-(size - 1) / 2.0, (size - 1) / 2.0, size)
    xx, yy = np.meshgrid(axis, axis)
    kernel = np.exp(-0.5 * (np.square(xx) + np.square(yy)) / np.square(sigma))
    return kernel / np.sum(kernel)


@given(lambda rng: [rng.integers(0, 256, (8, 8), dtype=np.uint8) for _ in range(2)])
def psnr(a, b):
    mse = np.mean((a.astype(np.float64) - b.astype(np.float64)) ** 2)
    return 20 * np.log10(255.0 / np.sqrt(mse))


# Geometry


@given(lambda rng: [rng.uniform(-80, 80, 20) for _ in range(4)])
def haversine(lat1, lon1, lat2, lon2):
    lat1, lon1, lat2, lon2 = map(np.radians, (lat1, lon1, lat2, lon2))
    a = np.sin((lat2 - lat1) / 2) ** 2 + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    return 2 * 6371.0 * np.arcsin(np.sqrt(a))


@given(lambda rng: [rng.standard_normal((9, 3)), np.array([rng.permutation(9)[:3] for _ in range(12)])])
def face_normals(vertices, faces):
    triangles = vertices[faces]
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    normals /= np.linalg.norm(normals, axis=1)[:, None]
    return normals


@given(lambda rng: [rng.standard_normal((12, 2)), 0.7])
def rotate_points(points, theta):
    c, s = np.cos(theta), np.sin(theta)
    rotation = np.array([[c, -s], [s, c]])
    centre = points.mean(axis=0)
    return (points - centre) @ rotation.T + centre


@given(lambda rng: [np.sort(rng.random((n, 2, 2)), axis=1).reshape(n, 4) for n in (6, 7)])
def box_overlaps(a, b):
    top_left = np.maximum(a[:, None, :2], b[:, :2])
    bottom_right = np.minimum(a[:, None, 2:], b[:, 2:])
    shared = np.prod(np.clip(bottom_right - top_left, 0, None), axis=2)
    area_a = np.prod(a[:, 2:] - a[:, :2], axis=1)
    area_b = np.prod(b[:, 2:] - b[:, :2], axis=1)
    return shared / (area_a[:, None] + area_b - shared)


# Finance


@given(lambda rng: [rng.uniform(80, 120, 20), 100.0, rng.uniform(0.1, 2, 20), 0.03, 0.2])
def black_scholes(S, K, T, r, sigma):
    d1 = (np.log(S / K) + (r + 0.5 * sigma**2) * T) / (sigma * np.sqrt(T))
    d2 = d1 - sigma * np.sqrt(T)
    return S * special.ndtr(d1) - K * np.exp(-r * T) * special.ndtr(d2)


@given(lambda rng: [100 + rng.standard_normal(40).cumsum()])
def drawdown_and_sharpe(prices):
    returns = np.diff(prices) / prices[:-1]
    wealth = np.cumprod(1 + returns)
    peak = np.maximum.accumulate(wealth)
    return ((wealth - peak) / peak).min(), np.sqrt(252) * returns.mean() / returns.std()


@given(lambda rng: [rng.standard_normal((30, 4)) / 100, np.full(4, 0.25)])
def portfolio_risk(returns, weights):
    covariance = np.cov(returns, rowvar=False) * 252
    return np.sqrt(weights.T @ covariance @ weights)


@given(lambda rng: [rng.standard_normal(50) / 100, 0.0])
def downside_deviation(returns, target):
    losses = returns[returns < target]
    return np.sqrt(np.mean(losses**2))


# Physics


@given(lambda rng: [rng.random((8, 3)) * 5, 5.0])
def lennard_jones(positions, box):
    delta = positions[:, None] - positions[None]
    delta -= box * np.round(delta / box)
    r2 = np.sum(delta**2, axis=-1)
    np.fill_diagonal(r2, np.inf)
    inverse6 = 1.0 / r2**3
    return 2 * np.sum(inverse6**2 - inverse6)


@given(lambda rng: [rng.random((9, 9)), rng.random((9, 9)), 0.04, 0.06])
def gray_scott(u, v, feed, kill):
    def laplacian(z):
        return np.roll(z, 1, 0) + np.roll(z, -1, 0) + np.roll(z, 1, 1) + np.roll(z, -1, 1) - 4 * z

    reaction = u * v * v
    u += 0.16 * laplacian(u) - reaction + feed * (1 - u)
    v += 0.08 * laplacian(v) + reaction - (feed + kill) * v
    return u, v


@given(lambda rng: [rng.standard_normal(32) + 1j * rng.standard_normal(32), rng.random(32), 0.1, 0.01])
def potential_step(psi, potential, dx, dt):
    psi = psi * np.exp(-1j * potential * dt)
    return psi / np.sqrt(np.sum(np.abs(psi) ** 2) * dx)


# Losses, optimisers and small networks


@given(lambda rng: [rng.standard_normal((12, 5)), rng.integers(0, 5, 12)])
def cross_entropy(logits, labels):
    n = logits.shape[0]
    shifted = logits - np.max(logits, axis=1, keepdims=True)
    probabilities = np.exp(shifted) / np.sum(np.exp(shifted), axis=1, keepdims=True)
    loss = -np.log(probabilities[np.arange(n), labels]).mean()
    gradient = probabilities.copy()
    gradient[np.arange(n), labels] -= 1
    return loss, gradient / n


@normal(30, 30)
def huber(prediction, target, delta=1.0):
    error = prediction - target
    small = np.abs(error) <= delta
    return np.where(small, 0.5 * error**2, delta * (np.abs(error) - 0.5 * delta)).mean()


@given(lambda rng: [*rng.standard_normal((3, 20)), rng.random(20), 3])
def adam(w, g, m, v, t, lr=1e-3, b1=0.9, b2=0.999, eps=1e-8):
    m[:] = b1 * m + (1 - b1) * g
    v[:] = b2 * v + (1 - b2) * g**2
    w -= lr * (m / (1 - b1**t)) / (np.sqrt(v / (1 - b2**t)) + eps)


@normal((10, 4), (10, 1), (4, 6), 6, (6, 1), 1)
def backpropagate(X, y, W1, b1, W2, b2):
    z = X.dot(W1) + b1
    h = np.maximum(0, z)
    error = (h.dot(W2) + b2 - y) / len(X)
    dh = error.dot(W2.T)
    dh[z <= 0] = 0
    return {"W1": X.T.dot(dh), "b1": dh.sum(axis=0), "W2": h.T.dot(error), "b2": error.sum(axis=0)}


@normal((3, 4), (3, 5), (3, 5), (9, 20), 20)
def lstm_cell(x, h, c, W, b):
    def sigmoid(z):
        return 1 / (1 + np.exp(-z))

    i, f, o, g = np.split(np.hstack([x, h]) @ W + b, 4, axis=1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


@normal((30, 2), (3, 2))
def k_means_step(points, centres):
    distances = np.linalg.norm(points[:, None] - centres, axis=2)
    members = np.eye(len(centres))[np.argmin(distances, axis=1)]
    return members.T @ points / np.maximum(members.sum(axis=0), 1)[:, None]
