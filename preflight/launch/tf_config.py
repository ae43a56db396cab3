"""TF_CONFIG, as a TFJob and the cloud training services set it. Chiefs come first, then workers."""

import json
from typing import Any

from preflight.launch.naming import address_part, run_id
from preflight.launch.variables import Variables
from preflight.model.launch import Launch

_NAME = "TF_CONFIG"
_ROLES = ("chief", "master", "worker")
_FIX = """Give it the form {"cluster": {"worker": ["host:2222", ...]}, "task": {"type": "worker", "index": 0}}"""


def present(env: Variables) -> bool:
    """TensorFlow reads an empty object as a job that is not distributed."""
    return env.peek(_NAME) not in ("", "{}")


def read(env: Variables) -> Launch:
    cluster, role, index = _parts(env)
    if role not in _ROLES:
        fix = "Run preflight on the chief and the workers only."
        raise env.invalid(_NAME, "makes this a task that takes no part in collectives", fix)
    members = {name: cluster.get(name, []) for name in _ROLES}
    for name, entries in members.items():
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise env.invalid(_NAME, f"does not list every {name} (a dynamic cluster cannot be checked)", _FIX)
    if type(index) is not int or not 0 <= index < len(members[role]):
        raise env.invalid(_NAME, f"has a task index that is not one of its {len(members[role])} of type {role}", _FIX)
    endpoints = [env.endpoint(_NAME, entry) for entries in members.values() for entry in entries]
    return Launch(
        "kubernetes",
        run_id("kubernetes", endpoints[0].host.partition(".")[0], address_part(endpoints[0])),
        sum(len(members[name]) for name in _ROLES[: _ROLES.index(role)]) + index,
        len(endpoints),
        env.given or endpoints[0],
        task_hosts=tuple(endpoint.host for endpoint in endpoints),
    )


def _parts(env: Variables) -> tuple[dict[str, Any], str, object]:
    try:
        config = json.loads(env.get(_NAME))
    except (ValueError, RecursionError) as error:
        raise env.invalid(_NAME, f"is not JSON: {error}", _FIX) from None
    match config:
        case {"cluster": dict(cluster), "task": {"type": str(role), "index": index}}:
            return cluster, role, index
    raise env.invalid(_NAME, "lacks a cluster, or a task with a type and an index", _FIX)
