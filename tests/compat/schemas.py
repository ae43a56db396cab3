"""The published JSON Schemas. After a change to the models, `python -m tests.compat.schemas` writes them again."""

import json

from preflight.model.report import RankReport, Summary
from tests.lab.job import ROOT

MODELS = {"rank": RankReport, "summary": Summary}


def path(name):
    return ROOT / f"docs/schema/{name}.schema.json"


def generated(name):
    schema = MODELS[name].model_json_schema()
    # The models give it a default for those who write reports. Readers need it.
    schema["required"].insert(0, "schema_version")
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema


def published(name):
    return json.loads(path(name).read_text())


if __name__ == "__main__":
    for name in MODELS:
        path(name).write_text(json.dumps(generated(name), indent=2) + "\n")
