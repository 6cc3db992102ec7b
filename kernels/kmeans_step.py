"""One step of Lloyd's k-means: assign each point to its nearest centroid, then move each centroid to its points' mean.

Distances are sums of squared differences. `|p|^2 - 2 p.c + |c|^2` would run on the tensor cores, but cancels when
the data lie far from the origin.
"""

import torch
import triton
import triton.language as tl

import verify

from .tiles import load_tile

POINTS, CENTROIDS, FEATURES = 32, 8, 8


@triton.jit
def _assign_kernel(
    points_ptr, centroids_ptr, labels_ptr, sums_ptr, counts_ptr, n, k, d, point_strides, centroid_strides,
    POINTS: tl.constexpr, CENTROIDS: tl.constexpr, FEATURES: tl.constexpr,
):  # fmt: skip
    """Labels a block of points, and adds each to the sum and the count of its cluster."""
    rows = tl.program_id(0).to(tl.int64) * POINTS + tl.arange(0, POINTS)
    nearest = tl.full((POINTS,), float("inf"), tl.float32)
    labels = tl.zeros((POINTS,), tl.int64)
    for first in range(0, k, CENTROIDS):
        clusters = first + tl.arange(0, CENTROIDS)
        distances = tl.zeros((POINTS, CENTROIDS), tl.float32)
        for start in range(0, d, FEATURES):
            cols = start + tl.arange(0, FEATURES)
            points = load_tile(points_ptr, rows, cols, n, d, point_strides).to(tl.float32)
            centroids = load_tile(centroids_ptr, clusters, cols, k, d, centroid_strides).to(tl.float32)
            gaps = points[:, None, :] - centroids[None, :, :]
            distances += tl.sum(gaps * gaps, axis=2)
        distances = tl.where(clusters[None, :] < k, distances, float("inf"))
        distance, place = tl.min(distances, axis=1, return_indices=True)
        labels = tl.where(distance < nearest, first + place, labels)
        nearest = tl.minimum(nearest, distance)
    tl.store(labels_ptr + rows, labels, mask=rows < n)
    tl.atomic_add(counts_ptr + labels, 1, mask=rows < n, sem="relaxed")
    for start in range(0, d, FEATURES):
        cols = start + tl.arange(0, FEATURES)
        points = load_tile(points_ptr, rows, cols, n, d, point_strides).to(tl.float32)
        mask = (rows[:, None] < n) & (cols[None, :] < d)
        tl.atomic_add(sums_ptr + labels[:, None] * d + cols[None, :], points, mask=mask, sem="relaxed")


@triton.jit
def _update_kernel(sums_ptr, counts_ptr, centroids_ptr, out_ptr, k, d, centroid_strides, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    cluster, col = at // d, at % d
    mask = cluster < k
    count = tl.load(counts_ptr + cluster, mask=mask)
    mean = tl.load(sums_ptr + at, mask=mask) / count
    old = tl.load(centroids_ptr + cluster * centroid_strides[0] + col * centroid_strides[1], mask=mask)
    tl.store(out_ptr + at, tl.where(count > 0, mean, old), mask=mask)


def reference(points: torch.Tensor, centroids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    labels = (points.float()[:, None] - centroids.float()).square().sum(-1).argmin(-1)
    sums = torch.zeros(centroids.shape).index_add(0, labels, points.float())
    counts = torch.zeros(len(centroids), dtype=torch.int64).index_add(0, labels, torch.ones_like(labels))[:, None]
    return labels, torch.where(counts > 0, sums / counts, centroids.float()).to(centroids.dtype)


@verify.kernel(
    reference=reference,
    signature="n d, k d -> n, k d",
    dims={"k": verify.Dim(min=1)},
    operands={"points": verify.Operand(finite=True), "centroids": verify.Operand(finite=True)},
)
def kmeans_step(points: torch.Tensor, centroids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each point's label, and the new centroids. One that no point chose stays where it is."""
    (n, d), k = points.shape, len(centroids)
    if k == 0 or centroids.shape != (k, d):
        raise ValueError(f"points of {d} features need centroids of [k >= 1, {d}], not {list(centroids.shape)}")
    labels, out = points.new_empty(n, dtype=torch.int64), centroids.new_empty(k, d)
    sums, counts = points.new_zeros(k, d, dtype=torch.float32), points.new_zeros(k, dtype=torch.int64)
    _assign_kernel[(triton.cdiv(n, POINTS),)](
        points, centroids, labels, sums, counts, n, k, d, points.stride(), centroids.stride(),
        POINTS, CENTROIDS, FEATURES,
    )  # fmt: skip
    _update_kernel[(triton.cdiv(k * d, 256),)](sums, counts, centroids, out, k, d, centroids.stride(), 256)
    return labels, out
