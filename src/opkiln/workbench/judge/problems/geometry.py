"""Graphs and points. Coordinates and weights are such that float32 compares them exactly."""

from __future__ import annotations

from typing import Any

from opkiln.workbench.judge import sizes
from opkiln.workbench.judge.deferred import Arguments, F, Tensor, torch
from opkiln.workbench.judge.draw import Draw
from opkiln.workbench.judge.problem import Problem

_POINTS = sizes.parse("2 3 5 8 17 32 33 129 256 257 1025 1500")
_OPEN, _WINDING, _WALLED = range(3)
_PLACES, _MARGIN = 200, 0.01


def _maze(d: Draw, rows: int, columns: int, kind: int) -> Arguments:
    grid = d.chance(0.2 * (kind != _WINDING), rows, columns).int()
    if kind == _WINDING:
        grid[1::4, :-1] = grid[3::4, 1:] = 1
    elif kind == _WALLED:
        grid[rows // 2] = 1
    start, end = (0, d.between(0, columns // 4)), (rows - 1, columns - 1)
    grid[0, : columns // 2 + 1] = grid[-1, columns // 2 :] = 0
    return grid, d.out(1), rows, columns, *(start + end if rows % 3 else end + start)


def _steps(grid: Tensor, start_row: int, start_col: int, end_row: int, end_col: int) -> Tensor:
    unseen, front, steps = grid == 0, torch.zeros_like(grid, dtype=torch.bool), 0
    front[start_row, start_col] = True
    while front.any() and not front[end_row, end_col]:
        unseen &= ~front
        wide = F.pad(front, (1, 1, 1, 1))
        front = unseen & (wide[2:, 1:-1] | wide[:-2, 1:-1] | wide[1:-1, 2:] | wide[1:-1, :-2])
        steps += 1
    return torch.tensor(steps if front.any() else -1)


def _graph(d: Draw, n: int) -> Arguments:
    weights = torch.where(d.chance(min(0.5, 3 / n), n, n), d.integers(1, 80, n, n) / 8, torch.inf)
    return weights.fill_diagonal_(0), d.out(n, n), n


def _shortest(dist: Tensor) -> Tensor:
    for k in range(len(dist)):
        dist = torch.minimum(dist, dist[:, k, None] + dist[k])
    return dist


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return sum((a[:, axis, None] - b[:, axis]).square_() for axis in range(a.shape[1]))  # type: ignore[return-value]


def _nearest(points: Tensor) -> Tensor:
    nearest = []
    for first in range(0, len(points), 1024):
        distances = _squared_distances(points[first : first + 1024], points)
        distances.diagonal(first).fill_(torch.inf)
        nearest.append(distances.argmin(1))
    return torch.cat(nearest)


def _flock(d: Draw, n: int) -> Arguments:
    reach = int(3 * n**0.5)  # An agent has about two neighbours, and some lie exactly 5 away.
    agents = torch.cat([d.integers(-reach, reach, n, 2).float(), d.normal(n, 2)], 1)
    return agents, d.out(n, 4), n


def _flown(agents: Tensor, sign: int = -1, places: Tensor | None = None) -> Tensor:
    places, speeds = agents[:, :2] if places is None else places, agents[:, 2:]
    near = torch.cat([_squared_distances(part, places) < 25 for part in places.split(1024)])
    counts = near.fill_diagonal_(False).sum(1, keepdim=True)
    sums = torch.cat([part.to(speeds.dtype) @ speeds for part in near.split(1024)])
    speeds = speeds + 0.05 * (torch.where(counts > 0, sums / counts, speeds) + sign * speeds)
    return torch.cat([agents[:, :2] + speeds, speeds], 1)


def _lloyd(points: Tensor, centroids: Tensor, rounds: int) -> Arguments:
    """Return the labels, the centroids, and the least lead by which any point chose its label."""
    lead = torch.tensor(torch.inf)
    for _ in range(rounds):
        distances = F.pad(_squared_distances(points, centroids).sqrt(), (0, 1), value=torch.inf)
        best, labels = distances.topk(2, largest=False)
        lead = torch.minimum(lead, best.diff().min())
        members = F.one_hot(labels[:, 0], len(centroids)).to(points.dtype).T
        counts = members.sum(1, keepdim=True)
        centroids = torch.where(counts > 0, members @ points / counts, centroids)
    return labels[:, 0], centroids, lead


def _clusters(d: Draw, n: int, k: int, rounds: int) -> Arguments:
    """Draw points from a few places, again and again until none comes near a tie."""
    while True:
        places = d.integers(0, 1000, _PLACES, 2).float()
        points, centroids = places[d.integers(0, _PLACES - 1, n).long()], d.uniform(0, 1000, k, 2)
        if _lloyd(points.double(), centroids.double(), rounds)[2] > _MARGIN:
            labels = d.out(n, dtype=torch.int32)
            return *points.T, labels, *centroids.T, d.out(k), d.out(k), n, k, rounds


def _k_means(data_x: Tensor, data_y: Tensor, max_iterations: int, **named: Any) -> Arguments:
    initial = torch.stack([named["initial_centroid_x"], named["initial_centroid_y"]], 1)
    labels, centroids, _ = _lloyd(torch.stack([data_x, data_y], 1), initial, max_iterations)
    return labels, *centroids.T


PROBLEMS = (
    Problem(
        name="bfs-shortest-path",
        declaration="const int* grid, int* result, int rows, int cols, int start_row, "
        "int start_col, int end_row, int end_col",
        outputs="result",
        statement="A cell of the grid is 0 if it is free and 1 if not. Write to result[0] the "
        "fewest steps up, down, left or right from the start to the end, both of which are free, "
        "or -1 if there is no way.",
        make=_maze,
        sizes=sizes.parse(
            "1x1x0 1x2x0 2x3x0 3x3x2 5x4x1 8x9x0 17x15x0 9x33x1 16x16x2 33x31x0 3x260x0 70x66x0"
        ),
        timed=[(500, 500, _OPEN)],
        dtype_name="int32",
        flat=True,
        reference=_steps,
        reads_all=False,
    ),
    Problem(
        name="all-pairs-shortest-paths",
        declaration="const float* dist, float* output, int N",
        statement="dist[i, j] is the length of the edge from i to j, or infinity if there is none, "
        "and the diagonal is 0. Write the length of the shortest path for each pair, or infinity.",
        make=_graph,
        sizes=sizes.SIDES[:-2],
        timed=[(2048,)],
        data=("normal",),
        flat=True,
        reference=_shortest,
        terms=lambda: (0.0, 1),
        tolerance=1e-2,
        work=lambda N: N**3,
    ),
    Problem(
        name="nearest-neighbor",
        declaration="const float* points, int* indices, int N",
        outputs="indices",
        statement="points holds x, y and z for each of N points, and N is at least 2. Write for "
        "each the index of the nearest other point. The lowest index wins a tie.",
        make=lambda d, n: (d.integers(-1000, 1000, n, 3).float(), d.out(n, dtype=torch.int32), n),
        sizes=_POINTS,
        timed=[(10_000,)],
        data=("normal",),
        flat=True,
        reference=_nearest,
        work=lambda N: 3 * N * N // 2,
    ),
    Problem(
        name="multi-agent-simulation",
        aliases="multi-agent-sim",
        declaration="const float* agents, float* agents_next, int N",
        outputs="agents_next",
        statement="Each of N agents is x, y, vx and vy. Its neighbours are the others that are "
        "less than 5 away. Move its velocity 5% of the way to their mean velocity, if it has any, "
        "and then add the new velocity to its position. Write the agents in the same layout.",
        make=_flock,
        sizes=[(1,), *_POINTS],
        timed=[(10_000,)],
        data=("normal",),
        flat=True,
        reference=_flown,
        terms=lambda agents: (_flown(agents.abs(), 1, agents[:, :2]), 16),
        work=lambda N: N * N,
    ),
    Problem(
        name="k-means-clustering",
        aliases="kmeans-clustering",
        declaration="const float* data_x, const float* data_y, int* labels, "
        "float* initial_centroid_x, float* initial_centroid_y, float* final_centroid_x, "
        "float* final_centroid_y, int sample_size, int k, int max_iterations",
        outputs="labels final_centroid_x final_centroid_y",
        statement="Start from the k initial centroids, which are only read. Exactly max_iterations "
        "times, label each point with its nearest centroid, and then move each centroid that has "
        "points to their mean. Write the last labels and the centroids after the last move.",
        make=_clusters,
        sizes=sizes.parse("1x1x1 2x1x1 5x2x1 9x3x2 33x4x3 64x40x2 257x5x10 1025x33x3 4099x7x4"),
        timed=[(10_000, 5, 30)],
        data=("normal",),
        reference=_k_means,
        terms=lambda final_centroid_x, final_centroid_y, sample_size: [
            (x, sample_size) for x in (final_centroid_x, final_centroid_y)
        ],
        tolerance=1e-4,
    ),
)
