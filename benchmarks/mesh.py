"""How far the mesh of a generated scene lies from its true surfaces.

    splatkit synth object data/object
    splatkit train --scene data/object --out runs/object --eval --steps 3000
    python benchmarks/mesh.py runs/object data/object [FLAGS OF splatkit mesh]

Accuracy is the mean distance from the mesh to the true surfaces, completeness that from the true
surfaces to the mesh, and the Chamfer distance their mean. Nothing is cropped or capped. The
scene's size is the longest side of the box around its true surfaces, without the studio.
Exits with 1 above the limit.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import open3d
from scipy.spatial import KDTree

from splatkit.cli.main import main as splatkit
from splatkit.scenes.synth import sample_surfaces

LIMIT = 0.01


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("scene", type=Path)
    parser.add_argument("--samples", type=int, default=100_000)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        path, started = f"{folder}/mesh.ply", time.process_time()
        if status := splatkit(["mesh", options.model, path, "--scene", str(options.scene), *flags]):
            return status
        print(f"Meshed in {time.process_time() - started:.0f} CPU s.")
        mesh = open3d.io.read_triangle_mesh(path)

    subject = sample_surfaces(options.scene, options.samples)
    size, middle = np.ptp(subject, axis=0).max(), subject.mean(0)
    # The gaps between these samples count against the mesh.
    truth = KDTree(sample_surfaces(options.scene, 10 * options.samples, backdrop=True))
    open3d.utility.random.seed(0)
    accuracy = (
        truth.query(np.asarray(mesh.sample_points_uniformly(options.samples).points))[0] / size
    )
    surface = open3d.t.geometry.RaycastingScene()
    surface.add_triangles(open3d.t.geometry.TriangleMesh.from_legacy(mesh.translate(-middle)))
    completeness = surface.compute_distance((subject - middle).astype(np.float32)).numpy() / size

    print(f"The scene's size is {size:.4g}. Distances are shares of it.")
    for name, distances in ("accuracy", accuracy), ("completeness", completeness):
        print(
            f"{name:13} mean {distances.mean():.3%}, 95% within {np.quantile(distances, 0.95):.3%}"
        )
    chamfer = (accuracy.mean() + completeness.mean()) / 2
    print(f"Chamfer distance {chamfer:.3%} (limit {LIMIT:.0%})")
    return int(chamfer > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
