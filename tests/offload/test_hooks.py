"""Each hook of docs/reference/hooks.md is honoured in every placement, or refused by name."""

import json

import pytest
import torch

import splatkit
from splatkit.extend import SplatMethod, blend, project
from splatkit.placements.paged.slots import BLANK_LOGIT
from tests.distributed.threads import ranks_as_threads  # noqa: F401
from tests.scene_fixtures import metrics_of

pytestmark = pytest.mark.usefixtures("ranks_as_threads")
PLACEMENTS = {
    "ranks": {"ranks": 2},
    "offload": {"working_set": "20MB"},
    "split": {"working_set": "1500kB"},
    "pooled": {"ranks": 2, "working_set": "20MB"},
    "pooled split": {"ranks": 2, "working_set": "750kB"},
}


def train(scene, folder, method, ranks=1, working_set=None, steps=1):
    paging = {"block_rows": 64, "working_set": working_set, "order": "shuffled"}
    paged = {"offload": folder / "store", "paging": paging} if working_set else {}
    splats = {"growth": {"interval": 5}, "sh_degree": 0, "penalize_unseen": False}
    settings = {"steps": steps, "ranks": ranks, "device": "cpu", "splats": splats, **paged}
    return splatkit.train(scene, out=folder, method=method, **settings)


class Tinted(SplatMethod):
    """Learns one tensor before blending and one after it, and tells their gradients."""

    name = "tinted"

    def initial_table(self):
        table = super().initial_table()
        table.shared |= {"before": torch.ones(3), "after": torch.ones(3), "rounds": torch.zeros(1)}
        return table

    def rates(self, clock):
        return super().rates(clock) | {"before": 0.01, "after": 0.01}

    def supplement(self, table, sample, clock, weight):
        rows = splatkit.Gaussians.from_columns(table.columns)
        assert rows.opacity_logits.min() > BLANK_LOGIT / 2, "a blank row of a block"
        splats = project(rows, sample.camera, sh_degree=0)
        splats.features = splats.features * table["before"]
        picture = blend(splats).image * table["after"]
        (weight * (picture - sample.photo.rgb / 510).square().mean()).backward()

    def survey(self, table, clock):
        assert table["rounds"] < clock.step
        return super().survey(table, clock)

    def refine(self, table, clock, census):
        assert len(table) + table.rows_elsewhere == census.rows
        table["rounds"].fill_(clock.step // 5)
        super().refine(table, clock, census)

    def attachments(self, table):
        names = "before", "after"
        return {"moments.json": {n: table.state_of(n, "first").tolist() for n in names}}


@pytest.fixture(scope="module")
def in_memory(tiny_scene, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tinted")
    return train(tiny_scene, folder, Tinted, steps=26), moments_of(folder)


def moments_of(run):
    return torch.tensor(list(json.loads((run / "moments.json").read_text()).values()))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_supplement_learns_what_it_does_in_memory(tiny_scene, tmp_path, in_memory, placement):
    model = train(tiny_scene, tmp_path, Tinted, steps=26, **PLACEMENTS[placement])
    expected, moments = in_memory
    assert expected.shared["after"].max() < 0.9 and expected.shared["rounds"] >= 1
    torch.testing.assert_close(model.shared, expected.shared, atol=2e-3, rtol=0)
    torch.testing.assert_close(moments_of(tmp_path), moments, atol=0, rtol=0.05)
    if placement != "ranks":
        paged = metrics_of(tmp_path).get("ranks", [metrics_of(tmp_path)])[0]["offload"]
        assert bool(paged["split_views"]) == ("split" in placement)
        torch.testing.assert_close(splatkit.load(tmp_path / "store").shared, model.shared)


def overriding(hook, body=None):
    def own(self, *arguments):
        return (body or getattr(SplatMethod, hook))(self, *arguments)

    return type("Own", (SplatMethod,), {"name": "own", hook: own})


@pytest.mark.parametrize(
    ("hook", "body"),
    [
        *((hook, None) for hook in ("render", "loss", "after_update", "model")),
        ("supplement", lambda self, table, *_: table.row_state("visits").add_(1)),
        ("supplement", lambda self, table, *_: table["sh0"].mul_(0.5)),
        ("refine", lambda self, table, *_: table.row_state("rounds").add_(1)),
    ],
)
def test_what_paging_would_lose_is_refused_by_name(tiny_scene, tmp_path, hook, body):
    with pytest.raises(splatkit.InputError, match=f"--method own: .* --offload, .*`{hook}`"):
        train(tiny_scene, tmp_path, overriding(hook, body), working_set="20MB", steps=26)


def test_a_view_too_large_for_a_supplement_is_refused(tiny_scene, tmp_path):
    with pytest.raises(splatkit.InputError, match=r"`supplement`, which needs .* Raise"):
        train(tiny_scene, tmp_path, Tinted, working_set="150kB")
