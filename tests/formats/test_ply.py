import numpy as np
import pytest
import torch

from splatkit.core.errors import InputError
from splatkit.core.harmonics import sh0_to_rgb
from splatkit.core.ply_file import BLOCK_ROWS, open_ply
from splatkit.formats import is_model, read_model, write_model
from tests.formats.models import assert_identical, random_model


def properties_of(model):
    """The original layout, spelled out without the writer."""
    rest = model.sh_rest.shape[1]
    properties = dict(zip("xyz", model.means.T, strict=True))
    properties |= {f"n{axis}": torch.zeros(len(model)) for axis in "xyz"}
    properties |= {f"f_dc_{c}": model.sh0[:, c] for c in range(3)}
    for c in range(3):
        properties |= {f"f_rest_{c * rest + k}": model.sh_rest[:, k, c] for k in range(rest)}
    properties["opacity"] = model.opacity_logits
    properties |= {f"scale_{i}": model.log_scales[:, i] for i in range(3)}
    properties |= {f"rot_{i}": model.quaternions[:, i] for i in range(4)}
    return {name: values.numpy() for name, values in properties.items()}


def ply_bytes(properties, encoding="binary_little_endian", comments=(), newline="\n"):
    types = {"f4": "float", "f8": "double", "u1": "uchar"}
    rows = np.rec.fromarrays(list(properties.values()), names=list(properties))
    lines = ["ply", f"format {encoding} 1.0", *comments, f"element vertex {len(rows)}"]
    lines += [f"property {types[v.dtype.str[1:]]} {name}" for name, v in properties.items()]
    lines.append("end_header")
    if encoding == "ascii":
        lines += [" ".join(map(repr, row)) for row in rows.tolist()]
        return newline.join(lines).encode()
    stored = rows.astype(rows.dtype.newbyteorder(">" if "big" in encoding else "<"))
    return newline.join([*lines, ""]).encode() + stored.tobytes()


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "scène.ply").write_bytes(content)
        return read_model(tmp_path / "scène.ply")

    return load


@pytest.mark.parametrize(("count", "degree"), [(0, 3), (1, 0), (5, 1), (BLOCK_ROWS + 3, 2), (9, 3)])
def test_the_original_layout_is_written_and_read_exactly(tmp_path, count, degree):
    model, path = random_model(count, degree), tmp_path / "model.PLY"
    write_model(random_model(count, degree).requires_grad_(), path)
    assert path.read_bytes() == ply_bytes(properties_of(model))
    assert_identical(read_model(path), model)


def test_mode_offset_background_and_non_finite_values_survive(tmp_path):
    model = random_model(antialiased=True, offset=(5e6 + 0.1, -1e-3, 0.0), background=(1, 0.3, 0))
    model.means[3, 0], model.opacity_logits[4] = torch.nan, torch.inf
    write_model(model, tmp_path / "model.ply")
    assert_identical(read_model(tmp_path / "model.ply"), model)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_sorted_properties_without_normals_and_with_strangers(load, encoding, newline):
    model = random_model(7, antialiased=True)
    properties = {name: v for name, v in sorted(properties_of(model).items()) if name[0] != "n"}
    properties = {"label": np.full(7, ord("\n"), np.uint8)} | properties
    comments = ["comment café end_header", "obj_info x", "comment antialiased 1"]
    assert_identical(load(ply_bytes(properties, encoding, comments, newline)), model)


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(" ", " \t ").replace("\n", " \n\n").encode(),
        lambda text: text.replace(".", ",").encode(),
        lambda text: text.upper().encode(),
    ],
)
def test_text_as_editors_save_it(load, respell):
    model = random_model(4, 1)
    assert_identical(load(respell(ply_bytes(properties_of(model), "ascii").decode())), model)


def test_doubles_far_from_the_origin_keep_their_precision(load):
    model = random_model(20, 0)
    world = model.means.double().numpy() + np.array([512345.0, 5412345.0, 80.0])
    loaded = load(ply_bytes(properties_of(model) | dict(zip("xyz", world.T, strict=True))))
    np.testing.assert_allclose(loaded.means.double().numpy() + loaded.offset, world, 0, 1e-6)


