"""The programs that `fuse` is tuned on."""

import numpy as np
from numba import prange

from benchmarks.programs.program import Array, Arrays, Program, fori


def heat_1d(u: Array, alpha: float, steps: int) -> None:
    for _ in range(steps):
        u[1:-1] += alpha * (u[2:] - 2 * u[1:-1] + u[:-2])


def heat_1d_jax(u: Array, alpha: float, steps: int) -> Arrays:
    return fori(steps, lambda u: (u.at[1:-1].add(alpha * (u[2:] - 2 * u[1:-1] + u[:-2])),), u)


def heat_1d_loops(u: Array, alpha: float, steps: int) -> None:
    old, new = u, u.copy()
    for _ in range(steps):
        for i in prange(len(u) - 2):
            new[i + 1] = old[i + 1] + alpha * (old[i + 2] - 2 * old[i + 1] + old[i])
        old, new = new, old
    u[:] = old


def jacobi_2d(a: Array, b: Array, steps: int) -> None:
    for _ in range(steps):
        b[1:-1, 1:-1] = 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
        a[1:-1, 1:-1] = 0.2 * (b[1:-1, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:] + b[2:, 1:-1] + b[:-2, 1:-1])


def jacobi_2d_jax(a: Array, b: Array, steps: int) -> Arrays:
    def mean(a: Array) -> Array:
        return 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])

    def step(a: Array, b: Array) -> Arrays:
        b = b.at[1:-1, 1:-1].set(mean(a))
        return a.at[1:-1, 1:-1].set(mean(b)), b

    return fori(steps, step, a, b)


def heat_3d(u: Array, steps: int) -> None:
    for _ in range(steps):
        u[1:-1, 1:-1, 1:-1] += 0.1 * (
            u[2:, 1:-1, 1:-1]
            + u[:-2, 1:-1, 1:-1]
            + u[1:-1, 2:, 1:-1]
            + u[1:-1, :-2, 1:-1]
            + u[1:-1, 1:-1, 2:]
            + u[1:-1, 1:-1, :-2]
            - 6 * u[1:-1, 1:-1, 1:-1]
        )


def heat_3d_jax(u: Array, steps: int) -> Arrays:
    def step(u: Array) -> Arrays:
        change = (
            u[2:, 1:-1, 1:-1]
            + u[:-2, 1:-1, 1:-1]
            + u[1:-1, 2:, 1:-1]
            + u[1:-1, :-2, 1:-1]
            + u[1:-1, 1:-1, 2:]
            + u[1:-1, 1:-1, :-2]
            - 6 * u[1:-1, 1:-1, 1:-1]
        )
        return (u.at[1:-1, 1:-1, 1:-1].add(0.1 * change),)

    return fori(steps, step, u)


def heat_3d_loops(u: Array, steps: int) -> None:
    old, new = u, u.copy()
    for _ in range(steps):
        for i in prange(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                for k in range(1, u.shape[2] - 1):
                    around = old[i + 1, j, k] + old[i - 1, j, k] + old[i, j + 1, k] + old[i, j - 1, k]
                    around += old[i, j, k + 1] + old[i, j, k - 1]
                    new[i, j, k] = old[i, j, k] + 0.1 * (around - 6 * old[i, j, k])
        old, new = new, old
    u[:] = old


def periodic_laplacian(z: Array) -> Array:
    return np.roll(z, 1, 0) + np.roll(z, -1, 0) + np.roll(z, 1, 1) + np.roll(z, -1, 1) - 4 * z


def gray_scott(u: Array, v: Array, feed: float, kill: float, steps: int) -> Arrays:
    for _ in range(steps):
        reaction = u * v * v
        u = u + 0.16 * periodic_laplacian(u) - reaction + feed * (1 - u)
        v = v + 0.08 * periodic_laplacian(v) + reaction - (feed + kill) * v
    return u, v


def gray_scott_jax(u: Array, v: Array, feed: float, kill: float, steps: int) -> Arrays:
    def step(u: Array, v: Array) -> Arrays:
        reaction = u * v * v
        return u + 0.16 * periodic_laplacian(u) - reaction + feed * (1 - u), v + 0.08 * periodic_laplacian(
            v
        ) + reaction - (feed + kill) * v

    return fori(steps, step, u, v)


def gray_scott_loops(u: Array, v: Array, feed: float, kill: float, steps: int) -> Arrays:
    n, m = u.shape
    for _ in range(steps):
        new_u, new_v = np.empty_like(u), np.empty_like(v)
        for i in prange(n):
            up, down = (i + n - 1) % n, (i + 1) % n
            for j in range(m):
                right = j + 1 if j + 1 < m else 0
                lap_u = u[up, j] + u[down, j] + u[i, j - 1] + u[i, right] - 4 * u[i, j]
                lap_v = v[up, j] + v[down, j] + v[i, j - 1] + v[i, right] - 4 * v[i, j]
                reaction = u[i, j] * v[i, j] * v[i, j]
                new_u[i, j] = u[i, j] + 0.16 * lap_u - reaction + feed * (1 - u[i, j])
                new_v[i, j] = v[i, j] + 0.08 * lap_v + reaction - (feed + kill) * v[i, j]
        u, v = new_u, new_v
    return u, v


def padded_diffusion(c: Array, rate: float, steps: int) -> Array:
    for _ in range(steps):
        p = np.pad(c, 1, mode="edge")
        c = c + rate * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * c)
    return c


