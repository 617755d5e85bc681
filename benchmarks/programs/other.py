"""Programs that nothing is tuned on. They show whether the tuning generalises."""

import numpy as np
from numba import prange

from benchmarks.programs.program import Array, Arrays, Program, fori


def burgers(u: Array, dt: float, viscosity: float, steps: int) -> Array:
    for _ in range(steps):
        left, right = np.roll(u, 1), np.roll(u, -1)
        u = u - dt * u * (u - left) + viscosity * dt * (right - 2 * u + left)
    return u


def burgers_jax(u: Array, dt: float, viscosity: float, steps: int) -> Arrays:
    return fori(steps, lambda u: (burgers(u, dt, viscosity, 1),), u)


def poisson(p: Array, source: Array, dx: float, steps: int) -> None:
    for _ in range(steps):
        old = p.copy()
        p[1:-1, 1:-1] = (
            old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1] - dx**2 * source[1:-1, 1:-1]
        ) / 4
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]
        p[-1, :] = 0


def poisson_jax(p: Array, source: Array, dx: float, steps: int) -> Arrays:
    def step(p: Array) -> Arrays:
        p = p.at[1:-1, 1:-1].set(
            (p[1:-1, 2:] + p[1:-1, :-2] + p[2:, 1:-1] + p[:-2, 1:-1] - dx**2 * source[1:-1, 1:-1]) / 4
        )
        p = p.at[:, -1].set(p[:, -2])
        return (p.at[0, :].set(p[1, :]).at[-1, :].set(0),)

    return fori(steps, step, p)


def acoustic_wave(u: Array, previous: Array, courant: Array, steps: int) -> Arrays:
    for _ in range(steps):
        p = np.pad(u, 1)
        laplacian = (
            p[2:, 1:-1, 1:-1]
            + p[:-2, 1:-1, 1:-1]
            + p[1:-1, 2:, 1:-1]
            + p[1:-1, :-2, 1:-1]
            + p[1:-1, 1:-1, 2:]
            + p[1:-1, 1:-1, :-2]
            - 6 * u
        )
        u, previous = 2 * u - previous + courant**2 * laplacian, u
    return u, previous


def acoustic_wave_jax(u: Array, previous: Array, courant: Array, steps: int) -> Arrays:
    return fori(steps, lambda u, previous: acoustic_wave(u, previous, courant, 1), u, previous)


def power_iteration(a: Array, v: Array, steps: int) -> Array:
    for _ in range(steps):
        v = a.T @ (a @ v)
        v = v / np.linalg.norm(v)
    return v


def power_iteration_jax(a: Array, v: Array, steps: int) -> Arrays:
    return fori(steps, lambda v: (power_iteration(a, v, 1),), v)


def factorization_step(x: Array, w: Array, h: Array) -> Arrays:
    h = h * (w.T @ x) / (w.T @ w @ h + 1e-9)
    w = w * (x @ h.T) / (w @ (h @ h.T) + 1e-9)
    return w, h


def impute_and_scale(x: Array) -> Array:
    filled = np.where(np.isnan(x), np.nanmean(x, axis=0), x)
    low, high = filled.min(axis=0), filled.max(axis=0)
    return (filled - low) / (high - low)


def impute_and_scale_loops(x: Array) -> Array:
    out = np.empty_like(x)
    for j in prange(x.shape[1]):
        column = x[:, j].copy()
        filled = np.where(np.isnan(column), np.nanmean(column), column)
        low, high = filled.min(), filled.max()
        out[:, j] = (filled - low) / (high - low)
    return out


def with_gaps(x: Array) -> Array:
    return np.where(x > 0.95, np.nan, x)


def lennard_jones(x: Array, y: Array, box: float) -> Array:
    dx, dy = x[:, None] - x, y[:, None] - y
    dx -= box * np.round(dx / box)
    dy -= box * np.round(dy / box)
    r2 = dx**2 + dy**2 + np.eye(len(x))
    inverse6 = (1 / r2) ** 3
    return np.where(r2 < 6.25, 4 * (inverse6**2 - inverse6), 0).sum(axis=1)


def lennard_jones_loops(x: Array, y: Array, box: float) -> Array:
    energy = np.zeros_like(x)
    for i in prange(len(x)):
        for j in range(len(x)):
            dx, dy = x[i] - x[j], y[i] - y[j]
            r2 = (dx - box * np.rint(dx / box)) ** 2 + (dy - box * np.rint(dy / box)) ** 2
            if i != j and r2 < 6.25:
                inverse6 = (1 / r2) ** 3
                energy[i] += 4 * (inverse6**2 - inverse6)
    return energy


def gaussian_process_mean(test: Array, train: Array, alpha: Array, length: float) -> Array:
    squared = (test**2).sum(axis=1)[:, None] + (train**2).sum(axis=1) - 2 * test @ train.T
    return np.exp(-0.5 * squared / length**2) @ alpha


def harris(image: Array, k: float) -> Array:
    def box(a: Array) -> Array:
        rows = a[:-2] + a[1:-1] + a[2:]
        return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]

    dx = (image[1:-1, 2:] - image[1:-1, :-2]) / 2
    dy = (image[2:, 1:-1] - image[:-2, 1:-1]) / 2
    xx, yy, xy = box(dx * dx), box(dy * dy), box(dx * dy)
    return xx * yy - xy**2 - k * (xx + yy) ** 2