def test_flat_gaussians_linear_opacity_and_byte_colours(load, caplog):
    properties = properties_of(random_model(3, 0))
    for name in ("scale_2", "opacity", "f_dc_0", "f_dc_1", "f_dc_2"):
        del properties[name]
    properties["opacity_linear"] = np.float32([0, 0.25, 1.3])
    properties |= dict.fromkeys(("red", "green", "blue"), np.uint8([0, 51, 255]))
    model = load(ply_bytes(properties))
    assert "2D Gaussians" in caplog.text
    assert (model.scales[:, 2] < 1e-3 * model.scales[:, :2].amin(1)).all()
    assert model.opacity_logits.isfinite().all()
    torch.testing.assert_close(model.opacities, torch.tensor([0, 0.25, 1]))
    torch.testing.assert_close(sh0_to_rgb(model.sh0[:, 1]), torch.tensor([0, 0.2, 1]))


def test_the_mip_splatting_filter_is_applied(load):
    model = random_model(5, 0)
    loaded = load(ply_bytes(properties_of(model) | {"filter_3D": np.full(5, 0.05, np.float32)}))
    scales = (model.scales**2 + 0.05**2).sqrt()
    assert loaded.antialiased
    torch.testing.assert_close(loaded.scales, scales)
    torch.testing.assert_close(loaded.opacities, model.opacities * (model.scales / scales).prod(1))


def test_degree_4_is_cut_with_a_warning(load, caplog):
    rest = {f"f_rest_{i}": np.float32([i]) for i in range(72)}
    model = load(ply_bytes(properties_of(random_model(1, 0)) | rest))
    assert model.sh_rest[0, 14].tolist() == [14, 38, 62]
    assert "above degree 3" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"vertex 40", b"vertex 4000000000", "declares 4,000,000,000 vertex rows"),
        (b"vertex 40", b"vertex -4", "invalid line"),
        (b"float rot_3", b"float rot_2", "invalid line"),
        (b"float x", b"real x", "invalid line"),
        (b"rot_3", b"rot_w", "lacks the splat properties rot_3"),
        (b"f_rest_4", b"f_rest_9", "not a whole set"),
        (b"end_header", b"", "no end_header"),
        (b"\n", b"\r\n", "conversion of line endings"),
    ],
)
def test_faults_are_named(load, old, new, message):
    with pytest.raises(InputError, match=message):
        load(ply_bytes(properties_of(random_model(40, 1))).replace(old, new))


def test_a_bad_text_row_is_named_by_its_line(load):
    content = ply_bytes(properties_of(random_model(2, 0)), "ascii")
    with pytest.raises(InputError, match="line 23 has 18 values, and the header declares 17"):
        load(content + b" 1")
    with pytest.raises(InputError, match="line 22 has 'zero'"):
        load(content.replace(b" 0.0 ", b" zero ", 1))
    assert load(content.replace(b" 0.0 0.0 ", b" -nan(ind) 1.#INF ")).means.isfinite().all()


@pytest.mark.parametrize("encoding", ["ascii", "binary_big_endian"])
def test_a_mesh_is_refused_by_name_but_its_vertices_can_be_read(tmp_path, encoding):
    header = (
        f"ply\nformat {encoding} 1.0\nelement face 2\nproperty list ushort uchar vertex_indices\n"
        "element vertex 2\nproperty uchar x\nproperty list uchar uchar views\nproperty short y\n"
        "end_header\n"
    )
    text = b"3 0 1 0\n1 1\n7 2 9 9 -1\n8 0 258\n"
    binary = bytes([0, 3, 0, 1, 0, 0, 1, 1, 7, 2, 9, 9, 255, 255, 8, 0, 1, 2])
    path = tmp_path / "mesh.ply"
    path.write_bytes(header.encode() + (text if encoding == "ascii" else binary))
    assert open_ply(path).read("vertex").tolist() == [(7, -1), (8, 258)]
    with pytest.raises(InputError, match="is a mesh"):
        read_model(path)


def test_a_point_cloud_is_refused_by_name(tmp_path):
    path = tmp_path / "points"
    path.write_bytes(ply_bytes(dict.fromkeys("xyz", np.float32([1, 2]))))
    assert not is_model(path)
    with pytest.raises(InputError, match="is a point cloud"):
        read_model(path)
