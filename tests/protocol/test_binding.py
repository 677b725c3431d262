from hashlib import sha256, sha512

from hypothesis import given
from hypothesis import strategies as st

from sealgate.protocol import binding
from sealgate.protocol.wrapping import WrappingKey, wrap_key
from tests.support.attesting import failing

FIELDS = st.lists(st.binary(max_size=2), max_size=3)


def framed(*parts):
    return b"".join(len(part).to_bytes(8, "big") + part for part in parts)


@given(FIELDS, FIELDS)
def test_different_fields_never_frame_alike(one, other):
    assert (binding.labelled("x", *one) == binding.labelled("x", *other)) == (one == other)


def test_the_hashes_are_the_documented_ones():
    """Logged bundles verify only for as long as these stay the same."""
    session = sha256(framed(b"sealgate/v1/session", b"c", b"r")).digest()
    identity = sha256(framed(b"sealgate/v1/identity", b"{}")).digest()
    no_gpu = sha256(framed(b"sealgate/v1/gpu-evidence")).digest()
    assert (binding.session_nonce(b"c", b"r"), binding.identity_digest("{}")) == (session, identity)
    assert (
        binding.gpu_nonce(session, identity)
        == sha256(framed(b"sealgate/v1/gpu-nonce", session, identity)).digest()
    )
    expected = sha512(framed(b"sealgate/v1/report-data", session, identity, no_gpu)).digest()
    assert binding.report_data(session, identity, None) == expected


def test_a_wrapped_key_opens_only_for_its_recipient_and_session():
    recipient, context = WrappingKey(), {"session": b"s", "identity": b"i"}
    wrapped = wrap_key(b"k" * 32, recipient.public_bytes, **context)
    assert recipient.unwrap(wrapped, **context) == b"k" * 32
    for key, change in ((WrappingKey(), {}), (recipient, {"session": b"t"}), (recipient, {"identity": b"j"})):
        with failing("grant.content"):
            key.unwrap(wrapped, **(context | change))
