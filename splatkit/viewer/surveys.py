"""Keeping what is measured and labelled in the page, in the survey.json of its model."""

from __future__ import annotations

import hashlib
import json
import threading
from pathlib import Path

from splatkit.core.errors import InputError
from splatkit.core.gaussians import Gaussians
from splatkit.core.reading import parse_json, parsing
from splatkit.core.survey import Survey
from splatkit.exporting.calibration import page_map, place_of
from splatkit.formats.survey_file import fingerprint, read_survey, survey_path, write_survey
from splatkit.scenes import Scene


class SurveyStore:
    """viewer/src/app/survey/notebook.js is the other end.

    A page says which revision it has changed, so that it never overwrites another tab's work.

    Attributes:
        map: the model's geo-reference, as `page_map` gives it.
    """

    def __init__(self, path: Path, model: Gaussians | None, scene: Scene | None) -> None:
        self._path, self._lock, self._fingerprint = path, threading.Lock(), fingerprint(path)
        self.map = page_map(*place_of(model, scene, path))

    def read(self) -> bytes:
        """Until one has been saved, the survey is null, and that in the model's file holds."""
        survey = read_survey(self._path)
        state = {"survey": None if survey is None else survey.to_record(), "map": self.map}
        named = {"revision": _revision(survey), "file": survey_path(self._path).name}
        return json.dumps(state | named).encode()

    def write(self, body: bytes) -> bytes:
        file = survey_path(self._path)
        with parsing(file, "new content"):
            request = parse_json(body)
            survey, revision = Survey.from_record(request["survey"]), request["revision"]
        with self._lock:
            if fingerprint(self._path) != self._fingerprint:
                raise InputError(self._path, "has been replaced", "Start splatkit view again")
            if revision != _revision(read_survey(self._path)):
                raise InputError(file, "was changed in another tab", "Reload this one")
            write_survey(self._path, survey)
            return self.read()


def _revision(survey: Survey | None) -> str:
    return hashlib.sha256(ascii(survey).encode()).hexdigest()[:16]
