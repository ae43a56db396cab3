"""Writes JSON Schemas for JobSet and PyTorchJob, from the models that Kubeflow generates from their OpenAPI specs.

`.ci/tools` runs it once, in the environment that has those SDKs.
"""

import json
import re
import sys
from pathlib import Path

_SCALARS = {"str": "string", "int": "integer", "bool": "boolean", "float": "number", "datetime": "string"}


def closed(schema):
    """Refuse unknown fields, as the API server does."""
    if isinstance(schema, dict):
        for value in schema.values():
            closed(value)
        if schema.get("type") == "object" and "properties" in schema:
            schema["additionalProperties"] = False
    return schema


def jobset():
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSet

    schema = JobsetV1alpha2JobSet.model_json_schema()
    # The generator models these two unions as wrapper objects.
    for name in ("IoK8sApimachineryPkgApiResourceQuantity", "IoK8sApimachineryPkgUtilIntstrIntOrString"):
        schema["$defs"][name] = {"type": ["string", "number"]}
    return schema


def pytorchjob(kind="KubeflowOrgV1PyTorchJob"):
    from kubeflow.training import models

    if kind in _SCALARS:
        return {"type": _SCALARS[kind]}
    if found := re.fullmatch(r"list\[(.+)\]", kind):
        return {"type": "array", "items": pytorchjob(found[1])}
    if found := re.fullmatch(r"dict\(str, (.+)\)", kind):
        return {"type": "object", "additionalProperties": pytorchjob(found[1])}
    if not kind.startswith("KubeflowOrg"):
        return {}  # Kubernetes' own types, which the tests give to a real API server
    model = getattr(models, kind)
    fields = {model.attribute_map[name]: pytorchjob(inner) for name, inner in model.openapi_types.items()}
    return {"type": "object", "properties": fields}


if __name__ == "__main__":
    for name, schema in (("JobSet", jobset()), ("PyTorchJob", pytorchjob())):
        Path(sys.argv[1], f"{name}.json").write_text(json.dumps(closed(schema)))