def padded_diffusion_jax(c: Array, rate: float, steps: int) -> Arrays:
    return fori(steps, lambda c: (padded_diffusion(c, rate, 1),), c)


def padded_diffusion_loops(c: Array, rate: float, steps: int) -> Array:
    n, m = c.shape
    for _ in range(steps):
        new = np.empty_like(c)
        for i in prange(n):
            up, down = max(np.int64(i) - 1, 0), min(np.int64(i) + 1, n - 1)
            for j in range(m):
                around = c[down, j] + c[up, j] + c[i, min(j + 1, m - 1)] + c[i, max(j - 1, 0)]
                new[i, j] = c[i, j] + rate * (around - 4 * c[i, j])
        c = new
    return c


def fdtd(ez: Array, hx: Array, hy: Array, steps: int) -> None:
    for _ in range(steps):
        hx[:, :-1] -= 0.5 * (ez[:, 1:] - ez[:, :-1])
        hy[:-1, :] += 0.5 * (ez[1:, :] - ez[:-1, :])
        ez[1:, 1:] += 0.5 * (hy[1:, 1:] - hy[:-1, 1:] - hx[1:, 1:] + hx[1:, :-1])


def fdtd_jax(ez: Array, hx: Array, hy: Array, steps: int) -> Arrays:
    def step(ez: Array, hx: Array, hy: Array) -> Arrays:
        hx = hx.at[:, :-1].add(-0.5 * (ez[:, 1:] - ez[:, :-1]))
        hy = hy.at[:-1, :].add(0.5 * (ez[1:, :] - ez[:-1, :]))
        return ez.at[1:, 1:].add(0.5 * (hy[1:, 1:] - hy[:-1, 1:] - hx[1:, 1:] + hx[1:, :-1])), hx, hy

    return fori(steps, step, ez, hx, hy)


def logistic_gradient(x: Array, y: Array, w: Array) -> Array:
    p = 1 / (1 + np.exp(-(x @ w)))
    return x.T @ (p - y) / len(y) + 0.01 * w


def bicg(a: Array, p: Array, r: Array) -> Arrays:
    return a @ p, r @ a


def covariance(x: Array) -> Array:
    centred = x - x.mean(axis=0)
    return centred.T @ centred / (len(x) - 1)


def covariance_loops(x: Array) -> Array:
    centred = x - x.sum(axis=0) / len(x)
    return centred.T @ centred / (len(x) - 1)


def three_matrices(a: Array, b: Array, c: Array, d: Array) -> Array:
    return 1.5 * a @ b @ c + 1.2 * d


def standardize(x: Array) -> Array:
    return (x - x.mean(axis=0)) / x.std(axis=0)


def standardize_loops(x: Array) -> Array:
    centred = x - x.sum(axis=0) / len(x)
    return centred / np.sqrt((centred**2).sum(axis=0) / len(x))


def column_moments(x: Array) -> Arrays:
    mean, std = x.mean(axis=0), x.std(axis=0)
    z = (x - mean) / std
    return mean, std, (z**3).mean(axis=0), x.min(axis=0), x.max(axis=0)


def column_moments_loops(x: Array) -> Arrays:
    mean, std, skew, low, high = np.empty((5, x.shape[1]))
    for j in prange(x.shape[1]):
        column = x[:, j].copy()
        mean[j], std[j], low[j], high[j] = column.mean(), column.std(), column.min(), column.max()
        skew[j] = (((column - mean[j]) / std[j]) ** 3).mean()
    return mean, std, skew, low, high


def nbody(position: Array, mass: Array, softening: float) -> Array:
    d = position[None, :, :] - position[:, None, :]
    inverse_cube = ((d**2).sum(axis=-1) + softening**2) ** -1.5
    return (d * (mass * inverse_cube)[:, :, None]).sum(axis=1)


def nbody_loops(position: Array, mass: Array, softening: float) -> Array:
    acceleration = np.empty_like(position)
    for i in prange(len(mass)):
        ax = ay = az = 0.0
        for j in range(len(mass)):
            dx = position[j, 0] - position[i, 0]
            dy = position[j, 1] - position[i, 1]
            dz = position[j, 2] - position[i, 2]
            pull = mass[j] * (dx**2 + dy**2 + dz**2 + softening**2) ** -1.5
            ax, ay, az = ax + pull * dx, ay + pull * dy, az + pull * dz
        acceleration[i, 0], acceleration[i, 1], acceleration[i, 2] = ax, ay, az
    return acceleration


