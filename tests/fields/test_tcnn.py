"""The mirror of tiny-cuda-nn."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

import splatkit.tcnn as tcnn
from splatkit import InputError

HASH = {
    "otype": "HashGrid",
    "n_levels": 6,
    "n_features_per_level": 2,
    "log2_hashmap_size": 10,
    "base_resolution": 4,
    "per_level_scale": 1.5,
}
MLP = {
    "otype": "FullyFusedMLP",
    "activation": "ReLU",
    "output_activation": "None",
    "n_neurons": 32,
    "n_hidden_layers": 2,
}
ENCODINGS = {
    "hash": HASH,
    "dense": HASH | {"otype": "DenseGrid", "interpolation": "Smoothstep"},
    "tiled": HASH | {"otype": "TiledGrid"},
    "identity": {"otype": "Identity", "scale": 2, "offset": -1},
    "frequency": {"otype": "Frequency", "n_frequencies": 3},
    "triangle": {"otype": "TriangleWave", "n_frequencies": 4},
    "blob": {"otype": "OneBlob", "n_bins": 8},
    "harmonics": {"otype": "SphericalHarmonics", "degree": 3},
    "composite": {
        "otype": "Composite",
        "nested": [{"otype": "Identity", "n_dims_to_encode": 1}, HASH],
    },
}


def points(count=64, dimensions=3):
    return torch.rand(count, dimensions, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("name", ENCODINGS)
def test_the_same_params_give_what_tinycudann_gives(name):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU and tinycudann")
    theirs = pytest.importorskip("tinycudann").NetworkWithInputEncoding(3, 4, ENCODINGS[name], MLP)
    ours = tcnn.NetworkWithInputEncoding(3, 4, ENCODINGS[name], MLP)
    theirs.params.data.uniform_(-0.3, 0.3)
    ours.load_state_dict(theirs.state_dict())
    results = []
    for module in (ours, theirs):
        y = module(x := points(512).cuda().requires_grad_()).float()
        results.append([y, *torch.autograd.grad(y.square().sum(), (x, module.params))])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 0.05 * expected.norm()


def test_params_have_tiny_cuda_nns_count_and_order():
    nerfacc = HASH | {"n_levels": 16, "log2_hashmap_size": 19, "base_resolution": 16}
    nerfacc["per_level_scale"] = math.exp(math.log(4096 / 16) / 15)
    assert tcnn.Encoding(3, nerfacc).params.numel() == 12_599_920

    network, x = tcnn.Network(3, 2, MLP).cpu(), points()
    first, second, last = network.params.split([32 * 16, 32 * 32, 16 * 32])
    hidden = (torch.cat([x, torch.ones(64, 13)], 1) @ first.view(32, 16).T).relu()
    expected = (hidden @ second.view(32, 32).T).relu() @ last.view(16, 32).T
    torch.testing.assert_close(network(x), expected[:, :2])


@pytest.mark.parametrize(
    ("config", "x", "expected"),
    [
        ({"otype": "Frequency", "n_frequencies": 2}, [0.25], [0.5**0.5, 0.5**0.5, 1, 0]),
        ({"otype": "TriangleWave", "n_frequencies": 2}, [0.25], [0.5, -1]),
        ({"otype": "OneBlob", "n_bins": 4}, [0.0], [0.5, 0, 0, 0.5]),
        ({"otype": "SphericalHarmonics", "degree": 2}, [0.5, 0.5, 1], [0.2821, 0, 0.4886, 0]),
    ],
)
def test_encodings_without_parameters(config, x, expected):
    assert tcnn.Encoding(len(x), config)(torch.tensor([x]))[0].tolist() == pytest.approx(
        expected, abs=1e-4
    )


def rows_read(config, vertex, scales):
    """The row that each level reads at a vertex of its own, and the number of rows in all."""
    encoding = tcnn.Encoding(len(vertex), config | {"n_features_per_level": 1})
    encoding.params.data.copy_(torch.arange(len(encoding.params)))
    found = encoding((torch.tensor([vertex]) - 0.5) / torch.tensor(scales)[:, None])
    return found.diagonal().round().tolist(), len(encoding.params)


def test_a_fourth_dimension_has_its_own_stride_and_prime():
    config = {"otype": "HashGrid", "n_levels": 2, "base_resolution": 5, "log2_hashmap_size": 10}
    dense = 1 + 2 * 5 + 3 * 25 + 4 * 125
    hashed = (1 ^ 2 * 2654435761 ^ 3 * 805459861 ^ 4 * 3674653429) % 1024
    assert rows_read(config, [1, 2, 3, 4], [4, 9]) == ([dense, 632 + hashed], 632 + 1024)
    with pytest.raises(InputError, match="2, 3 or 4 dimensions"):
        tcnn.Encoding(5, config)


@pytest.mark.parametrize("named", [{"otype": "TiledGrid"}, {"otype": "Grid", "type": "Tiled"}])
def test_a_tiled_grid_wraps_round_the_base_resolutions_rows(named):
    config = named | {"n_levels": 3, "base_resolution": 3, "per_level_scale": 32}
    # 3072³ vertices are too many for 32 bits, and tiny-cuda-nn then reads the first row.
    expected = [1 + 2 * 3 + 9, 27 + (1 + 2 * 96 + 96**2) % 27, 54]
    assert rows_read(config, [1, 2, 1], [2, 95, 3071]) == (expected, 81)


def test_a_wide_network_of_sines_has_tiny_cuda_nns_layout_and_initial_sizes():
    config = {"otype": "CutlassMLP", "activation": "Sine", "n_neurons": 256, "n_hidden_layers": 2}
    network, x = tcnn.Network(3, 2, config).cpu(), points()
    first, second, last = matrices = network.params.split([256 * 16, 256 * 256, 16 * 256])
    reaches = [matrix.abs().max().item() for matrix in matrices]
    assert reaches == pytest.approx([30 / 16, (6 / 256) ** 0.5, (6 / 256) ** 0.5], rel=0.01)
    hidden = (torch.cat([x, torch.ones(64, 13)], 1) @ first.view(256, 16).T).sin()
    expected = (hidden @ second.view(256, 256).T).sin() @ last.view(16, 256).T
    torch.testing.assert_close(network(x), expected[:, :2], atol=1e-5, rtol=0)


def test_an_eikonal_loss_gives_unit_slopes_round_a_sphere():
    encoding = HASH | {"n_levels": 2, "interpolation": "Smoothstep"}
    composite = {
        "otype": "Composite",
        "nested": [{"otype": "Identity", "n_dims_to_encode": 3}, encoding],
    }
    module = tcnn.NetworkWithInputEncoding(6, 1, composite, MLP | {"activation": "Softplus"}).cpu()
    optimizer, x = torch.optim.Adam(module.parameters(), 0.01), points(512).requires_grad_()
    normals = torch.nn.functional.normalize(x.detach() - 0.5)
    surface = (0.5 + 0.3 * normals).requires_grad_()

    def distances_and_slopes(at):
        distances = module(at.repeat(1, 2))[:, 0]
        return distances, torch.autograd.grad(distances.sum(), at, create_graph=True)[0]

    for _ in range(150):
        optimizer.zero_grad()
        (zeros, outward), (_, slopes) = map(distances_and_slopes, (surface, x))
        loss = 10 * zeros.square() + (outward - normals).square().sum(1)
        (loss + (slopes.norm(dim=1) - 1).square()).mean().backward()
        optimizer.step()
    assert (slopes.norm(dim=1) - 1).abs().mean() < 0.1
    assert zeros.abs().mean() < 0.02


@pytest.mark.parametrize(
    ("encoding", "network"),
    [
        (HASH, MLP),
        (HASH | {"log2_hashmap_size": 5, "n_probes": 4}, MLP),
        (ENCODINGS["composite"], MLP),
        (ENCODINGS["tiled"], MLP | {"n_neurons": 256, "n_hidden_layers": 1, "activation": "Sine"}),
    ],
)
def test_a_module_learns_and_survives_pickling(encoding, network):
    module, x = tcnn.NetworkWithInputEncoding(3, 1, encoding, network).cpu(), points(256)
    wanted, optimizer = (
        (9 * x).sin().prod(1, keepdim=True),
        torch.optim.Adam(module.parameters(), 0.01),
    )
    for _ in range(60):
        optimizer.zero_grad()
        (loss := (module(x) - wanted).square().mean()).backward()
        optimizer.step()
    assert loss < 0.05 * wanted.var()
    with torch.no_grad():
        fused = pickle.loads(pickle.dumps(copy.deepcopy(module)))(x)
    torch.testing.assert_close(fused, module(x))


@pytest.mark.parametrize(
    ("encoding", "network", "named"),
    [
        ({"otype": "Permuto"}, {}, "otype: is Permuto"),
        ({"type": "Sparse"}, {}, "type: is Sparse"),
        ({"type": "Tiled", "n_probes": 4}, {}, "probes: are 4"),
        ({"interpolation": "Nearest"}, {}, "interpolation: is Nearest"),
        ({"stochastic_interpolation": True}, {}, "stochastic_interpolation"),
        ({"fixed_point_pos": True}, {}, "fixed_point_pos: is True"),
        ({"n_level": 3}, {}, "n_level: is 3"),
        ({"n_levels": "many"}, {}, "n_levels: is many"),
        ({"per_level_scale": 100}, {}, "too large"),
        ({}, {"activation": "GELU"}, "activation: is GELU"),
        ({}, {"n_neurons": 512}, "n_neurons: is 512"),
        ({}, {"n_hidden_layers": 0}, "n_hidden_layers: is 0"),
        ({}, {"otype": "CutlassResNet"}, "otype: is CutlassResNet"),
    ],
)
def test_what_we_lack_is_refused_by_name(encoding, network, named):
    with pytest.raises(InputError, match=named):
        tcnn.NetworkWithInputEncoding(3, 1, HASH | encoding, MLP | network)


def test_sizes_may_come_from_numpy_and_torch_may_have_another_default_device():
    with torch.device("meta"):
        module = tcnn.Network(np.int64(3), np.int64(2), MLP, np.int64(1))
    assert module(points()).shape == (64, 2)
    for sizes, named in (((3, 2.0), "n_output_dims"), ((200, 2), "200 inputs")):
        with pytest.raises(InputError, match=named):
            tcnn.Network(*sizes, MLP)


def test_the_options_of_its_own_config_hash_are_taken():
    encoding = HASH | {"n_levels": 16, "log2_hashmap_size": 15, "base_resolution": 16}
    spelled_out = tcnn.NetworkWithInputEncoding(2, 3, encoding | {"fixed_point_pos": False}, MLP)
    assert torch.equal(
        spelled_out.params, tcnn.NetworkWithInputEncoding(2, 3, encoding, MLP).params
    )


@pytest.mark.parametrize(
    ("options", "resolutions"),
    [
        ({"otype": "DenseGrid", "n_levels": 3}, [16, 64, 256]),
        ({"otype": "Grid", "type": "Dense", "n_features": 6, "base_resolution": 4}, [4, 32, 256]),
        ({"otype": "DenseGrid", "n_levels": 1}, [16]),
        ({"otype": "DenseGrid", "n_levels": 3, "per_level_scale": 2}, [16, 32, 64]),
        ({"otype": "HashGrid", "n_levels": 3}, [16, 32, 64]),
    ],
)
def test_a_dense_grid_grows_to_256_and_a_hash_grid_doubles(options, resolutions):
    assert tcnn.Encoding(2, options).params.numel() == sum(2 * side**2 for side in resolutions)


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_may_have_comments(tmp_path, codec):
    text = '{ // a grid\r\n "encoding": {"otype": "a//b,}", /* none */ "n_levels": 4, },\r\n}'
    (path := tmp_path / "config.json").write_bytes(text.encode(codec))
    assert tcnn.load_config(path) == {"encoding": {"otype": "a//b,}", "n_levels": 4}}
    path.write_text('{"encoding": ')
    with pytest.raises(InputError, match="is not valid JSON"):
        tcnn.load_config(path)
