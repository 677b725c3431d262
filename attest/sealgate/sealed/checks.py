"""The ways in which a sealed model fails to open."""

from sealgate.errors import Check, Kind

_COPY_AGAIN = "Copy the whole sealed folder from the model's owner again."

MANIFEST = Check("model.manifest", Kind.NOT_GENUINE, "The model's manifest is damaged", _COPY_AGAIN)
PATH = Check(
    "model.path",
    Kind.NOT_GENUINE,
    "A path in the sealed model does not name a file of its own inside the folder",
    "Copy the whole sealed folder from the model's owner again, as plain files rather than links.",
)
MISSING_FILE = Check(
    "model.missing-file", Kind.NOT_GENUINE, "A file of the sealed model is missing", _COPY_AGAIN
)
TRUNCATED = Check(
    "model.truncated",
    Kind.NOT_GENUINE,
    "A file of the sealed model is cut short",
    "Wait for the copy to finish, or copy the file again.",
)
SWAPPED_FILE = Check(
    "model.swapped-file", Kind.NOT_GENUINE, "A file of the sealed model is in another's place", _COPY_AGAIN
)
TAMPERED = Check("model.tampered", Kind.NOT_GENUINE, "A file of the sealed model was altered", _COPY_AGAIN)
WRONG_KEY = Check(
    "model.wrong-key",
    Kind.NOT_GENUINE,
    "The key does not open this model",
    "Use the key folder that this copy was sealed with, or seal the model again with the present one.",
)
UNREADABLE = Check(
    "model.unreadable",
    Kind.COULD_NOT_CHECK,
    "A file of the sealed model cannot be read",
    "Check the file's permissions and the disk that holds it.",
)
STORE_UNREACHABLE = Check(
    "model.store-unreachable",
    Kind.COULD_NOT_CHECK,
    "The model's store did not deliver a file",
    "Check the store and the network, the endpoint, and for a private CA `storage.ca_file` or SSL_CERT_FILE.",
)
STORE_DENIED = Check(
    "model.store-denied",
    Kind.COULD_NOT_CHECK,
    "The model's store denied access",
    "Check the AWS_* credentials or the URL's signature. S3 also says this of an object that is not there.",
)
STORE_REGION = Check(
    "model.store-region",
    Kind.COULD_NOT_CHECK,
    "The model's bucket is in another region",
    "Set `storage.region` or AWS_REGION to the bucket's region.",
)
CHANGED = Check(
    "model.changed",
    Kind.NOT_GENUINE,
    "The public model's files are no longer those that the server attested",
    "Put the files back, or restart the server to attest the present ones.",
)
