"""Ripples on a pond and two galaxies that collide: a stencil and a pairwise force, in plain NumPy.

Times each function as it is and under `numgemm.fuse`, on the same arrays, and fails if the two disagree.
Then it lets both simulations run on, and saves a picture.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from parts.arrays import mover, on_host

import numgemm as ng

AGREEMENT = 1e-3  # of the largest element, which allows for float32 sums in another order


def ripple(now: Any, before: Any, stiffness: float = 0.4) -> None:
    """Ten steps of the wave equation. Each overwrites the older of the two surfaces."""
    for _ in range(10):
        centre = now[1:-1, 1:-1]
        curvature = now[:-2, 1:-1] + now[2:, 1:-1] + now[1:-1, :-2] + now[1:-1, 2:] - 4 * centre
        before[1:-1, 1:-1] = 2 * centre - before[1:-1, 1:-1] + stiffness * curvature
        now, before = before, now


def orbit(places: Any, speeds: Any, tick: float = 0.02, softening: float = 0.01) -> None:
    """One step of gravity between every two stars. Both arrays have a row for each dimension."""
    apart = places[:, None, :] - places[:, :, None]
    pulls = apart * ((apart**2).sum(axis=0) + softening) ** -1.5
    speeds += tick * pulls.mean(axis=2)
    places += tick * speeds


def pond(side: int) -> list[np.ndarray]:
    """Three drops have just fallen."""
    y, x = np.ogrid[0 : 1 : side * 1j, 0 : 1 : side * 1j]
    drops = [np.hypot(x - across, y - down) for across, down in [(0.3, 0.35), (0.65, 0.4), (0.5, 0.7)]]
    surface = np.float32(sum(np.cos(150 * distance) * np.exp(-300 * distance**2) for distance in drops))
    return [surface, surface.copy()]


def galaxies(stars: int) -> list[np.ndarray]:
    """Two spinning discs, on their way past each other."""
    generator, side = np.random.default_rng(0), np.resize([-1, 1], stars)
    outward = np.exp(2j * np.pi * generator.random(stars)) * np.sqrt(generator.random(stars))
    places, speeds = 0.5 * outward + side * (1 + 0.4j), 0.9j * outward - side * 0.25
    return [np.float32([z.real, z.imag, generator.normal(0, 0.02, stars)]) for z in (places, speeds)]


def best_time(step: Callable[..., None], state: Sequence[Any], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):  # the first call compiles
        start = time.perf_counter()
        step(*state)
        on_host(state[0][0, :1])  # which waits for a GPU
        times.append(time.perf_counter() - start)
    return min(times[1:])


def draw(path: Path, surface: np.ndarray, places: np.ndarray) -> None:
    from matplotlib.figure import Figure

    figure, height = Figure((10, 5), facecolor="black", layout="constrained"), np.abs(surface).max()
    water, sky = figure.subplots(1, 2, subplot_kw={"frame_on": False, "xticks": [], "yticks": []})
    water.imshow(surface, "Blues", vmin=-height, vmax=height)
    sky.scatter(*places[:2], 1, np.resize(["gold", "skyblue"], places.shape[1]), linewidths=0)
    sky.set(xlim=(-2, 2), ylim=(-2, 2), aspect=1)
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("picture", nargs="?", type=Path, default="simulation.png", help="(default: %(default)s)")
    add(
        "--device", default="cpu", help="cpu for NumPy, sycl for dpnp or cuda for CuPy (default: %(default)s)"
    )
    add("--side", type=int, default=1000, help="of the pond (default: %(default)s)")
    add("--stars", type=int, default=2000, help="(default: %(default)s)")
    add("--repeats", type=int, default=3, help="report the best of this many calls (default: %(default)s)")
    options = parser.parse_args()
    move, ends = mover(options.device), []

    library = type(move(np.zeros(1))).__module__.partition(".")[0]
    print(f"{'function':<8} {library:>12} {'numgemm':>12} {'speed-up':>9} {'difference':>11}")
    for step, start, calls in [
        (ripple, pond(options.side), options.side // 25),
        (orbit, galaxies(options.stars), 90),
    ]:
        fused, (theirs, ours) = ng.fuse(step), ([move(x.copy()) for x in start] for _ in range(2))
        plain, quick = best_time(step, theirs, options.repeats), best_time(fused, ours, options.repeats)
        error = max(
            np.abs(x - y).max() / np.abs(x).max()
            for x, y in zip(map(on_host, theirs), map(on_host, ours), strict=True)
        )
        times = f"{plain * 1e3:>9.2f} ms {quick * 1e3:>9.2f} ms {plain / quick:>8.1f}x"
        print(f"{step.__name__:<8} {times} {error:>11.1e}", flush=True)
        if not error <= AGREEMENT:
            sys.exit(f"{step.__name__} differs from {library}'s by more than {AGREEMENT}")
        for _ in range(calls):
            fused(*ours)
        ends.append(on_host(ours[0]))
    draw(options.picture, *ends)
    print(f"\nSaved {options.picture}.")


if __name__ == "__main__":
    main()
