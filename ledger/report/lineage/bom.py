"""A lineage as a CycloneDX ML-BOM.

The graph is flat, with `dependencies` as its edges: a nested pedigree of a long history would exceed parsers' depth
limits. It is built as JSON because the library's data model has no `modelCard`.
"""

import json
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.util import find_spec
from urllib.parse import quote

from ledger.core.segments import Json
from ledger.errors import FormatError, UsageError
from ledger.report.lineage.graph import Lineage, Step
from ledger.report.lineage.inputs import Origin
from ledger.utils.text import escape_text

_SPEC_VERSION = "1.6"
_MODEL_TYPE = "machine-learning-model"


def require_cyclonedx() -> None:
    """Raise UsageError if the extra that validates a BOM isn't installed."""
    if not all(map(find_spec, ("cyclonedx", "jsonschema"))):
        raise UsageError("CycloneDX and in-toto output need an extra: pip install 'weightledger[cyclonedx]'")


def validate_bom(bom: Json) -> None:
    """Raise FormatError unless `bom` conforms to the CycloneDX schema."""
    from cyclonedx.schema import SchemaVersion
    from cyclonedx.validation.json import JsonStrictValidator

    if error := JsonStrictValidator(SchemaVersion.from_version(_SPEC_VERSION)).validate_str(json.dumps(bom)):
        reason = f"{error.data.json_path}: {error.data.message[:200]}"
        raise FormatError(f"the history has a value that CycloneDX {_SPEC_VERSION} doesn't allow, at {reason}")


def build_bom(lineage: Lineage, file_digests: Mapping[str, str], config: Json) -> Json:
    """The BOM of a revision whose files have the SHA-256 `file_digests`, and whose config.json is `config`."""
    steps, origins = lineage.steps, lineage.origins
    references: dict[Origin | int, str] = {origin: f"origin-{index}" for index, origin in enumerate(origins)}
    references |= {step.revision: f"revision-{step.revision}" for step in steps}
    identities: dict[Origin | int, Json] = {origin: _describe_origin(origin) for origin in origins}
    identities |= {step.revision: _describe_revision(lineage.name, step.records[-1].digest) for step in steps}
    components: list[Json] = [identities[origin] | {"bom-ref": references[origin]} for origin in origins]
    for step in steps:
        properties = {"revision": step.revision, "kind": step.kind, "records": step.label}
        roles = [{"name": f"weightledger:input:{i.role}", "value": references[i.source]} for i in step.inputs]
        components.append(
            identities[step.revision]
            | {
                "bom-ref": references[step.revision],
                "description": step.summary,
                "properties": _encode_properties(properties) + roles,
                "pedigree": {"ancestors": [identities[source] for source in _list_sources(step)]},
            }
        )
    model, record = components.pop(), lineage.record
    model["properties"] += _encode_properties({"head": record.digest, "state": record.state})
    model["pedigree"] = {
        "ancestors": [identities[source] for source in dict.fromkeys([*origins, *_list_sources(steps[-1])])],
        "commits": [_describe_commit(fields) for step in steps for fields in step.to_json()["records"]],
    }
    model["components"] = [
        {"type": "file", "name": path, "hashes": [{"alg": "SHA-256", "content": digest}]}
        for path, digest in file_digests.items()
    ]
    edges = {step.revision: [references[source] for source in _list_sources(step)] for step in steps}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": _SPEC_VERSION,
        "serialNumber": uuid.uuid4().urn,
        "version": 1,
        "metadata": {
            "timestamp": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "tools": {"components": [{"type": "application", "name": "weightledger"}]},
            "component": model | _build_model_card(config),
        },
        "components": components,
        # An origin has no entry, which means that its own inputs are unknown.
        "dependencies": [{"ref": references[revision], "dependsOn": sources} for revision, sources in edges.items()],
    }


def _list_sources(step: Step) -> list[Origin | int]:
    sources = [step.previous, *(item.source for item in step.inputs)]
    return list(dict.fromkeys(source for source in sources if source is not None))


def _describe_revision(name: str, digest: str) -> Json:
    return {"type": _MODEL_TYPE, "name": escape_text(name), "version": digest}


def _describe_origin(origin: Origin) -> Json:
    digests = dict(origin.digests)
    component: Json = {"type": "file" if origin.type == "patch" else _MODEL_TYPE, "name": origin.name}
    if origin.version:
        component["version"] = origin.version
    if origin.is_on_hub and "/" in origin.name:  # A purl needs the namespace, which old Hub ids lack.
        component["purl"] = f"pkg:huggingface/{quote(origin.name)}@{origin.version}"
    if "weights" in digests:
        component["hashes"] = [{"alg": "SHA-256", "content": digests.pop("weights")}]
    return component | {"properties": _encode_properties({"type": origin.type} | digests)}


def _describe_commit(record: Json) -> Json:
    message = f"{record['kind']} (record {record['number']}): {record['message']}"
    return {
        "uid": record["digest"],
        "committer": {"name": record["key"], "timestamp": record["time"]},
        "message": message,
    }


def _build_model_card(config: Json) -> Json:
    parameters = {}
    if isinstance(family := config.get("model_type"), str):
        parameters["architectureFamily"] = family
    match config.get("architectures"):
        case [str(architecture), *_]:
            parameters["modelArchitecture"] = architecture
    return {"modelCard": {"modelParameters": parameters}} if parameters else {}


def _encode_properties(values: Mapping[str, object]) -> list[Json]:
    return [{"name": f"weightledger:{name}", "value": str(value)} for name, value in values.items()]
