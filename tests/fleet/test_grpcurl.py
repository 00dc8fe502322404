"""grpcurl, which is gRPC's Go implementation, and learns every message by reflection."""

import json
import re
import shlex
from base64 import b64decode

import pytest
from support.pages import DOCS

from fleet.ranker import SCORE, bits, lookup_message, scores_of
from fleet.tools import output_of, run

SERVICE = "ragbag.v1.Recommender"


def replies(server, method, *messages):
    sent = "".join(map(json.dumps, messages))
    printed = output_of("grpcurl", "-plaintext", "-d", "@", server.address, method, input=sent)
    return [json.loads(reply) for reply in re.findall(r"^\{.*?^\}", printed, re.DOTALL | re.MULTILINE)]


def test_every_service_is_listed_and_described(server):
    services = output_of("grpcurl", "-plaintext", server.address, "list").split()
    assert {SERVICE, "inference.GRPCInferenceService", "grpc.health.v1.Health"} < set(services)
    described = output_of("grpcurl", "-plaintext", server.address, "describe")
    assert re.findall(r"^(\S+) is a service", described, re.MULTILINE) == services


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_answers_in_both_versions(server, version):
    """grpcurl would fall back from v1 in silence, so each is called by name."""
    method = f"grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    listing, absent = replies(server, method, {"list_services": "*"}, {"file_containing_symbol": "absent"})
    assert {"name": SERVICE} in listing["list_services_response"]["service"]
    assert absent["error_response"]["error_code"] == 5


def test_unary_calls_have_the_local_bits(server, model):
    (scored,) = replies(server, f"{SERVICE}/Score", SCORE)
    assert (scored["revision"], bits(scored["outputs"][0]["floats"])) == (model.revision, scores_of(model))
    (found,) = replies(server, f"{SERVICE}/Lookup", lookup_message(3, 1))
    assert b64decode(found["values"]) == model.lookup({"item": [[3, 1]]})["item"].tobytes()
    assert replies(server, "grpc.health.v1.Health/Check", {}) == [{"status": "SERVING"}]


def test_a_stream_answers_each_call_and_an_error_only_its_own(server, model):
    first = [{"id": 1, "lookup": lookup_message(1000)}, {"id": 2, "lookup": lookup_message(5)}]
    messages = replies(server, f"{SERVICE}/Stream", {"calls": first}, {"calls": [{"id": 3, "score": SCORE}]})
    answers = {int(answer["id"]): answer for message in messages for answer in message["answers"]}
    assert answers[1]["error"]["reason"] == "INVALID_REQUEST"
    assert b64decode(answers[2]["lookup"]["values"]) == model.lookup({"item": [5]})["item"].tobytes()
    assert bits(answers[3]["score"]["outputs"][0]["floats"]) == scores_of(model)


@pytest.mark.parametrize(
    ("message", "code", "reason", "words"),
    [
        (lookup_message(1000), "InvalidArgument", "INVALID_REQUEST", "id 1000"),
        (lookup_message(1, feature="größe 5%"), "NotFound", "NOT_FOUND", '"größe 5%"'),
        (lookup_message(1) | {"revision": "old"}, "FailedPrecondition", "REVISION_MISMATCH", '"old"'),
    ],
)
def test_an_error_has_its_status_reason_and_words(server, message, code, reason, words):
    done = run("grpcurl", "-plaintext", "-v", "-d", json.dumps(message), server.address, f"{SERVICE}/Lookup")
    assert f"Code: {code}" in done.stderr
    assert words in done.stderr
    assert f"ragbag-reason: {reason}" in done.stdout


def test_the_commands_of_the_manual_work(server):
    page = (DOCS / "serving.md").read_text().replace("localhost:8001", server.address).replace("\\\n", "")
    blocks = re.findall(r"^```sh\n(grpcurl .*?)^```", page, re.DOTALL | re.MULTILINE)
    commands = re.split(r"^(?=grpcurl )", "".join(blocks), flags=re.MULTILINE)[1:]
    assert commands
    for command in commands:
        assert json.loads(output_of(*shlex.split(command)))["revision"]


def test_mutual_tls_admits_only_a_client_with_a_certificate(mutual_tls):
    trust, call = ("-cacert", mutual_tls.ca), (mutual_tls.address, "grpc.health.v1.Health/Check")
    assert "SERVING" in output_of("grpcurl", *trust, "-cert", mutual_tls.cert, "-key", mutual_tls.key, *call)
    assert "Failed to dial" in run("grpcurl", *trust, "-connect-timeout", 1, *call).stderr
