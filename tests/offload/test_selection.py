from types import SimpleNamespace

from splatkit.raster.checks import sample_model
from splatkit.training.paged.selection import Selection


class Paged(SimpleNamespace):
    def __len__(self):
        return sum(map(len, self.blocks))

    def parts(self, box):
        return iter(self.blocks)


def test_keeping_half_takes_as_much_from_a_coarse_part_as_from_a_fine_one():
    coarse, fine = sample_model(1000), sample_model(1000, seed=1)
    fine.means.div_(100)
    fine.log_scales.sub_(4.6)
    selection = Selection(Paged(blocks=[coarse, coarse[:0], fine], empty=coarse[:0]), None)
    selection.keep(1000)
    first, none, second = selection.parts()
    assert len(first) + len(second) == 1000 and not len(none)
    assert 450 < len(second) < 550
    assert second.opacities.mean() > fine.opacities.mean() + 0.2
