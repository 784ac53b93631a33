"""The server's part in keeping a model's scale, level and labels."""

import http.client
import json
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from splatkit.core import files
from splatkit.core.survey import Calibration, Survey
from splatkit.formats import read_model, write_model
from splatkit.formats.survey_file import read_survey, survey_path, write_survey
from splatkit.viewer.streams import streamed_copy
from tests.exporting.worlds import ball
from tests.viewer.serving import fetch, showing

TWICE, THRICE = (Survey(Calibration(scale, scaled=True)) for scale in (2.0, 3.0))
PLACE = "/surveys/1"


@pytest.fixture
def model(tmp_path):
    write_model(ball(50), path := tmp_path / "ball.ply")
    return path


@pytest.fixture
def url(model):
    with showing(model) as url:
        yield url


def put(url, body, path=PLACE, **headers):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        connection.request("PUT", urlsplit(url).path.rstrip("/") + path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def change(url, survey):
    revision = json.loads(fetch(url, PLACE).body)["revision"]
    return json.dumps({"survey": survey.to_record(), "revision": revision})


def test_only_its_own_page_may_write_and_only_a_survey(url, model):
    body = change(url, TWICE)
    assert put(f"http://{urlsplit(url).netloc}/", body)[0] == 403
    assert put(url, body, Origin="http://elsewhere.example")[0] == 403
    assert put(url, body, "/files/1/ball.ply")[0] == 405
    assert put(url, None, **{"Content-Length": "9999999"})[0] == 413
    for bad in ("", "[]", body.replace("2.0", "-1"), body.replace("2.0", "1e999")):
        assert put(url, bad)[0] == 409
    assert not survey_path(model).exists()
    assert put(url, body)[0] == 200
    assert read_model(model).survey == TWICE


def test_a_tab_does_not_overwrite_what_it_has_not_seen(url, model):
    first, second = change(url, TWICE), change(url, THRICE)
    assert put(url, first)[0] == 200
    assert "changed in another tab" in put(url, second)[1]
    assert read_survey(model) == TWICE
    write_model(ball(60), model)
    assert "has been replaced" in put(url, change(url, THRICE))[1]


def test_a_full_disk_is_reported_and_costs_nothing(url, model, monkeypatch):
    put(url, change(url, TWICE))

    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(files.os, "fsync", fail)
    assert "No space left" in put(url, change(url, THRICE))[1]
    assert read_survey(model) == TWICE
    assert sorted(path.name for path in model.parent.iterdir()) == [
        "ball.ply",
        "ball.ply.survey.json",
    ]


def test_measuring_does_not_outdate_a_streamed_copy(model, monkeypatch, tmp_path):
    monkeypatch.setattr("splatkit.viewer.streams.cache_folder", lambda: tmp_path / "cache")
    made = []
    for survey in (None, TWICE, THRICE):
        if survey:
            write_survey(model, survey)
        streamed_copy(model, lambda _, index: made.append(index.write_text("{}")))
    assert len(made) == 1
