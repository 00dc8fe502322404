"""@grpc/grpc-js, which shares no code with gRPC's core."""

import json
from base64 import b64decode

import pytest

from fleet.ranker import SCORE, bits, lookup_message, scores_of
from fleet.tools import REPO, output_of


def outcomes(address, *calls, **settings):
    job = json.dumps({"address": address, "calls": calls, **settings}, default=str)
    return json.loads(output_of("node", REPO / "tests/fleet/call.js", input=job))


@pytest.mark.parametrize("options", [{}, {"grpc.default_compression_algorithm": 2}], ids=["plain", "gzip"])
def test_many_unary_calls_at_once_each_get_their_own_bits(server, model, options):
    lookups = [("Lookup", lookup_message(row)) for row in range(200)]
    scored, *found = outcomes(server.address, ("Score", SCORE), *lookups, options=options)
    assert bits(scored["outputs"][0]["floats"]) == scores_of(model)
    wanted = model.lookup({"item": list(range(200))})["item"].tobytes()
    assert b"".join(b64decode(reply["values"]) for reply in found) == wanted


def test_a_reply_larger_than_the_flow_control_window_arrives_whole(server, model):
    ids = list(range(1000)) * 20
    (found,) = outcomes(server.address, ("Lookup", lookup_message(*ids) | {"pooling": ["POOLING_NONE"]}))
    assert b64decode(found["values"]) == model.lookup({"item": ids})["item"].tobytes()


def test_a_stream_answers_each_call_and_an_error_only_its_own(server, model):
    messages = [{"calls": [{"id": row, "lookup": lookup_message(row)}]} for row in range(900, 1001)]
    (answers,) = outcomes(server.address, ("Stream", messages))
    *found, refused = sorted(answers, key=lambda answer: int(answer["id"]))
    assert (refused["error"]["code"], refused["error"]["reason"]) == (3, "INVALID_REQUEST")
    wanted = model.lookup({"item": list(range(900, 1000))})["item"].tobytes()
    assert b"".join(b64decode(answer["lookup"]["values"]) for answer in found) == wanted


def test_an_error_has_its_status_reason_and_words(server):
    messages = lookup_message(str(2**53 + 1)), lookup_message(1, feature="größe 5%")
    too_large, absent = outcomes(server.address, *(("Lookup", message) for message in messages))
    assert (too_large["code"], too_large["reason"]) == ("INVALID_ARGUMENT", "INVALID_REQUEST")
    assert str(2**53 + 1) in too_large["words"]
    assert (absent["code"], absent["reason"]) == ("NOT_FOUND", "NOT_FOUND")
    assert '"größe 5%"' in absent["words"]


def test_mutual_tls_admits_only_a_client_with_a_certificate(mutual_tls, model):
    # Node takes no IP address for the name of a TLS server.
    address, options = mutual_tls.address, {"grpc.ssl_target_name_override": "localhost"}
    files = mutual_tls.ca, mutual_tls.key, mutual_tls.cert
    assert outcomes(address, ("Describe", {}), tls=files, options=options)[0]["revision"] == model.revision
    assert outcomes(address, ("Describe", {}), tls=files[:1], options=options)[0]["code"] == "UNAVAILABLE"
