"""The kernels against plain torch, against the roofline, and fused against unfused."""

from functools import partial

import torch

from benchmarks.fields.clock import best_seconds
from splatkit.fields import reference
from splatkit.fields.field import FieldSpec
from splatkit.fields.settings import GridSettings
from splatkit.fields.specs import NetworkSpec, padded


def kernels(bench):
    """Random points, through each encoding and two hidden layers of 64."""
    device, count = bench.device, bench.size(2**8, 2**14, 2**18)
    points = torch.rand(count, 3, device=device)
    flops, bandwidth = _roofline(bench)
    results = {"peak_flops": flops, "peak_bytes_per_second": bandwidth}
    for kind in ("hash", "probes", "dense", "coarse"):
        grid = GridSettings(kind).sized(3, 512, bench.size(10, 16, 19)).spec(3)
        spec = FieldSpec(grid, NetworkSpec(grid.columns, 16))
        tensors = spec.initial_tensors("", torch.Generator(device))
        for name in tensors.keys() & {".table", ".weights", ".shares"}:
            tensors[name].requires_grad_().grad = torch.zeros_like(tensors[name])
        field = spec.in_training("", tensors)
        ours, twin = partial(field, points), partial(_twin, field, points)
        works = [*map(_inference, (ours, twin)), *map(_training, (ours, twin))]
        inference, twin_inference, training, twin_training = best_seconds(device, *works)
        # A backward pass is two products for each, and reads and writes the rows again.
        least = count * max(2 * spec.network.weights / flops, 8 * 4 * grid.columns / bandwidth)
        results[kind] = {
            "inference_ns": 1e9 * inference / count,
            "training_ns": 1e9 * training / count,
            "inference_speedup": twin_inference / inference,
            "training_speedup": twin_training / training,
            "inference_roofline": least / inference,
            "training_roofline": 3 * least / training,
        }
    return results | {"network": _network_alone(bench, field.network, count, flops)}


def fusion(bench):
    """Each application's inference, on the model that its own figure left in --work."""
    import splatkit
    from splatkit.fitting.pictures import lit_volume, traced_surface

    def load(name):
        return splatkit.load(bench.work / name, bench.device)

    def both(draw, field):
        return partial(draw, field), partial(draw, field.unfused)

    lego, image, volume = load("lego"), load("gigapixel"), load("volume")
    camera = lego.viewpoints[0]
    rays, gains = lego.space.rays(
        camera, torch.arange(camera.width * camera.height, device=bench.device)
    )
    sampling, _ = lego.sampler.sampling(rays, torch.full_like(gains, 0.5))
    side = torch.arange(bench.size(32, 512, 2048), device=bench.device) / image.domain.side
    pixels = torch.cartesian_prod(side, side).flip(1)
    works = {
        "nerf": (
            partial(lego.march, sampling),
            lambda: lego.integrate(rays, lego.samples(sampling)),
        ),
        "image": both(lambda field: field(pixels), image.field),
        "sdf": both(lambda field: traced_surface(field, bench.device), load("sdf").field),
        "volume": both(partial(lit_volume, volume), volume.field),
    }
    with torch.no_grad():
        timed = {name: best_seconds(bench.device, *pair, rounds=2) for name, pair in works.items()}
    return {name: {"fused_ms": 1e3 * a, "unfused_ms": 1e3 * b} for name, (a, b) in timed.items()}


def _twin(field, points):
    grid, network = field.grid, field.network
    shares = grid.shares if torch.is_grad_enabled() else None
    encoded = reference.encode(grid.spec, grid.table, points, grid.offsets, shares)
    return reference.run_network(network.spec, network.weights, encoded)


def _inference(forward):
    return torch.no_grad()(forward)


def _training(forward):
    def work():
        outputs = forward()
        outputs.backward(outputs.detach())

    return work


def _network_alone(bench, network, count, flops):
    """On a GPU, torch gets halves, and both sides replay as CUDA graphs."""
    dtype = torch.float16 if bench.on_gpu else torch.float32
    inputs = torch.randn(count, padded(network.spec.inputs), device=bench.device).requires_grad_()
    weights, cast = (x.detach().to(dtype).requires_grad_() for x in (network.weights, inputs))
    sides = partial(network, inputs), partial(reference.run_network, network.spec, weights, cast)
    works = [*map(_inference, sides), *map(_training, sides)]
    ours, theirs, ours_training, theirs_training = best_seconds(
        bench.device, *(map(_graphed, works) if bench.on_gpu else works)
    )
    return {
        "inference_speedup": theirs / ours,
        "training_speedup": theirs_training / ours_training,
        "inference_roofline": 2 * count * network.spec.weights / flops / ours,
        "training_roofline": 6 * count * network.spec.weights / flops / ours_training,
    }


def _graphed(work):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay


def _roofline(bench):
    """Operations a second in a large matrix product, and bytes a second in a large copy."""
    device, side = bench.device, bench.size(64, 1024, 8192)
    dtype = torch.float16 if bench.on_gpu else torch.float32
    matrix, block = (
        torch.randn(side, side, dtype=dtype, device=device),
        torch.ones(bench.size(2**16, 2**26, 2**26), device=device),
    )
    other = torch.zeros_like(block)
    numbers = matrix if device.type == "cuda" else matrix.numpy()
    # Torch's own BLAS may hold back on another maker's processor, so the better of two counts.
    *products, copy = best_seconds(
        device, lambda: matrix @ matrix, lambda: numbers @ numbers, lambda: other.copy_(block)
    )
    return 2 * side**3 / min(products), 2 * block.nbytes / copy
