import json

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from ehbp.derive import decrypt_framed_response, derive_response_keys
from ehbp.identity import ServerIdentity
from hypothesis import given, settings
from hypothesis import strategies as st

from sealgate.protocol import ehbp
from tests.support import needs
from tests.support.attesting import failing

KEY = X25519PrivateKey.generate()
PUBLIC = KEY.public_key().public_bytes_raw()


def case(name):
    text = needs.vectors("formats", "ehbp", f"{name}.json").read_text()
    return {field: bytes.fromhex(value) for field, value in json.loads(text).items()}


def cipher_of(recorded, nonce=None):
    return ehbp.ResponseCipher(
        recorded["exportedSecret"], recorded["requestEnc"], nonce or recorded["responseNonce"]
    )


def pair(**options):
    sender = ehbp.Sender(PUBLIC)
    return sender, ehbp.Recipient(KEY, sender.headers[ehbp.KEY_HEADER], **options)


def test_the_recorded_key_and_nonce_are_derived():
    recorded = case("derive")
    cipher, base = cipher_of(recorded), int.from_bytes(recorded["derivedNonceBase"])
    for index in range(3):
        nonce = (base ^ index).to_bytes(12)
        assert AESGCM(recorded["derivedKey"]).decrypt(nonce, cipher.seal(b"text")[4:], None) == b"text"


def test_the_recorded_answer_opens_and_is_sealed_alike():
    recorded = case("response-decryption")
    assert cipher_of(recorded).reader().feed(recorded["encryptedResponse"]) == recorded["plaintext"]
    assert cipher_of(recorded).seal(recorded["plaintext"]) == recorded["encryptedResponse"]


def test_the_recorded_recovery_token_opens_our_answer_in_the_reference_library():
    token, nonce = case("session-recovery-token"), bytes(range(32))
    keys = derive_response_keys(token["exportedSecret"], token["requestEnc"], nonce)
    assert decrypt_framed_response(keys, cipher_of(token, nonce).seal(bytes(600_000))) == bytes(600_000)


def test_the_reference_library_reads_our_key_config_and_we_open_its_request():
    theirs = ServerIdentity.unmarshal_public_config(ehbp.key_config(PUBLIC)).encrypt_request_stream(
        [b"a", b"b"]
    )
    recipient = ehbp.Recipient(KEY, theirs.encapsulated_key.hex())
    assert recipient.reader.feed(b"".join(theirs.frames)) == b"ab"
    assert recipient.response_cipher().secret == theirs.token.exported_secret


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.binary(min_size=1, max_size=40), min_size=1, max_size=5), st.integers(1, 70))
def test_both_ways_open_however_the_bytes_are_cut_and_with_empty_frames(parts, step):
    def read(reader, seal):
        wire = b"".join(bytes(4) + seal(part) for part in parts)
        plaintext = b"".join(reader.feed(wire[at : at + step]) for at in range(0, len(wire), step))
        reader.finish()
        return plaintext

    sender, recipient = pair()
    assert read(recipient.reader, sender.seal) == b"".join(parts)
    cipher = recipient.response_cipher()
    assert read(sender.response_reader(cipher.nonce.hex()), cipher.seal) == b"".join(parts)


@pytest.mark.parametrize("order", [(1, 0), (0, 0), (0, 2)])
def test_frames_cannot_be_moved_repeated_or_dropped(order):
    sender, recipient = pair()
    frames = [sender.seal(part) for part in (b"a", b"b", b"c")]
    with failing("ehbp.decryption"):
        recipient.reader.feed(b"".join(frames[index] for index in order))


def test_an_answer_to_another_request_does_not_open():
    cipher = pair()[1].response_cipher()
    with failing("ehbp.decryption"):
        ehbp.Sender(PUBLIC).response_reader(cipher.nonce.hex()).feed(cipher.seal(b"a"))


@pytest.mark.parametrize("kept", [0, 2, 10, 23])
def test_a_body_that_ends_within_a_frame_or_before_any_is_truncated(kept):
    sender, recipient = pair()
    recipient.reader.feed((sender.seal(b"a") + sender.seal(b"b"))[:kept])
    with failing("ehbp.truncated"):
        recipient.reader.finish()


def test_a_frame_is_refused_by_its_length_alone():
    sender, recipient = pair(max_frame_bytes=100)
    assert recipient.reader.feed(sender.seal(bytes(100))) == bytes(100)
    with failing("ehbp.size"):
        recipient.reader.feed(sender.seal(bytes(101))[:4])


@pytest.mark.parametrize("header", [None, "", "ab" * 31, "zz" * 32, "ab" * 32 + ", " + "ab" * 32])
def test_an_answer_needs_one_nonce(header):
    with failing("ehbp.header"):
        ehbp.Sender(PUBLIC).response_reader(header)


@pytest.mark.parametrize("key", [None, b"short", bytes(32)])
def test_nothing_is_sealed_to_a_missing_or_weak_key(key):
    with failing("ehbp.key"):
        ehbp.Sender(key)


def test_only_the_problem_document_means_a_stale_key():
    problem = json.dumps({"type": ehbp.STALE_KEY_PROBLEM}).encode()
    assert ehbp.is_stale_key(422, problem)
    assert not ehbp.is_stale_key(400, problem)
    assert not any(ehbp.is_stale_key(422, body) for body in (b"", b"[]", b"{}", b'{"type":1}', b"[" * 9999))
