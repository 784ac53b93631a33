import pytest
import torch
from torch.overrides import TorchFunctionMode

from splatkit.formats.sog.checks import kmeans_errors
from splatkit.formats.sog.kmeans import kmeans, nearest


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("rows", "width", "groups", "probes"),
    [(1, 1, 1, 1), (7, 45, 3, 5), (1030, 3, 70, 2), (50, 165, 33, 32)],
)
def test_the_kernel_chooses_as_its_twin_does(rows, width, groups, probes, device):
    assert kmeans_errors(device, rows, width, groups, probes) == {"entries": 0, "costs": 0}


@pytest.mark.parametrize("count", [1, 31, 500])
def test_nearest_agrees_with_brute_force_far_from_the_origin(count, device):
    points, centroids = normal(500, 5) + 1000, normal(count, 5, seed=1) + 1000
    expected = torch.cdist(points.double(), centroids.double()).argmin(1)
    assert torch.equal(nearest(points.to(device), centroids.to(device)).cpu(), expected)


def test_among_many_centroids_a_near_one_is_found_and_a_hint_is_never_lost():
    points, centroids = normal(3000, 8), normal(2000, 8, seed=1)
    distances = torch.cdist(points.double(), centroids.double()).square()
    least, best = distances.min(1)
    found = distances.gather(1, nearest(points, centroids)[:, None])
    assert found.mean() < 1.1 * least.mean()
    assert (nearest(points, centroids, probes=1) != best).any()
    assert torch.equal(nearest(points, centroids, best, probes=1), best)


def test_threads_do_not_change_the_clusters(monkeypatch):
    results = []
    for threads in (1, 3):
        monkeypatch.setattr("splatkit.kernels.cpu.kernel_threads", lambda count=threads: count)
        results.append(kmeans(normal(5000, 6), 600, iterations=2))
    assert all(map(torch.equal, *results))


def test_separate_blobs_are_found_and_runs_repeat(device):
    centres = 100 * normal(8, 3)
    points = (centres.repeat(200, 1) + normal(1600, 3, seed=1)).to(device)
    centroids, labels = kmeans(points, 8)
    assert (centroids[labels].cpu() - centres.repeat(200, 1)).abs().max() < 0.3
    assert torch.equal(kmeans(points, 8)[0], centroids)


def test_important_points_are_served_first():
    points, weights = normal(4000, 4), torch.zeros(4000)
    weights[:400] = 1

    def error(centroids, labels):
        return (points - centroids[labels])[:400].square().mean()

    assert error(*kmeans(points, 100, weights)) < 0.7 * error(*kmeans(points, 100))


@pytest.mark.parametrize("weights", [None, torch.zeros(90)])
def test_fewer_distinct_points_than_centroids_are_kept_exactly(weights):
    points = normal(3, 2).repeat(30, 1)
    centroids, labels = kmeans(points, 50, weights)
    assert len(centroids) == 3
    torch.testing.assert_close(centroids[labels], points)


def test_the_distance_matrix_is_never_built():
    sizes = []

    class RecordSizes(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with RecordSizes():
        kmeans(normal(20_000, 3), 1000, iterations=1)
    assert max(sizes) < 20_000 * 1000 / 20