def kernel_density(grid: Array, samples: Array, bandwidth: float) -> Array:
    z = (grid[:, None] - samples[None, :]) / bandwidth
    return np.exp(-0.5 * z**2).mean(axis=1) / (bandwidth * np.sqrt(2 * np.pi))


def kernel_density_loops(grid: Array, samples: Array, bandwidth: float) -> Array:
    density = np.empty_like(grid)
    for i in prange(len(grid)):
        total = 0.0
        for j in range(len(samples)):
            total += np.exp(-0.5 * ((grid[i] - samples[j]) / bandwidth) ** 2)
        density[i] = total / (len(samples) * bandwidth * np.sqrt(2 * np.pi))
    return density


def nearest_centres(points: Array, centres: Array) -> Array:
    distances = np.linalg.norm(points[:, None] - centres, axis=2)
    return distances.argmin(axis=1)


def nearest_centres_loops(points: Array, centres: Array) -> Array:
    labels = np.zeros(len(points), np.int64)
    for i in prange(len(points)):
        best = np.inf
        for j in range(len(centres)):
            distance = 0.0
            for k in range(points.shape[1]):
                distance += (points[i, k] - centres[j, k]) ** 2
            if distance < best:
                best, labels[i] = distance, j
    return labels


def sobel(image: Array) -> Array:
    gx = (image[:-2, 2:] + 2 * image[1:-1, 2:] + image[2:, 2:]) - (
        image[:-2, :-2] + 2 * image[1:-1, :-2] + image[2:, :-2]
    )
    gy = (image[2:, :-2] + 2 * image[2:, 1:-1] + image[2:, 2:]) - (
        image[:-2, :-2] + 2 * image[:-2, 1:-1] + image[:-2, 2:]
    )
    magnitude = np.sqrt(gx**2 + gy**2)
    return magnitude / magnitude.max()


def unsharp_mask(image: Array, amount: float) -> Array:
    height, width, _ = image.shape
    taps = [1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16]
    padded = np.pad(image, ((2, 2), (2, 2), (0, 0)), mode="reflect")
    rows = sum(tap * padded[i : i + height] for i, tap in enumerate(taps))
    blurred = sum(tap * rows[:, i : i + width] for i, tap in enumerate(taps))
    return np.clip(image + amount * (image - blurred), 0, 1)


def mlp(x: Array, w1: Array, b1: Array, w2: Array, b2: Array, w3: Array, b3: Array) -> Array:
    hidden = np.maximum(x @ w1 + b1, 0)
    hidden = np.maximum(hidden @ w2 + b2, 0)
    logits = hidden @ w3 + b3
    e = np.exp(logits - logits.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def mlp_loops(x: Array, w1: Array, b1: Array, w2: Array, b2: Array, w3: Array, b3: Array) -> Array:
    hidden = np.maximum(x @ w1 + b1, np.float32(0))
    hidden = np.maximum(hidden @ w2 + b2, np.float32(0))
    out = hidden @ w3 + b3
    for i in prange(len(out)):
        e = np.exp(out[i] - out[i].max())
        out[i] = e / e.sum()
    return out


def attention(q: Array, k: Array, v: Array) -> Array:
    scores = q @ k.transpose(0, 2, 1) / q.shape[-1] ** 0.5
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights @ v


def convolution(x: Array, w: Array, bias: Array) -> Array:
    n, height, width, _ = x.shape
    out = np.zeros((n, height - 2, width - 2, w.shape[-1]), dtype=x.dtype)
    for i in range(3):
        for j in range(3):
            out += x[:, i : i + height - 2, j : j + width - 2] @ w[i, j]
    return np.maximum(out + bias, 0)


def adam(w: Array, m: Array, v: Array, gradient: Array, rate: float, t: int) -> None:
    m[:] = 0.9 * m + 0.1 * gradient
    v[:] = 0.999 * v + 0.001 * gradient**2
    w -= rate * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)


def adam_jax(w: Array, m: Array, v: Array, gradient: Array, rate: float, t: int) -> Arrays:
    m = 0.9 * m + 0.1 * gradient
    v = 0.999 * v + 0.001 * gradient**2
    return w - rate * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8), m, v