def thumbnail(rgb: Array) -> Array:
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    grey = 0.2126 * linear[..., 0] + 0.7152 * linear[..., 1] + 0.0722 * linear[..., 2]
    height, width = grey.shape
    return grey.reshape(height // 2, 2, width // 2, 2).mean(axis=(1, 3)) ** (1 / 2.2)


def lstm(xs: Array, h: Array, c: Array, wx: Array, wh: Array, bias: Array) -> Arrays:
    for x in xs:
        i, f, o, g = np.split(x @ wx + h @ wh + bias, 4, axis=1)
        c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        h = np.tanh(c) / (1 + np.exp(-o))
    return h, c


def lstm_jax(xs: Array, h: Array, c: Array, wx: Array, wh: Array, bias: Array) -> Arrays:
    return fori(len(xs), lambda t, h, c: (t + 1, *lstm([xs[t]], h, c, wx, wh, bias)), 0, h, c)[1:]


def training_step(w1: Array, w2: Array, x: Array, y: Array, rate: float) -> None:
    hidden = np.tanh(x @ w1)
    error = (hidden @ w2 - y) / len(x)
    back = (error @ w2.T) * (1 - hidden**2)
    w2 -= rate * (hidden.T @ error)
    w1 -= rate * (x.T @ back)


def training_step_jax(w1: Array, w2: Array, x: Array, y: Array, rate: float) -> Arrays:
    hidden = np.tanh(x @ w1)
    error = (hidden @ w2 - y) / len(x)
    back = (error @ w2.T) * (1 - hidden**2)
    return w1 - rate * (x.T @ back), w2 - rate * (hidden.T @ error)


def asian_option(noise: Array, spot: float, strike: float, rate: float, volatility: float) -> float:
    dt = 1 / noise.shape[1]
    paths = spot * np.exp(
        np.cumsum((rate - volatility**2 / 2) * dt + volatility * np.sqrt(dt) * noise, axis=1)
    )
    return np.exp(-rate) * np.maximum(paths.mean(axis=1) - strike, 0).mean()


def asian_option_loops(noise: Array, spot: float, strike: float, rate: float, volatility: float) -> float:
    paths, days = noise.shape
    drift, spread, payoff = (rate - volatility**2 / 2) / days, volatility / np.sqrt(days), 0.0
    for i in prange(paths):
        level = total = 0.0
        for j in range(days):
            level += drift + spread * noise[i, j]
            total += spot * np.exp(level)
        payoff += max(total / days - strike, 0.0)
    return np.exp(-rate) * payoff / paths


def haversine(lat1: Array, lon1: Array, lat2: Array, lon2: Array) -> Array:
    phi1, phi2 = np.radians(lat1), np.radians(lat2)
    a = (
        np.sin((phi2 - phi1) / 2) ** 2
        + np.cos(phi1) * np.cos(phi2) * np.sin(np.radians(lon2 - lon1) / 2) ** 2
    )
    return 2 * 6371.0 * np.arcsin(np.sqrt(a))


PROGRAMS = [
    Program(
        burgers,
        "stencils",
        "float64",
        50_000,
        lambda r, n: (r.uniform(n), 0.2, 0.5, 80),
        functional=burgers_jax,
    ),
    Program(poisson, "stencils", "float64", 300, lambda r, n: (*r.normal(2, n, n), 0.1, 50), 1, poisson_jax),
    Program(
        acoustic_wave,
        "stencils",
        "float32",
        90,
        lambda r, n: (*r.normal(2, n, n, n), r.uniform(n, n, n, low=0.2, high=0.5), 6),
        functional=acoustic_wave_jax,
    ),
    Program(
        power_iteration,
        "products",
        "float64",
        4000,
        lambda r, n: (r.normal(n, 800), r.normal(800), 6),
        functional=power_iteration_jax,
    ),
    Program(
        factorization_step,
        "products",
        "float64",
        3000,
        lambda r, n: (r.uniform(n, 1000), r.uniform(n, 20), r.uniform(20, 1000)),
    ),
    Program(
        impute_and_scale,
        "statistics",
        "float64",
        60_000,
        lambda r, n: (with_gaps(r.uniform(n, 24)),),
        loops=impute_and_scale_loops,
    ),
    Program(
        lennard_jones,
        "pairs",
        "float64",
        800,
        lambda r, n: (*r.uniform(2, n, high=n**0.5), n**0.5),
        loops=lennard_jones_loops,
    ),
    Program(
        gaussian_process_mean,
        "pairs",
        "float64",
        1500,
        lambda r, n: (r.normal(n, 10), r.normal(2000, 10), r.normal(2000), 2.0),
    ),
    Program(harris, "images", "float32", 1200, lambda r, n: (r.uniform(n, n), 0.04)),
    Program(thumbnail, "images", "float32", 600, lambda r, n: (r.uniform(n, 2 * n, 3),)),
    Program(
        lstm,
        "networks",
        "float32",
        64,
        lambda r, n: (
            r.normal(20, n, 128),
            *r.normal(2, n, 256),
            r.weights(128, 1024),
            r.weights(256, 1024),
            r.normal(1024),
        ),
        functional=lstm_jax,
    ),
    Program(
        training_step,
        "networks",
        "float32",
        2048,
        lambda r, n: (r.weights(300, 400), r.weights(400, 20), r.normal(n, 300), r.normal(n, 20), 0.01),
        2,
        training_step_jax,
    ),
    Program(
        asian_option,
        "formulas",
        "float64",
        8000,
        lambda r, n: (r.normal(n, 252), 100.0, 100.0, 0.03, 0.2),
        loops=asian_option_loops,
    ),
    Program(haversine, "formulas", "float64", 400_000, lambda r, n: tuple(r.uniform(4, n, low=-80, high=80))),
]
