"""Keeping what is measured and labelled in the page, in the survey.json of its model."""

from __future__ import annotations

import hashlib
import json
import threading
from pathlib import Path

from splatkit.core.errors import InputError
from splatkit.core.reading import parse_json, parsing
from splatkit.core.survey import Survey
from splatkit.formats.survey_file import fingerprint, read_survey, survey_path, write_survey


class SurveyStore:
    """`own` is the survey that the model was opened with.

    A page says which revision it has changed, so that it never overwrites another tab's work.
    """

    def __init__(self, model: Path, own: Survey) -> None:
        self._model, self._own, self._lock = model, own, threading.Lock()
        self._fingerprint = fingerprint(model)

    def read(self) -> bytes:
        survey = self._current()
        state = {"survey": survey.to_record(), "revision": _revision(survey)}
        return json.dumps(state | {"file": survey_path(self._model).name}).encode()

    def write(self, body: bytes) -> bytes:
        path = survey_path(self._model)
        with parsing(path, "new content"):
            request = parse_json(body)
            survey, revision = Survey.from_record(request["survey"]), request["revision"]
        with self._lock:
            if fingerprint(self._model) != self._fingerprint:
                raise InputError(self._model, "has been replaced", "Start splatkit view again")
            if revision != _revision(self._current()):
                raise InputError(path, "was changed in another tab", "Reload this one")
            write_survey(self._model, survey)
            return self.read()

    def _current(self) -> Survey:
        saved = read_survey(self._model)
        return self._own if saved is None else saved


def _revision(survey: Survey) -> str:
    return hashlib.sha256(json.dumps(survey.to_record()).encode()).hexdigest()[:16]