def black_scholes(spot: Array, strike: Array, years: Array, rate: float, volatility: float) -> Arrays:
    def cdf(d: Array) -> Array:
        k = 1 / (1 + 0.2316419 * np.abs(d))
        series = k * (
            0.31938153 + k * (-0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429)))
        )
        tail = np.exp(-0.5 * d * d) / np.sqrt(2 * np.pi) * series
        return np.where(d > 0, 1 - tail, tail)

    d1 = (np.log(spot / strike) + (rate + 0.5 * volatility**2) * years) / (volatility * np.sqrt(years))
    d2 = d1 - volatility * np.sqrt(years)
    discounted = strike * np.exp(-rate * years)
    call = spot * cdf(d1) - discounted * cdf(d2)
    return call, call - spot + discounted


PROGRAMS = [
    Program(
        heat_1d,
        "stencils",
        "float64",
        100_000,
        lambda r, n: (r.uniform(n), 0.25, 50),
        1,
        heat_1d_jax,
        loops=heat_1d_loops,
    ),
    Program(
        jacobi_2d,
        "stencils",
        "float64",
        500,
        lambda r, n: (r.uniform(n, n), r.uniform(n, n), 10),
        2,
        jacobi_2d_jax,
    ),
    Program(
        heat_3d,
        "stencils",
        "float64",
        70,
        lambda r, n: (r.uniform(n, n, n), 8),
        1,
        heat_3d_jax,
        loops=heat_3d_loops,
    ),
    Program(
        gray_scott,
        "stencils",
        "float64",
        256,
        lambda r, n: (r.uniform(n, n, low=0.5), r.uniform(n, n, high=0.3), 0.035, 0.065, 20),
        functional=gray_scott_jax,
        loops=gray_scott_loops,
    ),
    Program(
        padded_diffusion,
        "stencils",
        "float32",
        600,
        lambda r, n: (r.uniform(n, n), 0.2, 20),
        functional=padded_diffusion_jax,
        loops=padded_diffusion_loops,
    ),
    Program(fdtd, "stencils", "float64", 400, lambda r, n: (*r.normal(3, n, n), 20), 3, fdtd_jax),
    Program(
        logistic_gradient,
        "products",
        "float64",
        40_000,
        lambda r, n: (r.normal(n, 200), r.uniform(n).round(), r.normal(200, scale=0.1)),
    ),
    Program(bicg, "products", "float64", 3000, lambda r, n: (r.normal(n, n), r.normal(n), r.normal(n))),
    Program(
        covariance, "products", "float64", 8000, lambda r, n: (r.uniform(n, 250),), loops=covariance_loops
    ),
    Program(
        three_matrices,
        "products",
        "float64",
        500,
        lambda r, n: (r.normal(n, n + 50), r.normal(n + 50, n + 100), r.normal(n + 100, n), r.normal(n, n)),
    ),
    Program(
        standardize,
        "statistics",
        "float64",
        50_000,
        lambda r, n: (r.uniform(n, 50),),
        loops=standardize_loops,
    ),
    Program(
        column_moments,
        "statistics",
        "float64",
        2000,
        lambda r, n: (r.normal(n, 250) ** 2,),
        loops=column_moments_loops,
    ),
    Program(
        nbody, "pairs", "float64", 700, lambda r, n: (r.normal(n, 3), r.uniform(n), 0.1), loops=nbody_loops
    ),
    Program(
        kernel_density,
        "pairs",
        "float64",
        4000,
        lambda r, n: (np.linspace(-4, 4, 512), r.normal(n), 0.3),
        loops=kernel_density_loops,
    ),
    Program(
        nearest_centres,
        "pairs",
        "float64",
        10_000,
        lambda r, n: (r.normal(n, 16), r.normal(20, 16)),
        loops=nearest_centres_loops,
    ),
    Program(sobel, "images", "float32", 1080, lambda r, n: (r.uniform(n, n * 16 // 9),)),
    Program(unsharp_mask, "images", "float32", 720, lambda r, n: (r.uniform(n, n * 16 // 9, 3), 1.5)),
    Program(
        mlp,
        "networks",
        "float32",
        1024,
        lambda r, n: (
            r.uniform(n, 784),
            r.weights(784, 512),
            r.normal(512),
            r.weights(512, 256),
            r.normal(256),
            r.weights(256, 10),
            r.normal(10),
        ),
        loops=mlp_loops,
    ),
    Program(attention, "networks", "float32", 512, lambda r, n: tuple(r.normal(3, 8, n, 64))),
    Program(
        convolution,
        "networks",
        "float32",
        58,
        lambda r, n: (r.normal(8, n, n, 32), r.weights(3, 3, 32, 64), r.normal(64)),
    ),
    Program(
        adam,
        "networks",
        "float32",
        2_000_000,
        lambda r, n: (r.normal(n), r.normal(n), r.uniform(n), r.normal(n), 0.001, 10),
        3,
        adam_jax,
    ),
    Program(
        black_scholes,
        "formulas",
        "float64",
        400_000,
        lambda r, n: (*r.uniform(2, n, low=50, high=150), r.uniform(n, low=0.25, high=5), 0.02, 0.3),
    ),
]
