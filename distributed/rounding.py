"""Why the rotations' gradient differs most between one rank and several. It needs one process:

    python distributed/rounding.py MODEL SCENE

Ranks sum a splat's pixels band by band, which changes the last bits of its conic's gradient. That
is kept along the screen's axes, so for a slanted needle the part across it is a small difference of
large numbers. This changes only those bits, and prints how far the rotations' gradient moves.
"""

import subject
import torch
from torch import Tensor

from splatkit.core.gaussians import Gaussians
from splatkit.methods.context import Clock, Sample
from splatkit.methods.splats.method import SplatMethod
from splatkit.raster.loss import weighted_loss
from splatkit.raster.render import render_view

CONIC = slice(2, 5)
NEEDLE = 10  # Length over width, on the screen.


def rotation_gradients(method: SplatMethod, sample: Sample) -> tuple[Tensor, list[Tensor], Tensor]:
    """As it is; from two bands and with one bit changed; and each splat's length over its width."""
    model = Gaussians.from_columns(method.initial_table().columns)
    model.quaternions.requires_grad_()
    frame = render_view(model, sample.camera)
    weights, splats = method.loss_weights(Clock(100, 0.3)), frame.splats.rows
    loss = weighted_loss(frame.rgb, sample.photo, weights, torch.zeros(3))

    def back(output: Tensor, to: Tensor, gradient: Tensor | None = None) -> Tensor:
        return torch.autograd.grad(output, to, gradient, retain_graph=True)[0]

    d_image = back(loss, frame.rgb)
    top = d_image.clone()
    top[len(top) // 2 :] = 0
    whole = back(frame.rgb, splats, d_image)
    in_bands = back(frame.rgb, splats, top) + back(frame.rgb, splats, d_image - top)
    nudged, conics = whole.clone(), whole[:, CONIC]
    signs = torch.randn(conics.shape, generator=torch.Generator().manual_seed(0)).sign()
    nudged[:, CONIC] = conics.nextafter(conics * (1 + signs.to(conics)))
    exact, *others = (back(splats, model.quaternions, each) for each in (whole, in_bands, nudged))
    matrices = splats.detach()[:, CONIC].double()[:, [0, 1, 1, 2]].view(-1, 2, 2)
    along, across = torch.linalg.eigvalsh(matrices).unbind(1)
    return exact, others, (across / along.clamp_min(1e-30)).sqrt()


def main() -> None:
    parser = subject.parser(__doc__)
    parser.add_argument("--views", type=int, default=2)
    flags = parser.parse_args()
    method, samples = subject.load(flags, flags.views)
    print("| View | Change | Error | Without needles | The worst splat's share | Its shape |")
    print("|---" * 6 + "|")
    for sample in samples:
        exact, others, shapes = rotation_gradients(method, sample)
        for name, found in zip(("Two bands", "The last bit"), others, strict=True):
            squares = ((found - exact).double() / exact.norm()).square().sum(1)
            worst, total = squares.argmax(), squares.sum()
            errors = f"{total.sqrt():.1e} | {squares[shapes < NEEDLE].sum().sqrt():.1e}"
            splat = f"{squares[worst] / total:.0%} | {shapes[worst]:.0f} to 1"
            print(f"| {sample.index} | {name} | {errors} | {splat} |")


if __name__ == "__main__":
    main()
